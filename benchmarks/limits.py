"""Speed and memory beyond the comparison with TRL. Each measurement runs in a process of its own.

python -m benchmarks.limits DATA_FOLDER [NAME ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

from benchmarks import workloads
from benchmarks.workloads import PROMPTS, peak_gib, train, workload_settings

HOOKS = ("pre_load_batch", "pre_step", "pre_optim_step", "post_train_batch", "post_step", "log_metrics")


def long_answers(_):
    """One group of 8 answers of 8,192 tokens, on a tiny model with 150,000 words."""
    from tests import tiny

    with tempfile.TemporaryDirectory() as folder:
        # FlexAttention, on a GPU, needs heads of at least 16.
        model = tiny.save_model(Path(folder), vocab_size=150_000, max_position_embeddings=16_384, head_dim=16, spread=0)
        settings = {**workload_settings(["why?"], 1, per_step=1), "model_name_or_path": model, "response_length": 8192}
        with mock.patch("open_rl.engines.embedded.decoder.Decoder._has_stopped", return_value=False):
            (row,) = train(**settings)
    return f"{row['batch/trained_tokens']:.0f} tokens trained with a peak of {peak_gib():.2f} GiB"


def tenfold_batch(data):
    """One step of 40 prompts, against steps of 4. The peak includes the sampler's cache, which grows to its budget."""
    prompts = workloads.conversations(data, "ordinary", 10 * PROMPTS)
    small = train(**workload_settings(prompts, 3))[1:]
    peak_before, (large,) = peak_gib(), train(**workload_settings(prompts, 1, per_step=10 * PROMPTS))
    growth = (
        10 * fmean(row["learner_tokens_per_second_step"] for row in small) / large["learner_tokens_per_second_step"]
    )
    return f"time for 10x the tokens is {growth:.1f}x, and peak memory {peak_before:.2f} -> {peak_gib():.2f} GiB"


def callbacks(data):
    """The time in the default callbacks' hooks, as a share of two steps without eval or saving."""
    from olmo_core.train.callbacks import Callback

    spent, totals = [], []

    def timed(method):
        def call(*arguments):
            started = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - started)

        return call

    class Timer(Callback):
        priority = 999

        def pre_step(self, batch):
            if self.step == 3:  # The last step saves.
                totals.append(sum(spent))

        def post_attach(self):
            for callback in self.trainer.callbacks.values():
                for hook in HOOKS:
                    setattr(callback, hook, timed(getattr(callback, hook)))

    prompts = workloads.conversations(data, "ordinary", 2 * PROMPTS)
    rows = train(**workload_settings(prompts, 3), callbacks={"timer": Timer(), "checkpointer": {}, "hf_export": {}})[:2]
    return f"{totals[0] / sum(row['time/total'] for row in rows):.2%} of a step"


def help_time(_):
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("open-rl"), "--help"], check=True, capture_output=True)
    return f"{time.perf_counter() - started:.2f} s"


def waits(solution_str):
    time.sleep(0.1)
    return 0


def waits_in_batches(completions):
    return [waits(completion) for completion in completions]


def slow_reward(_):
    """What a further reward that waits 100 ms a sample adds to the quickstart's steps."""
    results = []
    for name in ("waits", "waits_in_batches"):
        settings = {"reward_fn": f"{__file__}:{name}", "apply_verifiable_reward": True, "dataset_mixer_eval_list": []}
        rows = train("quickstart", **settings, num_training_steps=4)[1:]
        waited, total = (sum(row[key] for row in rows) for key in ("time/rewards", "time/total"))
        results.append(f"{name} {waited / (total - waited):.1%} of {(total - waited) / len(rows):.1f} s")
    return ", ".join(results)


def full_memory(_, **settings):
    """The peak over two of the quickstart's steps, with a KL reference and without eval."""
    train("quickstart", num_training_steps=2, dataset_mixer_eval_list=[], beta=0.01, **settings)
    return f"{peak_gib():.2f} GiB"


def lora_memory(data):
    return full_memory(data, use_peft=True)


MEASUREMENTS = {
    each.__name__: each
    for each in (long_answers, tenfold_batch, callbacks, help_time, slow_reward, full_memory, lora_memory)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("names", nargs="*", default=list(MEASUREMENTS))
    parser.add_argument("--here", action="store_true", help="Measure in this process, and print JSON.")
    options = parser.parse_args()
    for name in options.names:
        if options.here:
            print(json.dumps(MEASUREMENTS[name](options.data)))
        else:
            print(f"{name}: {workloads.in_new_process('benchmarks.limits', options.data, name, '--here')}", flush=True)
