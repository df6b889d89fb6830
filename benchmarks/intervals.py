"""How often `open-rl compare`'s interval covers a known difference, beside the usual paired t interval.

    python benchmarks/intervals.py [--evals 4000] [--solutions gsm8k_model_solutions.jsonl]

A simulated model is right with a chance whose logit is the sum of its level, the prompt's difficulty, the prompt's own
gain from training, and the seed's luck. Each is normal, so the true difference is an integral.
"""

import argparse
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from open_rl.analysis.intervals import paired_difference

DIFFICULTY = 1.5


class World(NamedTuple):
    """All in logits. The last two are standard deviations."""

    level_a: float
    level_b: float
    gain_by_prompt: float = 0.5
    seed_luck: float = 0.0


def share(level, *spreads):
    return stats.norm(level, math.hypot(DIFFICULTY, *spreads)).expect(special.expit)


def simulate(world, prompts, samples, seeds, random):
    """Returns each side's shares correct, as (seeds, prompts). A side with one seed is a fixed model."""
    difficulty = random.normal(0, DIFFICULTY, prompts)
    gain = random.normal(0, world.gain_by_prompt, prompts)
    sides = []
    for logits, count in zip((world.level_a + difficulty, world.level_b + difficulty + gain), seeds, strict=True):
        luck = random.normal(0, world.seed_luck if count > 1 else 0, (count, 1))
        sides.append(random.binomial(samples, special.expit(logits + luck)) / samples)
    return sides


def true_shares(world, seeds):
    luck_a, luck_b = (world.seed_luck if count > 1 else 0 for count in seeds)
    return share(world.level_a, luck_a), share(world.level_b, world.gain_by_prompt, luck_b)


def coverage(evals, truth):
    """Returns the percentages of `evals` in which our interval covers the truth, and in which the t interval does."""
    ours, errors, standard_errors = [], [], []
    for a, b in evals:
        found = paired_difference(a, b)
        ours.append(found.low <= truth <= found.high)
        changes = np.atleast_2d(b).mean(axis=0) - np.atleast_2d(a).mean(axis=0)
        errors.append(abs(changes.mean() - truth))
        standard_errors.append(changes.std(ddof=1) / math.sqrt(len(changes)))
    plain = np.array(errors) <= stats.t.ppf(0.975, len(changes) - 1) * np.array(standard_errors)
    return 100 * np.mean(ours), 100 * np.mean(plain)


def simulated_coverage(world, prompts, samples, seeds=(1, 1), evals=4000):
    random = np.random.default_rng(0)
    a, b = true_shares(world, seeds)
    return coverage((simulate(world, prompts, samples, seeds, random) for _ in range(evals)), b - a)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evals", type=int, default=4000)
    parser.add_argument("--solutions", type=Path, help="GSM8K's example_model_solutions.jsonl")
    arguments = parser.parse_args()

    def print_row(label, cells):
        print(f"| {label} |", " | ".join(f"{ours:.1f} ({plain:.1f})" for ours, plain in cells), "|", flush=True)

    print("One seed, with 30, 100 and 500 prompts: first with 1 sample a prompt, and then with 8")
    for world in (World(0, 0), World(0, 0.5), World(-2, 1, 1.0), World(-5, -4), World(4.5, 5), World(-7, -7, 4.0)):
        sizes = itertools.product((1, 8), (30, 100, 500))
        cells = [simulated_coverage(world, prompts, samples, evals=arguments.evals) for samples, prompts in sizes]
        print_row("{:.0%} and {:.0%}".format(*true_shares(world, (1, 1))), cells)

    print("200 prompts, with a seed's luck of 0, 0.1 and 0.3 logits: first with 1 sample a prompt, and then with 8")
    for seeds in ((2, 2), (3, 3), (5, 5), (1, 2), (1, 3)):
        cases = itertools.product((1, 8), (0, 0.1, 0.3))
        cells = [simulated_coverage(World(0, 0.5, 0.5, luck), 200, n, seeds, arguments.evals) for n, luck in cases]
        print_row("{} and {}".format(*seeds), cells)

    if arguments.solutions:
        print("Real answers, drawn with replacement: 30, 100 and 500 prompts")
        rows = [json.loads(line) for line in arguments.solutions.read_text().splitlines()]
        random = np.random.default_rng(0)
        for names in (("6b_finetuning", "175b_verification"), ("175b_finetuning", "6b_verification")):
            a, b = (np.array([float(row[name]["is_correct"]) for row in rows]) for name in names)
            cells = []
            for prompts in (30, 100, 500):
                draws = random.integers(len(rows), size=(arguments.evals, prompts))
                cells.append(coverage(((a[draw], b[draw]) for draw in draws), b.mean() - a.mean()))
            print_row(f"{a.mean():.0%} and {b.mean():.0%}", cells)


if __name__ == "__main__":
    main()
