"""Advantages from one group's rewards."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, normalization: str) -> Tensor:
    """NaN marks an unscored sample: it stays out of the baseline and gets 0. Equal rewards give exactly 0."""
    scored = rewards[~rewards.isnan()]
    if not has_signal(rewards):
        return torch.zeros_like(rewards)
    centered = rewards - scored.mean()
    if normalization == "standard":
        centered = centered / (scored.std(correction=0) + 1e-8)
    return centered.nan_to_num(0.0)


def has_signal(rewards: Tensor) -> bool:
    """Whether the scored rewards differ. Rounding would make a test of their variance miss some equal ones."""
    return len(rewards[~rewards.isnan()].unique()) > 1
