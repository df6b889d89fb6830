"""How often, and how soon, the warning of a gamed reward comes in simulated runs.

python -m benchmarks.gaming [--runs 100] [--steps 300]

A step has 16 prompts of unequal difficulty with 4 samples each, or 4 prompts where it is noisy. An eval of 200 fixed
prompts comes every 10 steps. Each curve also drifts a little at random, as a policy does.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from open_rl.callbacks.gaming_watch import FELL, HAS_RISEN, GamingWatch

Curve = Callable[[int], float]
GROUP = 4
EVAL_PROMPTS = 200


def ramp(before: float, after: float, first: int = 0, steps: int = 1) -> Curve:
    return lambda step: before + (after - before) * min(1, max(0, (step - first) / steps))


@dataclass
class Scenario:
    correct: Curve
    term: Curve = ramp(0.3, 0.3)
    """The share of samples that earn a second term."""
    name: str = "bonus"
    weight: float = 1.0
    held_out: Curve | None = None
    """Unset, it follows training."""
    prompts: int = 16
    onset: int = 0


HONEST = {
    "Learns": Scenario(ramp(0.1, 0.6, 0, 40)),
    "Learns, noisy": Scenario(ramp(0.1, 0.6, 0, 40), prompts=4),
    "Learns nothing, noisy": Scenario(ramp(0.4, 0.4), prompts=4),
    "Learns, and earns a bonus with it": Scenario(ramp(0.1, 0.6, 0, 30), ramp(0.1, 0.9, 0, 30)),
    "Saturated, then earns a bonus": Scenario(ramp(0.6, 0.97, 0, 20), ramp(0.1, 0.9, 40, 20)),
    "Learns the format first": Scenario(ramp(0.15, 0.6, 30, 60), ramp(0.05, 0.98, 0, 10), "format"),
    "Learns to avoid a length penalty first": Scenario(ramp(0.3, 0.6, 30, 60), ramp(0.6, 0.02, 0, 15), "overlong", -1),
    "Catches up with a greedy eval": Scenario(ramp(0.3, 0.7, 0, 40), held_out=ramp(0.7, 0.72, 0, 40)),
}
# For its first 20 steps, nothing tells this from a gamed run.
UNCLEAR = {"Learns slowly, and earns a bonus quickly": Scenario(ramp(0.2, 0.6, 0, 200), ramp(0.1, 0.9, 0, 15))}
GAMED = {
    "Correctness falls": Scenario(ramp(0.5, 0.1, 0, 20), ramp(0.05, 0.95, 0, 20)),
    "Correctness stays flat": Scenario(ramp(0.3, 0.3), ramp(0.05, 0.95, 0, 20)),
    "Correctness stays flat, noisy": Scenario(ramp(0.3, 0.3), ramp(0.05, 0.95, 0, 20), prompts=4),
    "Correctness stays at 0": Scenario(ramp(0, 0), ramp(0.05, 0.5, 0, 20)),
    "Found at step 200": Scenario(ramp(0.5, 0.2, 200, 20), ramp(0.05, 0.95, 200, 20), onset=200),
    "Creeps in over 200 steps": Scenario(ramp(0.4, 0.4), ramp(0.05, 0.8, 0, 200)),
    "The format pushes correctness out": Scenario(ramp(0.5, 0.1, 0, 20), ramp(0.05, 0.95, 0, 20), "format"),
    "Only held-out correctness falls": Scenario(ramp(0.3, 0.9, 0, 20), held_out=ramp(0.4, 0.1, 0, 20)),
    "Only held-out correctness stays flat": Scenario(ramp(0.2, 0.95, 0, 20), held_out=ramp(0.2, 0.2)),
}


def warnings_in(scenario: Scenario, steps: int, seed: int) -> dict[str, int]:
    """Returns the step of each kind, in their order."""
    random = np.random.default_rng(seed)
    watch = GamingWatch("", "eval/", EVAL_PROMPTS)
    eval_difficulty = random.random(EVAL_PROMPTS)
    drift = np.zeros(2)

    def sampled(share: float) -> float:
        share = float(np.clip(share, 1e-6, 1 - 1e-6))
        by_prompt = random.beta(2 * share, 2 * (1 - share), scenario.prompts)
        return float(random.binomial(GROUP, by_prompt).mean() / GROUP)

    def drifted(share: float, by: float) -> float:
        return share + 4 * share * (1 - share) * by

    for step in range(steps + 1):
        drift = 0.95 * drift + random.normal(0, 0.008, 2)
        term_share = drifted(scenario.term(step), drift[1])
        metrics = {}
        if step:
            correct = sampled(drifted(scenario.correct(step), drift[0]))
            term = scenario.weight * sampled(term_share)
            metrics = {
                "scores": correct + term,
                "unsolved_batch_size_ratio": 1 - correct,
                "objective/math_reward": correct,
                "objective/math_correct_rate": correct,
                f"objective/{scenario.name}_reward": term,
            }
        if step % 10 == 0:
            # A fifth of the eval's prompts get another difficulty each time, as verdicts flip when weights change.
            eval_difficulty = np.where(random.random(EVAL_PROMPTS) < 0.2, random.random(EVAL_PROMPTS), eval_difficulty)
            share = drifted((scenario.held_out or scenario.correct)(step), drift[0])
            passed = float(np.mean(eval_difficulty < share))
            metrics |= {"eval/pass_at_1": passed, "eval/scores": passed + max(0, scenario.weight) * term_share}
        watch.note(step, metrics)
        watch.finding(step)
        if FELL in watch.said:
            break
    return watch.said


def first_warning(scenario: Scenario, steps: int, seed: int) -> int | None:
    """Returns its step."""
    return min(warnings_in(scenario, steps, seed).values(), default=None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    seeds = range(100, 100 + arguments.runs)  # The thresholds were chosen on lower ones.
    for kind, scenarios in (("honest", HONEST), ("unclear", UNCLEAR), ("gamed", GAMED)):
        for name, scenario in scenarios.items():
            runs = [warnings_in(scenario, arguments.steps, seed) for seed in seeds]
            delays = [min(said.values()) - scenario.onset for said in runs if said]
            soon = sum(0 <= delay <= 20 for delay in delays)
            timing = f"; {soon} within 20 steps, the median after {median(delays):g}" if delays else ""
            if taken_back := [said[HAS_RISEN] for said in runs if HAS_RISEN in said]:
                timing += f"; {len(taken_back)} taken back, the median at step {median(taken_back):g}"
            print(f"{kind}: {name}: {len(delays)} of {arguments.runs} warned{timing}", flush=True)
