"""Describes groups of samples as metrics, and episodes for the run's files."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from open_rl.types import Group, Sample


def batch_metrics(groups: list[Group], filtered: list[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    tokens = sum(sample.length for sample in samples)
    logprobs = sum(float(turn.completion.logprob_array.sum(dtype=float)) for sample in samples for turn in sample.turns)
    return {
        **sample_metrics(samples, reward_prefix="", prefix="val/"),
        **tool_time(samples, "time/tools"),
        # The mean surprise at its own tokens estimates the sampler's entropy, at no cost.
        "sampler/entropy": -logprobs / max(1, tokens),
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
        f"{prefix}stop_rate": fmean(sample.finish_reason == "stop" for sample in samples),
        f"{prefix}sequence_lengths": fmean(lengths),
        f"{prefix}sequence_lengths_min": min(lengths),
        f"{prefix}sequence_lengths_max": max(lengths),
        **{prefix + name: value for name, value in _episode_metrics(samples).items()},
    }


def tool_time(samples: list[Sample], name: str) -> dict[str, float]:
    """Returns the seconds that an average episode waited for its tools, its environment or its agent."""
    seconds = [sample.interaction.tool_seconds for sample in samples if sample.interaction]
    return {name: fmean(seconds)} if seconds else {}


def _episode_metrics(samples: list[Sample]) -> dict[str, float]:
    interactions = [sample.interaction for sample in samples if sample.interaction]
    if not interactions:
        return {}
    counts: Counter[str] = sum((each.counts for each in interactions), Counter())
    failures = {f"tool_{name}": count for name, count in counts.items() if name.startswith("failures_")}
    return {
        "turns": fmean(len(each.turn_rewards) for each in interactions),
        "tool_calls": counts["calls"] / len(interactions),
        "tool_failure_rate": sum(failures.values()) / max(1, counts["calls"]),
        **failures,
        "tool_results_cut": counts["results_cut"],
        "max_steps_rate": counts["max_steps"] / len(interactions),
    }


def episode_fields(sample: Sample) -> dict[str, Any]:
    """Returns what a line of traces or evals has for an episode, beyond a plain answer's fields."""
    interaction = sample.interaction
    if interaction is None:
        return {}
    turns = [
        {
            "prompt_tokens": turn.prompt,
            "completion_tokens": turn.completion.token_array,
            "logprobs": turn.completion.logprob_array,
            "reward": reward,
        }
        for turn, reward in zip(sample.turns, interaction.turn_rewards, strict=False)
    ]
    failure = {"failure": f"{interaction.failure}: {interaction.detail}"} if interaction.failure else {}
    return {"turns": turns, "opening": interaction.opening, "conversation": interaction.messages, **failure}
