"""Whole steps of open_rl and of TRL's GRPOTrainer in turn, with the same model, prompts, dtype, threads and loss.

python -m benchmarks.against_trl DATA_FOLDER
"""

import argparse
import json
import time
from statistics import fmean

from benchmarks import sides, workloads
from benchmarks.workloads import PROMPTS, SEED

# On a CPU, TRL is faster with small micro-batches, and without gradient checkpointing or continuous batching.
MICRO_BATCH = {"cpu": {"ordinary": 2, "few-shot": 1}, "cuda": {"ordinary": 32, "few-shot": 8}}
STEPS = {"ordinary": 3, "few-shot": 2}


def measure(side, options, workload):
    from open_rl.devices.device import default_device
    from open_rl.rollout.stream import PromptStream

    prompts = workloads.conversations(options.data, workload, PROMPTS * (options.steps or STEPS[workload]))
    job = sides.Job(prompts, options.micro_batch or MICRO_BATCH[default_device().type][workload])
    if side == "open_rl":
        return {**sides.measure_open_rl(job), "rate": measure_product_rate()}
    job.conversations = [PromptStream(prompts, SEED)[position][1] for position in range(len(prompts))]
    if workload == "few-shot":  # Its first step is left out, and would take ten minutes.
        job.conversations[:PROMPTS] = [[{"role": "user", "content": "Name a colour."}]] * PROMPTS
    return sides.measure_trl(job)


def measure_product_rate():
    """The best float32 FLOP/s that either library reaches on one of the model's matrices."""
    import torch

    from open_rl.devices.device import default_device
    from open_rl.model.kernels.cpu_products import product

    count = 16_384 if torch.cuda.is_available() else 600
    rows, weight = (torch.randn(size, 576, device=default_device()) for size in (count, 1536))
    rates = []
    for multiply in (product, torch.nn.functional.linear) * 5:
        started = time.perf_counter()
        for _ in range(50):
            result = multiply(rows, weight)
        result.sum().item()
        rates.append(50 * 2 * count * weight.numel() / (time.perf_counter() - started))
    return max(rates)


def least_flop(ours):
    """A forward pass to sample, and a forward and a backward pass to train: 8 FLOP a weight for each distinct token."""
    blocks, head = 106_168_320, 49_152 * 576
    return 8 * (blocks * ours["distinct"] + head * ours["tokens"])


def compare(options, workload):
    def run(name):
        flags = [
            "--only",
            name,
            "--workloads",
            workload,
            "--steps",
            options.steps,
            "--micro_batch",
            options.micro_batch,
        ]
        return workloads.in_new_process("benchmarks.against_trl", options.data, *flags)

    # A shared machine's speed drifts, so our shorter run goes both before and after TRL's.
    before, theirs, after = run("open_rl"), run("TRL"), run("open_rl")
    found = {"open_rl": {key: fmean([before[key], after[key]]) for key in before}, "TRL": theirs}
    found["open_rl"]["peak"] = max(before["peak"], after["peak"])
    print(f"\n{workload:10}{'ms/token':>10}{'s/step':>10}{'sampling':>10}{'training':>10}{'peak GiB':>10}")
    for name, each in found.items():
        each["token"] = 1000 * each["step"] / each["tokens"]
        print(f"{name:10}" + "".join(f"{each[key]:10.2f}" for key in ("token", "step", "sampling", "training", "peak")))
    ours, rate = found["open_rl"], found["open_rl"]["rate"]
    print(f"open_rl is {theirs['token'] / ours['token']:.1f} times as fast", end=" ")
    print(f"({before['step']:.1f} s a step before TRL's run, and {after['step']:.1f} s after).")
    print(f"Its {least_flop(ours) / 1e12:.2f} TFLOP a step at {rate / 1e9:.0f} GFLOP/s are", end=" ")
    print(f"{least_flop(ours) / rate / ours['step']:.0%} of its time.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--workloads", nargs="+", default=list(workloads.FILES), choices=workloads.FILES)
    parser.add_argument("--steps", type=int, default=0, help="The first is left out.")
    parser.add_argument("--micro_batch", type=int, default=0, help="TRL's.")
    parser.add_argument("--only", choices=("open_rl", "TRL"), help="Measure one side here, and print JSON.")
    options = parser.parse_args()
    for workload in options.workloads:
        if options.only:
            print(json.dumps({**measure(options.only, options, workload), "peak": workloads.peak_gib()}))
        else:
            compare(options, workload)
