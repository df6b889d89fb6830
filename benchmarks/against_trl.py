"""Whole steps of open_rl and of TRL's GRPOTrainer in turn, with the same model, prompts, dtype, threads and loss.

python -m benchmarks.against_trl DATA_FOLDER
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import alternation, forced_turns, machine, sides, workloads
from benchmarks.workloads import MODEL, NEW_TOKENS, PROMPTS, SAMPLES, SEED
from open_rl.config import load_config
from open_rl.data.shapes import shapes_rows
from open_rl.tasks.stream import PromptStream

_MODULE = "benchmarks.against_trl"
# On a CPU, TRL is faster with small micro-batches.
MICRO_BATCHES = (4, 8, 16) if torch.cuda.is_available() else (1, 2, 4)


@dataclass
class Workload:
    prompts: str = "ordinary"
    prompts_per_step: int = PROMPTS
    answer_tokens: int = NEW_TOKENS
    never_stops: bool = False
    turns: int = 1
    dtype: torch.dtype = torch.float32

    def check_tokens(self, side, tokens):
        """An episode ends early if a forced call is not parsed, and the sides would then do unlike work."""
        expected = self.prompts_per_step * SAMPLES * self.turns * self.answer_tokens
        if self.never_stops and tokens != expected:
            sys.exit(f"{side} sampled {tokens} tokens in a step, but the workload has {expected}.")


WORKLOADS = {
    "ordinary": Workload(),
    "long": Workload(prompts_per_step=1, answer_tokens=512, never_stops=True),
    "few-shot": Workload("few-shot"),
    "turns": Workload(answer_tokens=forced_turns.TURN_TOKENS, never_stops=True, turns=forced_turns.TURNS),
    "bfloat16": Workload(dtype=torch.bfloat16),
    "images": Workload("shapes", prompts_per_step=8, answer_tokens=8),
}


def job_with_images(options, workload, count):
    """The quickstart's with pictures. Every step has new ones, so no embeddings are left from an earlier one."""
    recipe = load_config("quickstart_images", {}).model
    rows = shapes_rows("train")[:count]
    return sides.Job(
        [[{"role": "user", "content": row["question"]}] for row in rows],
        options.micro_batch,
        recipe.model_name_or_path,
        workload.prompts_per_step,
        answer_tokens=workload.answer_tokens,
        warm_up_tokens=workload.answer_tokens,
        images=[row["image"] for row in rows],
        processor_options=recipe.mm_processor_kwargs,
    )


def make_job(options, workload, folder):
    count = workload.prompts_per_step * (1 + options.steps)
    if workload.prompts == "shapes":
        return job_with_images(options, workload, count)
    job = sides.Job(
        workloads.conversations(options.data, workload.prompts, count),
        options.micro_batch,
        prompts_per_step=workload.prompts_per_step,
        answer_tokens=workload.answer_tokens,
        warm_up_tokens=min(workload.answer_tokens, NEW_TOKENS),
        never_stops=workload.never_stops,
        bfloat16=workload.dtype == torch.bfloat16,
    )
    if workload.turns > 1:
        job.tool_tokenizer = folder
        job.conversations = forced_turns.with_header(job.conversations, forced_turns.save_tokenizer(MODEL, folder))
    return job


def measure(options, workload, folder):
    job = make_job(options, workload, folder)
    if options.only == "micro_batch":
        return sides.best_micro_batch(job, MICRO_BATCHES)
    if options.takes_turns:
        job.after_step = alternation.wait_for_turn
    if options.only == "open_rl":
        found = sides.measure_open_rl(job)
    else:
        # It gets the prompts in our order. It has nothing to compile, so its first step may be short.
        stream = PromptStream(job.conversations, SEED)
        job.conversations = [stream[position][1] for position in range(len(job.conversations))]
        job.conversations[: job.prompts_per_step] = [[{"role": "user", "content": "Why?"}]] * job.prompts_per_step
        if job.images:
            stream_of_rows = PromptStream(range(len(job.images)), SEED)
            job.images = [job.images[stream_of_rows[position][1]] for position in range(len(job.images))]
            job.images[: job.prompts_per_step] = [None] * job.prompts_per_step
        job.warm_up_tokens = 4
        found = sides.measure_trl(job)
    workload.check_tokens(options.only, found["fewest_tokens"])
    return {**found, "peak": workloads.peak_gib(), **machine.rates(workload.dtype)}


def compare(options, name):
    def arguments(only, *flags, workload=name):
        return [options.data, "--only", only, "--workloads", workload, "--steps", str(options.steps), *flags]

    print(f"\n{name}:", flush=True)
    if not (micro_batch := options.micro_batch):
        seconds = workloads.in_new_process(_MODULE, *arguments("micro_batch"))
        print("TRL's training of one group:", ", ".join(f"{each:.1f} s in {size}s" for size, each in seconds.items()))
        micro_batch = min(seconds, key=seconds.get)
    flags = ["--takes_turns", "--micro_batch", str(micro_batch)]
    each_side = [arguments("open_rl", *flags), arguments("TRL", *flags)]
    if WORKLOADS[name].dtype != torch.float32:
        each_side.append(arguments("open_rl", *flags, workload="ordinary"))
    ours, theirs, *in_float32 = alternation.alternate([[sys.executable, "-m", _MODULE, *own] for own in each_side])
    report(WORKLOADS[name], ours, theirs)
    for side in in_float32:
        print(f"Against its own float32, it is {speed(ours, side)}.", flush=True)


def speed(ours, other):
    speeds = seconds_per_token(other) / seconds_per_token(ours)
    return f"{np.median(speeds):.2f} times as fast ({speeds.min():.2f} to {speeds.max():.2f} by round)"


def seconds_per_token(side):
    return np.array(side["steps"]) / side["tokens_by_step"]


def report(workload, ours, theirs):
    columns = ("ms/token", "tokens", "s/step", "sampling", "training", "peak GiB", "GFLOP/s", "GB/s")
    print(" " * 8 + "".join(f"{column:>10}" for column in columns) + "  each step")
    for side, own in (("open_rl", ours), ("TRL", theirs)):
        figures = [1000 * np.median(seconds_per_token(own))]
        figures += [own[key] for key in ("tokens", "step", "sampling", "training", "peak")]
        figures += [own["flop_rate"] / 1e9, own["byte_rate"] / 1e9]
        steps = " ".join(f"{seconds:.1f}" for seconds in own["steps"])
        print(f"{side:8}" + "".join(f"{figure:10.2f}" for figure in figures) + f"  {steps}")
    least = machine.least_seconds(ours, workload.answer_tokens * workload.turns, workload.dtype)
    limit = "" if workload.prompts == "shapes" else f", at {least / ours['step']:.0%} of the machine's limit"
    print(f"open_rl is {speed(ours, theirs)}{limit}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Where it lacks a file, word problems are made up.")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="Timed ones, after one that warms up.")
    parser.add_argument("--micro_batch", type=int, default=0, help="TRL's. Unset, it is the best of three.")
    parser.add_argument("--only", choices=("open_rl", "TRL", "micro_batch"), help="Measure one thing, and print JSON.")
    parser.add_argument("--takes_turns", action="store_true", help="With --only, wait for a line after each step.")
    options = parser.parse_args()
    for name in options.workloads:
        workload = WORKLOADS[name]
        if options.only:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(measure(options, workload, folder)))
        elif workload.dtype == torch.bfloat16 and not machine.has_bfloat16():
            print(f"\n{name}: left out, since this processor has no instructions for it.")
        else:
            file = workloads.FILES.get(workload.prompts)
            if file and not (path := Path(options.data, file)).exists():
                print(f"\nThere is no {path}, so the prompts of {name} are made up.", end="")
            compare(options, name)


if __name__ == "__main__":
    main()
