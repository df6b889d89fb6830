"""Describes groups of samples as metrics."""

from collections import Counter, defaultdict
from statistics import fmean

from open_rl.types import Group, Sample


def batch_metrics(groups: list[Group]) -> dict[str, float]:
    filtered = [group for group in groups if group.is_filtered]
    samples = [sample for group in groups for sample in group.samples]
    tokens = sum(sample.length for sample in samples)
    logprobs = sum(float(sample.logprob_array.sum(dtype=float)) for sample in samples)
    zero = [all(set(sample.score.every_reward) == {0} for sample in group.samples) for group in filtered]
    solved = [all(sample.score.correct for sample in group.samples) for group in filtered]
    neither = [not (is_zero or is_solved) for is_zero, is_solved in zip(zero, solved, strict=True)]
    return {
        **sample_metrics(samples, reward_prefix="", prefix="val/"),
        **_by_outcome(samples),
        **role_metrics(groups),
        **tool_time(samples, "time/tools"),
        # The mean surprise at its own tokens estimates the sampler's entropy, at no cost.
        "sampler/entropy": -logprobs / max(1, tokens),
        "batch/filtered_prompts": len(filtered),
        "batch/filtered_prompts_zero": sum(zero),
        "batch/filtered_prompts_solved": sum(solved),
        "batch/filtered_prompts_nonzero": sum(neither),
        "batch/filtered_prompts_pct": len(filtered) / len(groups),
        "val/total_reward_groups": len(groups) - len(filtered),
        "batch/sampled_prompts": len(groups),
        "batch/sampled_tokens": tokens,
    }


def outcomes_of(group: Group) -> list[bool]:
    """Returns whether each scored sample is correct. An unscored sample is not a wrong one, so it is left out."""
    return [sample.score.correct for sample in group.samples if sample.score.reward is not None]


def named_roles(groups: list[Group]) -> list[str]:
    """Returns every role that an episode has named with its rewards."""
    return sorted({role for group in groups for sample in group.samples for role in sample.score.roles})


def role_rewards(group: Group, role: str) -> list[float]:
    """Returns what the role has earned. A game that is over before its first turn counts too, if it has a reward."""
    if group.roles == [None]:
        return []
    scored = [sample for sample in group.samples if sample.score.reward is not None]
    rewards = [sample.score.roles.get(role, sample.reward_of(role)) for sample in scored]
    return [reward for reward in rewards if reward is not None]


def role_metrics(groups: list[Group], prefix: str = "") -> dict[str, float]:
    metrics: dict[str, float] = {}
    for role in named_roles(groups):
        of_the_role = {}
        if rewards := [reward for group in groups for reward in role_rewards(group, role)]:
            of_the_role["scores"] = fmean(rewards)
        if own := [group for group in groups if role in group.roles]:
            played = [sample for group in own for sample in group.samples if role in sample.turn_roles]
            of_the_role["turns"] = fmean(sample.turn_roles.count(role) for sample in played)
            of_the_role["sequence_lengths"] = fmean(sample.tokens_of(role).sum() for sample in played)
            of_the_role["equal_rewards_rate"] = fmean(group.has_equal_rewards_for(role) for group in own)
        metrics |= {f"{prefix}roles/{role}/{name}": value for name, value in of_the_role.items()}
    return metrics


def _by_outcome(samples: list[Sample]) -> dict[str, float]:
    solved = [sample.length for sample in samples if sample.score.correct]
    unsolved = [sample.length for sample in samples if not sample.score.correct]
    forms = [sample.score.metrics["format_rate"] for sample in samples if "format_rate" in sample.score.metrics]
    lists: dict[str, list] = {
        "val/sequence_lengths_solved": solved,
        "val/sequence_lengths_unsolved": unsolved,
        "val/format_scores": forms,
    }
    means = {name: fmean(values) for name, values in lists.items() if values}
    return {**means, "unsolved_batch_size_ratio": len(unsolved) / len(samples)}


def sample_metrics(samples: list[Sample], reward_prefix: str, prefix: str) -> dict[str, float]:
    lengths = [sample.length for sample in samples]
    values = defaultdict(list)
    for sample in samples:
        if sample.score.reward is not None:
            values["scores"].append(sample.score.reward)
        for name, value in sample.score.metrics.items():
            values[f"objective/{name}"].append(value)
        # The terms of the reward that come from verifiers, each of which logs a `_correct_rate`.
        verified = [
            share for name, share in sample.score.shares.items() if f"{name}_correct_rate" in sample.score.metrics
        ]
        if verified:
            values["objective/verifiable_reward"].append(sum(verified))
            values["objective/verifiable_correct_rate"].append(sum(verified) > 0)
    failures = Counter(sample.score.failure for sample in samples if sample.score.failure)
    return {
        **{reward_prefix + name: fmean(found) for name, found in values.items()},
        f"{prefix}unscored_rate": fmean(sample.score.reward is None for sample in samples),
        f"{prefix}model_failure_rate": fmean(sample.score.blame == "model" for sample in samples),
        f"{prefix}machinery_failure_rate": fmean(sample.score.blame == "machinery" for sample in samples),
        **{f"{prefix}reward_failures_{cause}": count for cause, count in failures.items()},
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
