"""Has a released commit write runs, and records what that release did next with each.

    git worktree add ../released COMMIT
    cd ../released && PYTHONPATH=. python PATH/TO/write_fixtures.py OUT CASE ...

It runs the release's own code and test helpers. Each case becomes OUT/CASE.tar.xz, which holds the inputs, the stored
run in `run/`, its settings in `command.json`, and in `next/` what the release made of it. With `--on ARCHIVE` a case
starts from another release's archive.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests import (
    conftest,  # noqa: F401  It turns the libraries' telemetry off.
    tiny,
)

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

HOOKS = '''"""The stored runs' callbacks."""

import os
import signal
from dataclasses import dataclass

from olmo_core.train.callbacks import Callback


@dataclass
class Stop(Callback):
    """Sends the signal that $STOP names, as HOOK STEP SIGNAL."""

    def pre_step(self, batch):
        self.stop_in("pre_step")

    def post_step(self):
        self.stop_in("post_step")

    def stop_in(self, hook):
        when, _, name = os.environ.get("STOP", "").rpartition(" ")
        if when == f"{hook} {self.step}":
            os.kill(os.getpid(), getattr(signal, name))


@dataclass
class Tally(Callback):
    """Counts sampled tokens over the whole run, which is right after a resume only if its state is restored."""

    _tokens: int = 0

    def state_dict(self):
        return {"tokens": self._tokens}

    def load_state_dict(self, state_dict):
        self._tokens = state_dict["tokens"]

    def pre_step(self, batch):
        self._tokens += sum(len(sample.completion.tokens) for group in batch["groups"] for sample in group.samples)
        self.trainer.record_metric("tally", self._tokens)
'''

REWARDS = '''"""The stored runs' rewards and tool."""

import os
import random
import time


def varied(completion_ids, **_):
    return [sum(ids) % 17 / 16 for ids in completion_ids]


def graded(completion_ids, log_extra):
    log_extra("first", [ids[0] for ids in completion_ids])
    return [{"score": ids[0] % 2, "correct": ids[0] % 2} for ids in completion_ids]


def slow_at_first(completion_ids, prompts):
    """In the run that is stopped, one group is so slow that younger ones overtake it."""
    if "STOP" in os.environ and prompts[0].endswith(os.environ["SLOW_PROMPT"]):
        time.sleep(15)
    return varied(completion_ids)


def dawdle(text: str) -> str:
    """Answers with a number.

    Args:
        text: Anything.
    """
    return f"{text} is {random.randrange(100)}"
'''

COMMON = {
    "model_name_or_path": "model",
    "dataset_mixer_list": ["train.jsonl"],
    "reward_fn": ["rewards.py:varied"],
    "output_dir": "run",
    "num_training_steps": 4,
    "num_unique_prompts_rollout": 3,
    "response_length": 8,
    "learning_rate": 3e-3,
    "checkpoint_state_freq": 2,
    "keep_last_n_checkpoints": 1,
    "save_traces": True,
    "callbacks": {"stop": {"class": "hooks.py:Stop"}},
}
EVAL = {"dataset_mixer_eval_list": ["eval.jsonl"], "local_eval_every": 2, "eval_on_step_0": True}
SEVERAL_UPDATES = {"num_mini_batches": 2, "num_epochs": 2, "checkpoint_state_freq": 9}
AFTER_A_STEP = "post_step 2 SIGTERM"
BETWEEN_UPDATES = "pre_step 3 SIGTERM"
KILLED = "pre_step 4 SIGKILL"
WITH_STATE = {
    "tally": {"class": "hooks.py:Tally"},
    "curriculum": {"class": "curriculum.py:Curriculum"},
    "kl": {"class": "adaptive_kl.py:AdaptiveKL", "target": 0.02},
    "lengths": {"class": "length_schedule.py:LengthSchedule", "points": [[1, 6], [4, 8]]},
    "rates": {"class": "piecewise_lr.py:PiecewiseLR", "points": [[1, 1e-3], [4, 4e-3]]},
    "early": {"class": "early_stop.py:EarlyStop", "patience": 9},
    "best": {"class": "keep_best.py:KeepBest"},
}
TOOL = {"tools": ["rewards.py:dawdle"], "tool_parser_type": "vllm_hermes", "pass_tools_to_chat_template": False}
TURNS = {"model_name_or_path": "talker", "response_length": 200, "per_turn_max_tokens": 5, "max_steps": 3}
OF_RL = ["reward_fn", "num_unique_prompts_rollout", "response_length", "save_traces"]

# By case: its settings, and where it is stopped.
RUNS = {
    "between_updates": (
        {**SEVERAL_UPDATES, **EVAL, "beta": 0.1, "active_sampling": True, "reward_fn": ["rewards.py:graded"]},
        BETWEEN_UPDATES,
    ),
    "lora": ({"use_peft": True, "lora_r": 2, "beta": 0.1, "learning_rate": 2e-2}, KILLED),
    "critic": ({**SEVERAL_UPDATES, "advantage_estimator": "gae", "critic_learning_rate": 1e-3}, BETWEEN_UPDATES),
    "teacher": ({**SEVERAL_UPDATES, "teacher_name_or_path": "teacher"}, BETWEEN_UPDATES),
    "episodes": ({**SEVERAL_UPDATES, **TOOL, **TURNS, "num_unique_prompts_rollout": 2}, BETWEEN_UPDATES),
    "two_learners": ({"num_learners_per_node": [2], "beta": 0.1, "ref_policy_update_freq": 1}, AFTER_A_STEP),
    "callbacks": (
        {
            **EVAL,
            "beta": 0.1,
            "reward_fn": ["rewards.py:graded"],
            "num_unique_prompts_rollout": 5,
            "callbacks": {**COMMON["callbacks"], **WITH_STATE},
        },
        KILLED,
    ),
    "stage": (
        {
            "resume_from_checkpoint": "first",
            "dataset_mixer_list": ["eval.jsonl"],
            "seed": 7,
            "beta": 0.1,
            "ref_model_name_or_path": "first/hf",
        },
        AFTER_A_STEP,
    ),
    "asynchronous": (
        {"async_steps": 2, "max_off_policy_steps": 4, "num_training_steps": 5, "reward_fn": "rewards.py:slow_at_first"},
        AFTER_A_STEP,
    ),
    "finished": ({**EVAL, "num_training_steps": 2}, None),
    # Later releases have other defaults for these, and refuse a setting for code where none is run.
    "like_trl": ({**SEVERAL_UPDATES, "like": "trl", "beta": 0.1, "code_max_execution_time": 3}, AFTER_A_STEP),
    "like_verl": ({**EVAL, "like": "verl", "use_peft": True, "learning_rate": None}, AFTER_A_STEP),
    "mix": (
        {
            **SEVERAL_UPDATES,
            "dataset_mixer_list": None,
            "tasks": {
                "sums": {"weight": 2, "dataset_mixer_list": ["train.jsonl"]},
                "short": {"weight": 1, "dataset_mixer_list": ["eval.jsonl"], "response_length": 4},
            },
        },
        BETWEEN_UPDATES,
    ),
    "dpo": (
        {**dict.fromkeys(OF_RL), "objective": "dpo", "dataset_mixer_list": ["pairs.jsonl"], "train_batch_size": 3},
        KILLED,
    ),
    # Release 0.2.0 reads these rows otherwise than 0.1.0 did.
    "corrected_rows": ({"dataset_mixer_list": ["boxes.jsonl"], "num_training_steps": 6}, AFTER_A_STEP),
}


def open_rl(*arguments, **variables):
    return subprocess.run([sys.executable, "-m", "open_rl", *arguments], env=os.environ | variables).returncode


def train(settings, **variables):
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(settings, file)
        file.flush()
        return open_rl("train", file.name, **variables)


def write_inputs(case):
    tiny.save_model(Path("model"), **SMALL)
    tiny.write_rows(Path("train.jsonl"), tiny.questions(range(10)))
    tiny.write_rows(Path("eval.jsonl"), tiny.questions(range(20, 24)))
    Path("hooks.py").write_text(HOOKS)
    Path("rewards.py").write_text(REWARDS)
    if case == "teacher":
        tiny.save_model(Path("teacher"), seed=1, **SMALL)
    if case == "episodes":
        from tests import talker

        talker.save_talker(Path("talker"), **SMALL)
    if case == "stage":
        assert train({**COMMON, "output_dir": "first", "num_training_steps": 1}) == 0
    if case == "dpo":
        tiny.write_rows(
            Path("pairs.jsonl"), [{"prompt": f"say {n}", "chosen": str(n), "rejected": "no"} for n in range(9)]
        )
    if case == "corrected_rows":
        rows = [{"prompt": f"say {n}", "solution": rf"\boxed{{{n}}} and \boxed{{2}}"} for n in range(6)]
        tiny.write_rows(Path("boxes.jsonl"), rows)


def write_run(case, is_continued):
    own, stop = RUNS[case]
    settings = {name: value for name, value in {**COMMON, **own}.items() if value is not None}
    variables = {"STOP": "post_step 4 SIGTERM" if is_continued else stop} if stop else {}
    with contextlib.ExitStack() as stack:
        servers = {}
        if case == "asynchronous":
            from tests.stand_in_vllm import StandInVLLM

            servers = {"vllm_server_urls": [stack.enter_context(StandInVLLM(Path("model")).serving())]}
            variables["SLOW_PROMPT"] = " 5+5?"
        status = train(settings | servers, **variables)
        assert status in ((143, -9) if stop else (0,)), status
        shutil.copytree("run", "stored")

        # What the release did next.
        assert open_rl("export", "run", "next/exported") == 0
        if stop is None:
            settings["num_training_steps"] += 2
        assert train(settings | servers) == 0
    Path("command.json").write_text(json.dumps(settings, indent=2))
    for name in ("metrics.jsonl", "traces", "hf"):
        if Path("run", name).exists():  # DPO has no traces.
            shutil.move(Path("run", name), "next")
    shutil.rmtree("run")
    os.rename("stored", "run")


def write_server():
    from tests.served import lessons, logprobs_of, serving
    from tests.served import train as train_client

    with serving("model", Path("run")) as served, served.client() as service:
        client = train_client(service.create_lora_training_client("model", rank=2, seed=0).result(), lessons(), steps=2)
        record = {
            "state": client.save_state("state").result().path,
            "sampler": client.save_weights_for_sampler("sampler").result().path,
            "logprobs": logprobs_of(client).tolist(),
            "logprobs_a_step_later": logprobs_of(train_client(client, lessons())).tolist(),
        }
    Path("next").mkdir()
    Path("next/server.json").write_text(json.dumps(record, indent=2))


def without_logs(member):
    if member.name.endswith((".log", ".out", "report.html", "__pycache__")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", choices=[*RUNS, "server"])
    parser.add_argument("--on", type=Path)
    options = parser.parse_args()
    out = options.out.resolve()
    earlier = options.on and options.on.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.getcwd()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if earlier:
                shutil.unpack_archive(earlier, filter="data")
                shutil.rmtree("next")
            else:
                write_inputs(case)
            if case == "server":
                write_server()
            else:
                write_run(case, is_continued=bool(earlier))
            with tarfile.open(out / f"{case}.tar.xz", "x:xz") as archive:
                archive.add(".", filter=without_logs)


if __name__ == "__main__":
    main()
