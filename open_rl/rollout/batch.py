"""Turns a step's groups into what the train module gets, and describes them as metrics."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import TypedDict

import torch
from torch import Tensor

from open_rl.algorithms.advantages import group_advantages, has_signal, leave_one_out, whiten
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.rollout.sampler import Group, Sample


@dataclass
class Episode:
    """One sample, as the train module sees it. Tensors have one entry per completion token."""

    prompt: list[int]
    completion: list[int]
    loss_mask: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    reward: float
    # The train module fills these in where its algorithm needs them.
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


class Batch(TypedDict):
    episodes: list[Episode]
    """The samples to train on."""
    groups: list[Group]
    """Every sampled group, filtered ones too."""
    advantages: list[list[Episode | float]]
    """By group and sample: the episode that holds them, or a number for a sample that is not trained on."""
    metrics: dict[str, float]


def rewards_of(group: Group) -> Tensor:
    rewards = [sample.score.reward for sample in group.samples]
    return torch.tensor([torch.nan if reward is None else reward for reward in rewards], dtype=torch.float64)


def _against_the_group(rewards: Tensor, settings: AlgorithmSettings) -> Tensor:
    if not settings.has_group_baseline:
        return torch.zeros_like(rewards)
    if settings.advantage_estimator == "rloo":
        return leave_one_out(rewards)
    return group_advantages(rewards, settings.advantage_normalization_type)


def _episode(group: Group, sample: Sample, advantage: float, settings: AlgorithmSettings) -> Episode | None:
    """None for a sample that is left out of the loss."""
    completion, reward = sample.completion, sample.score.reward
    if reward is None or (settings.mask_truncated_completions and completion.finish_reason == "length"):
        return None
    logprobs = torch.tensor(completion.logprobs)
    mask = torch.ones_like(logprobs, dtype=torch.bool)
    return Episode(group.prompt.tokens, completion.tokens, mask, logprobs, torch.full_like(logprobs, advantage), reward)


def _whiten_rewards(episodes: list[Episode]) -> None:
    masks = [episode.loss_mask for episode in episodes]
    returns = [torch.full(episode.loss_mask.shape, episode.reward, dtype=torch.float64) for episode in episodes]
    for episode, whitened in zip(episodes, whiten(returns, masks), strict=True):
        episode.advantages = whitened


def make_batch(groups: list[Group], settings: AlgorithmSettings, filter_equal: bool) -> Batch:
    advantages: list[list[Episode | float]] = []
    filtered = []
    for group in groups:
        rewards = rewards_of(group)
        numbers = _against_the_group(rewards, settings).tolist()
        if filter_equal and not has_signal(rewards):
            filtered.append(group)
            advantages.append(numbers)
        else:
            pairs = zip(group.samples, numbers, strict=True)
            advantages.append([_episode(group, sample, number, settings) or number for sample, number in pairs])
    episodes = [entry for entries in advantages for entry in entries if isinstance(entry, Episode)]
    if episodes and settings.advantage_estimator == "reinforce_pp":
        _whiten_rewards(episodes)
    return Batch(episodes=episodes, groups=groups, advantages=advantages, metrics=_batch_metrics(groups, filtered))


def _batch_metrics(groups: list[Group], filtered: list[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    return {
        **sample_metrics(samples, reward_prefix="", prefix="val/"),
        # The mean surprise at its own tokens estimates the sampler's entropy, at no cost.
        "sampler/entropy": -fmean(logprob for sample in samples for logprob in sample.completion.logprobs),
        "batch/filtered_prompts": len(filtered),
        "batch/filtered_prompts_zero": sum(all(sample.score.reward == 0 for sample in g.samples) for g in filtered),
        "batch/filtered_prompts_solved": sum(all(sample.score.correct for sample in g.samples) for g in filtered),
        "batch/sampled_prompts": len(groups),
        "batch/sampled_tokens": sum(len(sample.completion.tokens) for sample in samples),
    }


def sample_metrics(samples: list[Sample], reward_prefix: str, prefix: str) -> dict[str, float]:
    lengths = [len(sample.completion.tokens) for sample in samples]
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
