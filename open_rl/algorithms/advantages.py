"""Advantages from rewards. In a group's rewards, NaN marks an unscored sample, which gets 0 and is in no baseline."""

import numpy as np
import torch
from torch import Tensor


def group_advantages(rewards: Tensor, normalization: str, correction: int = 0, epsilon: float = 1e-8) -> Tensor:
    """Returns each reward minus the mean, and with `standard` over their deviation. Equal rewards give exactly 0."""
    if not has_signal(rewards):
        return torch.zeros_like(rewards)
    centered = rewards - rewards[~rewards.isnan()].mean()
    if normalization == "standard":
        centered = centered / divisor_of(rewards, correction, epsilon)
    return centered.nan_to_num(0.0)


def divisor_of(rewards: Tensor, correction: int, epsilon: float) -> float:
    """Returns the scored rewards' standard deviation plus `epsilon`, or 1 where they do not differ."""
    if not has_signal(rewards):
        return 1.0
    return float(rewards[~rewards.isnan()].std(correction=correction)) + epsilon


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of the others."""
    count = int((~rewards.isnan()).sum())
    return group_advantages(rewards, "centered") * count / max(count - 1, 1)


def has_signal(rewards: Tensor) -> bool:
    """Whether the scored rewards differ. Rounding would make a test of their variance miss some equal ones."""
    return len(rewards[~rewards.isnan()].unique()) > 1


def whiten(values: list[Tensor]) -> list[Tensor]:
    """Gives the tokens of all sequences together a mean of 0 and a variance of 1."""
    every = torch.cat(values).double()
    if every.min() == every.max():
        return [torch.zeros_like(each) for each in values]
    mean = every.mean()
    deviation = every.std(correction=0) + 1e-8
    return [((each.double() - mean) / deviation).float() for each in values]


def whiten_rewards(rewards: list[float], lengths: list[int]) -> list[float]:
    """Like `whiten`, for sequences in which every token has the sequence's reward."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    centered = np.array(rewards) - np.average(rewards, weights=lengths)
    deviation = np.sqrt(np.average(centered**2, weights=lengths))
    return (centered / (deviation + 1e-8)).tolist()


def gae(values: Tensor, rewards: list[float], gamma: float, lam: float) -> Tensor:
    """Returns each token's generalised advantage estimate.

    `values[t]` is of the state before token t, and `rewards[t]` comes with that token. Nothing follows the last.
    """
    advantages = []
    running = upcoming = 0.0
    for value, reward in zip(reversed(values.tolist()), reversed(rewards), strict=True):
        running = reward + upcoming - value + gamma * lam * running
        upcoming = gamma * value
        advantages.append(running)
    return torch.tensor(advantages[::-1])
