"""Which tokens top-k and top-p keep. The embedded engine and the trainer both follow this rule, and so does vLLM."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from open_rl.types import LONGEST_MASK, MASK_END

_LIKELY_NUCLEUS = 256


def kept_probabilities(logprobs: Tensor, top_p: float, top_k: int, may_wait: bool) -> Tensor:
    """Returns (rows, vocabulary), with 0 for each token that is left out. A row need not add up to 1.

    `may_wait` is whether the host may wait for the device, which it may not in a CUDA graph.
    """
    probabilities = logprobs.exp()
    if 0 < top_k < logprobs.shape[-1]:
        probabilities.masked_fill_(logprobs < logprobs.topk(top_k).values[:, -1:], 0)
        probabilities /= probabilities.sum(dim=-1, keepdim=True)
    if top_p < 1:
        probabilities.masked_fill_(probabilities < _smallest_in_nucleus(probabilities, top_p, may_wait), 0)
    return probabilities


def _smallest_in_nucleus(probabilities: Tensor, top_p: float, may_wait: bool) -> Tensor:
    if not may_wait:
        return _last_needed(probabilities.sort(descending=True).values, top_p)
    # A nucleus is nearly always small, so only few rows need their whole vocabulary sorted.
    largest = probabilities.topk(min(_LIKELY_NUCLEUS, probabilities.shape[-1])).values
    smallest = _last_needed(largest, top_p)
    is_wide = largest.cumsum(dim=-1)[:, -1] < top_p
    if is_wide.any():
        smallest[is_wide] = _last_needed(probabilities[is_wide].sort(descending=True).values, top_p)
    return smallest


def _last_needed(descending: Tensor, top_p: float) -> Tensor:
    last = (descending.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    return descending.gather(1, last.clamp_(max=descending.shape[-1] - 1))


def list_kept(probabilities: Tensor) -> Tensor:
    """Returns each row's kept ids, filled up with at least one `MASK_END`. A row with too many lists none."""
    largest = probabilities.topk(min(LONGEST_MASK + 1, probabilities.shape[-1]))
    is_kept = largest.values > 0
    is_kept &= is_kept.sum(dim=-1, keepdim=True) <= LONGEST_MASK
    return F.pad(torch.where(is_kept, largest.indices, MASK_END), (0, 1), value=MASK_END)


def as_sampling_mask(listed: np.ndarray) -> np.ndarray:
    """Takes rows of `list_kept`, and returns them one after another, each with a single `MASK_END`."""
    is_needed = listed != MASK_END
    is_needed[..., -1] = True
    return listed[is_needed].astype(np.int32)
