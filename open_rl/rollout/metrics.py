"""Describes groups of samples as metrics."""

from collections import Counter, defaultdict
from statistics import fmean

from open_rl.types import Group, Sample


def batch_metrics(groups: list[Group], filtered: list[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    tokens = sum(sample.length for sample in samples)
    logprobs = sum(float(turn.completion.logprob_array.sum(dtype=float)) for sample in samples for turn in sample.turns)
    return {
        **sample_metrics(samples, reward_prefix="", prefix="val/"),
        # The mean surprise at its own tokens estimates the sampler's entropy, at no cost.
        "sampler/entropy": -logprobs / tokens,
        "batch/filtered_prompts": len(filtered),
        "batch/filtered_prompts_zero": sum(all(sample.score.reward == 0 for sample in g.samples) for g in filtered),
        "batch/filtered_prompts_solved": sum(all(sample.score.correct for sample in g.samples) for g in filtered),
        "batch/sampled_prompts": len(groups),
        "batch/sampled_tokens": tokens,
    }


def sample_metrics(samples: list[Sample], reward_prefix: str, prefix: str) -> dict[str, float]:
    lengths = [sample.length for sample in samples]
    values = defaultdict(list)
    for sample in samples:
        if sample.score.reward is not None:
            values["scores"].append(sample.score.reward)
        for name, value in sample.score.metrics.items():
            values[f"objective/{name}"].append(value)
    return {
        **{reward_prefix + name: fmean(found) for name, found in values.items()},
        f"{prefix}unscored_rate": fmean(sample.score.reward is None for sample in samples),
        **{
            f"{prefix}reward_failures_{cause}": count
            for cause, count in Counter(sample.score.failure for sample in samples).items()
            if cause
        },
        f"{prefix}stop_rate": fmean(sample.completion.finish_reason == "stop" for sample in samples),
        f"{prefix}sequence_lengths": fmean(lengths),
        f"{prefix}sequence_lengths_min": min(lengths),
        f"{prefix}sequence_lengths_max": max(lengths),
    }
