"""Draws the next token from logits, given one uniform number per sample."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_rl.model.truncation import as_sampling_mask, kept_probabilities, list_kept
from open_rl.types import IMPOSSIBLE, Alternatives, Sampling


class Choice(NamedTuple):
    """What was drawn for one sample."""

    token: int
    logprob: float
    alternatives: Alternatives


def draw_tokens(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Returns a row for each sample: its token, that token's log-prob, and any alternatives that `sampling` asks for.

    It is one tensor of float64, so that one download fetches it all. On a GPU the host waits for nothing here, so a
    CUDA graph can hold it.
    """
    temperature = sampling.temperature
    logits = logits.float()
    logprobs = torch.log_softmax(logits if temperature in (0, 1) else logits / temperature, dim=-1)
    alternatives: list[Tensor] = []
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        probabilities = kept_probabilities(logprobs, sampling.top_p, sampling.top_k, may_wait=logits.is_cpu)
        if sampling.has_mask:
            alternatives.append(list_kept(probabilities))
            logprobs = logprobs.masked_fill_(probabilities == 0, -torch.inf).log_softmax(dim=-1)
        cumulative = probabilities.cumsum_(dim=-1)
        total = cumulative[:, -1:]
        # Staying below the total keeps rounding from choosing a token of probability zero.
        target = torch.minimum(uniforms[:, None] * total, torch.nextafter(total, torch.zeros_like(total)))
        tokens = torch.searchsorted(cumulative, target, right=True).clamp_(max=logits.shape[-1] - 1)
    if sampling.likeliest:
        likeliest = logprobs.topk(sampling.likeliest)
        alternatives = [likeliest.indices, likeliest.values.clamp(min=IMPOSSIBLE), *alternatives]
    return torch.cat([part.double() for part in (tokens, logprobs.gather(1, tokens), *alternatives)], dim=1)


def read_choices(drawn: Tensor, sampling: Sampling) -> list[Choice]:
    """Downloads what `draw_tokens` has returned."""
    rows = drawn.cpu().numpy()
    ends = [2, 2 + sampling.likeliest, 2 + 2 * sampling.likeliest]
    chosen, ids, logprobs, listed = np.split(rows, ends, axis=1)
    choices = []
    for row, (token, logprob) in enumerate(chosen.tolist()):
        alternatives = Alternatives(
            sampling_mask=as_sampling_mask(listed[row]) if sampling.has_mask else None,
            likeliest_ids=ids[row : row + 1].astype(np.int32) if sampling.likeliest else None,
            likeliest_logprobs=logprobs[row : row + 1].astype(np.float32) if sampling.likeliest else None,
        )
        choices.append(Choice(int(token), logprob, alternatives))
    return choices
