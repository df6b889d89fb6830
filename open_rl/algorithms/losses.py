"""Per-token policy losses."""

import torch
from torch import Tensor


def dapo(ratio: Tensor, advantages: Tensor, clip_lower: float, clip_higher: float) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and whether clipping cut off its gradient."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_lower, 1 + clip_higher)
    return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped
