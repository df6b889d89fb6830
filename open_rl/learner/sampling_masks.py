"""Replays top-k and top-p in training: each target's log-prob is taken among the tokens that the sampler kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.model.truncation import kept_probabilities
from open_rl.types import MASK_END, Datum


def is_truncated(datum: Datum) -> bool:
    """Whether its inputs have the sampler's `top_p` and `top_k`, which is what asks for the replay."""
    return "top_p" in datum.inputs


class SamplingMasks:
    """The masks of a row's targets. Where none is listed, the sampler's rule is applied to the model's own logits."""

    def __init__(self, data: Sequence[Datum]) -> None:
        masks, rules = [], []
        for datum in data:
            listed = datum.sampling_mask if is_truncated(datum) else None
            masks.append(np.full(len(datum.targets), MASK_END) if listed is None else listed)
            rules.append((datum.inputs.get("top_p", 1.0), datum.inputs.get("top_k", 0)))
        self._ids = np.concatenate(masks)
        self._stops = np.flatnonzero(self._ids == MASK_END)
        self._starts = np.concatenate([[0], self._stops[:-1] + 1])
        self._rules = np.repeat(np.array(rules, float), [len(datum.targets) for datum in data], axis=0)
        self._targets = np.concatenate([datum.targets for datum in data], dtype=np.int64)

    @torch.no_grad()
    def kept(self, logprobs: Tensor, indices: np.ndarray) -> Tensor:
        """Given the log-probs (targets, vocabulary) at these targets, returns whether each token was kept."""
        device = logprobs.device
        kept = torch.zeros_like(logprobs, dtype=torch.bool)
        sizes = self._stops[indices] - self._starts[indices]
        for top_p, top_k in np.unique(self._rules[indices[sizes == 0]], axis=0).tolist():
            rows = upload(np.flatnonzero((sizes == 0) & (self._rules[indices] == (top_p, top_k)).all(axis=1)), device)
            kept[rows] = kept_probabilities(logprobs[rows], top_p, int(top_k), may_wait=True) > 0

        # The target itself was kept, even where other weights or rounding would now leave it out.
        listed = [self._ids[self._starts[index] : self._stops[index]] for index in indices]
        ids = np.concatenate([self._targets[indices], *listed], dtype=np.int64)
        every_row = np.arange(len(indices))
        row_of_id = np.concatenate([every_row, np.repeat(every_row, sizes)])
        ids = np.minimum(ids, kept.shape[1] - 1)  # A reference may have fewer rows of padding than the policy.
        kept.view(-1).index_fill_(0, upload(row_of_id * kept.shape[1] + ids, device), True)
        return kept
