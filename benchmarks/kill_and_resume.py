"""Kills a run with SIGKILL at random moments, and compares how it ends with the unbroken run.

python -m benchmarks.kill_and_resume --kills 20
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import open_rl
from tests import tiny
from tests.support import REWARDS, metrics_of, same_weights, steps_in, without_times

# Where a fuse is lit: a function, and how many seconds later at most the kill follows.
PHASES = {
    "sampling": ("open_rl.rollout.loader.RolloutLoader._sample_groups", 0.02),
    "training": ("open_rl.train_module.GRPOTrainModule.train_batch", 0.02),
    "saving": ("open_rl.checkpoints.RunCheckpointer.save", 0.04),
    "pruning": ("open_rl.checkpoints.CheckpointFolder._remove", 0.001),
    "eval": ("open_rl.callbacks.eval.evaluate", 0.02),
    "export": ("open_rl.trainer.write_model", 0.004),
    "metrics": ("open_rl.callbacks.metrics.MetricsCallback.log_metrics", 0.001),
}


def train_until_killed(settings, phase, calls, share):
    """The kill comes a random time after the `calls`-th entry into the phase."""
    import pkgutil

    target, longest = PHASES[phase]
    owner, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    function, remaining = getattr(owner, name), iter(range(calls, -(10**6), -1))

    def lighting(*arguments, **keywords):
        if next(remaining) == 1:
            threading.Timer(share * longest, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return function(*arguments, **keywords)

    setattr(owner, name, lighting)
    sys.setswitchinterval(1e-4)
    open_rl.fit(**settings)
    time.sleep(1)


def compare(root, kills, seed):
    """Returns the kills by phase, and the names of what differs at the end."""
    root, rng = Path(root), random.Random(seed)
    settings = {
        "model_name_or_path": tiny.save_model(root / "model"),
        "dataset_mixer_list": [tiny.write_rows(root / "train.jsonl", tiny.questions(range(25)))],
        "dataset_mixer_eval_list": [tiny.write_rows(root / "eval.jsonl", tiny.questions(range(30, 36)))],
        "reward_fn": f"{REWARDS}:varied",
        "num_training_steps": 6 * kills + 4,
        "num_unique_prompts_rollout": 3,
        "response_length": 10,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.2,
        "checkpoint_state_freq": 2,
        "keep_last_n_checkpoints": 1,
        "local_eval_every": 2,
        "eval_on_step_0": True,
        "save_freq": 2,
        "save_traces": True,
        "callbacks": {"progress": None},
    }
    whole, broken = root / "whole", root / "broken"
    # Each attempt is forked from a server that has only imported the libraries, which saves seconds.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["open_rl.run", "tests.support"])
    hits = Counter()
    for phase in (list(PHASES)[(number + 2) % len(PHASES)] for number in range(kills)):
        arguments = ({**settings, "output_dir": broken}, phase, rng.randint(1, 2), rng.random())
        process = processes.Process(target=train_until_killed, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL, f"the attempt ended with {process.exitcode}"
        hits[phase] += 1
    for folder in (broken, whole):
        open_rl.fit(**settings, output_dir=folder)
    same = {
        "weights": same_weights(whole / "hf", broken / "hf"),
        "metrics": without_times(metrics_of(whole)) == without_times(metrics_of(broken)),
        "checkpoints": steps_in(whole / "checkpoints") == steps_in(broken / "checkpoints"),
        **{name: _content(whole / name) == _content(broken / name) for name in ("traces", "evals", "hf_steps")},
    }
    return hits, [name for name, is_same in same.items() if not is_same]


def _content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("step*/**/*") if path.is_file()} | {
        path.name: path.read_bytes() for path in folder.glob("step*.jsonl")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        hits, differences = compare(folder, options.kills, options.seed)
    print(f"Killed in: {dict(hits)}")
    print(f"Differs from the unbroken run: {', '.join(differences) or 'nothing'}")
    sys.exit(bool(differences))
