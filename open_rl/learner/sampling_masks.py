"""Replays top-k and top-p in training: each target's log-prob is taken among the tokens that the sampler kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.model.truncation import kept_probabilities
from open_rl.types import IMPOSSIBLE, LIKELIEST_IDS, LIKELIEST_LOGPROBS, MASK_END, Datum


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
        self._surely_kept = np.concatenate([_surely_kept(datum) for datum in data], dtype=np.int64)

    @torch.no_grad()
    def kept(self, logprobs: Tensor, indices: np.ndarray) -> Tensor:
        """Given the log-probs (targets, vocabulary) at these targets, returns whether each token was kept."""
        device = logprobs.device
        kept = torch.zeros_like(logprobs, dtype=torch.bool)
        sizes = self._stops[indices] - self._starts[indices]
        is_unlisted = sizes == 0
        rules = self._rules[indices]
        for top_p, top_k in np.unique(rules[is_unlisted], axis=0).tolist():
            has_this_rule = (rules == (top_p, top_k)).all(axis=1)
            rows = upload(np.flatnonzero(is_unlisted & has_this_rule), device)
            kept[rows] = kept_probabilities(logprobs[rows], top_p, int(top_k), may_wait=True) > 0

        surely_kept = self._surely_kept[indices]
        listed = [self._ids[self._starts[index] : self._stops[index]] for index in indices]
        ids = np.concatenate([surely_kept.ravel(), *listed], dtype=np.int64)
        every_row = np.arange(len(indices))
        row_of_id = np.concatenate([np.repeat(every_row, surely_kept.shape[1]), np.repeat(every_row, sizes)])
        ids = np.minimum(ids, kept.shape[1] - 1)  # A reference may have fewer rows of padding than the policy.
        kept.view(-1).index_fill_(0, upload(row_of_id * kept.shape[1] + ids, device), True)
        return kept


def _surely_kept(datum: Datum) -> np.ndarray:
    """Returns (targets, n): ids that the sampler kept, even where other weights or rounding would now leave them out.

    Without its likeliest tokens among them, the policy's probabilities of those could add up to more than 1.
    """
    targets = datum.targets[:, None]
    if LIKELIEST_IDS not in datum.inputs:
        return targets
    is_possible = datum.inputs[LIKELIEST_LOGPROBS] > IMPOSSIBLE
    return np.concatenate([targets, np.where(is_possible, datum.inputs[LIKELIEST_IDS], targets)], axis=1)
