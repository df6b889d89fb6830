"""Draws the next token from logits, given one uniform number per sample."""

import torch
from torch import Tensor

_LIKELY_NUCLEUS = 256


def draw_tokens(
    logits: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int = 0
) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their log-probs. These ignore `top_p` and `top_k`, as the trainer's do.

    On a GPU the host waits for nothing here, so a CUDA graph can hold it.
    """
    logits = logits.float()
    logprobs = torch.log_softmax(logits if temperature in (0, 1) else logits / temperature, dim=-1)
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        probabilities = logprobs.exp()
        if 0 < top_k < logits.shape[-1]:
            probabilities.masked_fill_(logprobs < logprobs.topk(top_k).values[:, -1:], 0)
            probabilities /= probabilities.sum(dim=-1, keepdim=True)
        if top_p < 1:
            probabilities.masked_fill_(probabilities < _smallest_in_nucleus(probabilities, top_p), 0)
        cumulative = probabilities.cumsum_(dim=-1)
        total = cumulative[:, -1:]
        # Staying below the total keeps rounding from choosing a token of probability zero.
        target = torch.minimum(uniforms[:, None] * total, torch.nextafter(total, torch.zeros_like(total)))
        tokens = torch.searchsorted(cumulative, target, right=True).clamp_(max=logits.shape[-1] - 1)
    return tokens.squeeze(1), logprobs.gather(1, tokens).squeeze(1)


def _smallest_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    # A nucleus is nearly always small, which spares a CPU the sorting of the whole vocabulary.
    largest = probabilities.topk(min(_LIKELY_NUCLEUS, probabilities.shape[-1])).values if probabilities.is_cpu else None
    if largest is None or largest.sum(dim=-1).min() < top_p:
        largest = probabilities.sort(descending=True).values
    last = (largest.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    return largest.gather(1, last.clamp_(max=largest.shape[-1] - 1))
