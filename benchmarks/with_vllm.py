"""Needs vLLM. Shows how far asynchronous steps overlap, and compares the two engines' sampling speed.

.venv-vllm/bin/python -m benchmarks.with_vllm DATA_FOLDER [overlap] [sampling]
"""

import argparse
import os
from statistics import fmean
from unittest import mock

from benchmarks import workloads
from benchmarks.workloads import PROMPTS, train, workload_settings

WAITING = "time/trainer_waiting_for_data"


def mean(rows, name):
    return fmean(row[name] for row in rows)


def overlap(data):
    """Trainer and engine get half the cores each. Steps that fill or drain the queue are left out."""
    prompts = workloads.conversations(data, "ordinary", 2 * 6)
    in_turn = train(**workload_settings(prompts, 3, per_step=2), vllm_num_engines=1)[1:]
    ahead = train(**workload_settings(prompts, 6, per_step=2), vllm_num_engines=1, async_steps=1)[2:-1]
    sampling, training = mean(in_turn, WAITING), mean(in_turn, "time/training")
    print(f"sampling {sampling:.1f} s, training {training:.1f} s, sync {mean(in_turn, 'time/weight_sync'):.1f} s")
    print(f"synchronous step {mean(in_turn, 'time/total'):.1f} s")
    step = mean(ahead, "time/total")
    print(f"asynchronous step {step:.1f} s, {step / max(sampling, training):.2f} times the slower part", flush=True)


def sampling(data):
    """Each engine gets every core, and nothing is trained, since the reward filters every group."""
    from open_rl.placement import Place

    settings = workload_settings(workloads.conversations(data, "ordinary", 3 * PROMPTS), 3)
    settings["reward_fn"] = lambda completions: [0] * len(completions)
    with mock.patch("open_rl.engines.engine_places", lambda _: [Place(0, sorted(os.sched_getaffinity(0)))]):
        for name, engines in {"embedded": 0, "vllm": 1}.items():
            rows = train(**settings, vllm_num_engines=engines)[1:]
            print(f"{name}: {mean(rows, 'batch/sampled_tokens') / mean(rows, WAITING):.0f} tokens a second", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("names", nargs="*", default=["overlap", "sampling"])
    options = parser.parse_args()
    for name in options.names:
        {"overlap": overlap, "sampling": sampling}[name](options.data)
