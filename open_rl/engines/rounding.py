"""Rounds float32 weights for a sampler that computes in bfloat16."""

import torch
from torch import Tensor

_SCRAMBLER = -0x61C88647  # 2**32 over the golden ratio, as a signed number.


def rounded_without_bias(weights: Tensor) -> Tensor:
    """Rounds float32 to bfloat16, up or down with the odds that keep the mean.

    Published weights are bfloat16 numbers, and RL moves each by far less than the way to the next. Rounding to the
    nearest would undo nearly all that has been learned. The draw is a hash of the value, so a run still repeats.
    """
    bits = weights.view(torch.int32)
    draw = (bits * _SCRAMBLER).bitwise_right_shift_(16).bitwise_and_(0xFFFF)
    return draw.add_(bits).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)
