"""What the speed benchmarks share: the prompts, and one timed run of open_rl."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, SEED = 4, 8, 64, 42
FILES = {"ordinary": "gsm8k_train.jsonl", "few-shot": "open_instruct_rlvr.jsonl"}


def conversations(folder, workload, count):
    """Returns the first `count` prompts, from GSM8K's or open-instruct's file, or made up if that is not there."""
    path = Path(folder, FILES[workload])
    if not path.exists():
        prompts = made_up_prompts(count, shots=8 if workload == "few-shot" else 0)
    elif workload == "few-shot":
        rows = map(json.loads, path.read_text().splitlines())
        prompts = [row["messages"][0]["content"] for row in rows if row["dataset"] == "gsm8k"]
    else:
        prompts = [json.loads(line)["question"] for line in path.read_text().splitlines()]
    return [[{"role": "user", "content": prompt}] for prompt in prompts[:count]]


def made_up_prompts(count, shots):
    """Returns word problems about as long as GSM8K's, each after the same worked examples."""
    rng = random.Random(SEED)

    def problem():
        place = rng.choice(["A bakery", "One farm", "The market", "Our school", "Each depot", "That shop"])
        thing = rng.choice(["loaves", "eggs", "apples", "pencils", "crates", "tickets"])
        start, daily, sold = rng.randrange(100, 400), rng.randrange(10, 40), rng.randrange(10, 90)
        days = rng.randrange(2, 9)
        question = (
            f"{place} starts the week with {start} {thing}. It gets {daily} more on each of the next {days} days, "
            f"and then sells {sold} of them to a neighbour. How many {thing} are left at the end of the week?"
        )
        total = start + daily * days
        return question, f"It has {start} + {daily} * {days} = {total}. So the answer is {total - sold}."

    header = "".join("Question: {}\nAnswer: {}\n\n".format(*problem()) for _ in range(shots))
    return [header + ("Question: " if shots else "") + problem()[0] for _ in range(count)]


def alternating(completions, **_):
    """Differs within every group, so that nothing is filtered."""
    return [float(index % 2) for index in range(len(completions))]


def train(config=None, **settings):
    """The rows of metrics.jsonl, with nothing saved."""
    import open_rl

    with tempfile.TemporaryDirectory() as folder:
        callbacks = {"checkpointer": None, "hf_export": None, **settings.pop("callbacks", {})}
        open_rl.fit(config, output_dir=folder, callbacks=callbacks, **settings)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def workload_settings(prompts, steps, per_step=PROMPTS, images=None):
    import datasets

    return {
        "model_name_or_path": MODEL,
        "model_dtype": "float32",
        "compile_model": False,
        "dataset_mixer_list": datasets.Dataset.from_dict({"prompt": prompts} | ({"image": images} if images else {})),
        "max_prompt_token_length": 2048,
        "reward_fn": f"{__file__}:alternating",
        "num_unique_prompts_rollout": per_step,
        "num_samples_per_prompt_rollout": SAMPLES,
        "response_length": NEW_TOKENS,
        "num_training_steps": steps,
        "seed": SEED,
    }


def peak_gib():
    """On a GPU its memory, and otherwise the process's."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def environment():
    """Returns the variables of a measuring process."""
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    # TRL would spread its model over every GPU that it sees.
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return env


def in_new_process(module, *arguments, seconds=None):
    """Runs a measurement alone, so that its peak memory is its own. It prints its result as a last line of JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
