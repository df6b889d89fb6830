"""Log-probs of chosen tokens, a chunk of positions at a time, so that memory never holds tokens x vocabulary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = 2**24
# Up to this many log-probs (256 MiB) wait for the backward pass; chunks beyond that are computed again.
_KEPT_LOGITS = 2**26


def token_logprobs(
    hidden: Tensor, weight: Tensor, index: Tensor, targets: Tensor, temperature: float, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """`log_softmax(hidden[index] @ weight.T / temperature)` at `targets`, and its entropy or zeros, in float32.

    Samples that share a prefix share entries of `index`; each position is projected once.
    """
    positions, position_of_target = torch.unique(index, return_inverse=True)
    if torch.is_autocast_enabled(hidden.device.type):
        weight = weight.to(torch.get_autocast_dtype(hidden.device.type))
    scaled = (hidden.index_select(0, positions) / temperature).to(weight.dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = position_of_target, targets, torch.is_grad_enabled(), with_entropy
        logprobs, entropy = _ChunkedLogprobs.apply(scaled, weight, *arguments)
    return logprobs, entropy.index_select(0, position_of_target)


def _chunks(hidden: Tensor, weight: Tensor, position_of_target: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of positions, each with the indices of the targets that they predict."""
    size = max(1, _CHUNK_LOGITS // len(weight))
    for start in range(0, len(hidden), size):
        yield slice(start, start + size), torch.nonzero(position_of_target // size == start // size).squeeze(1)


def _log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float()
    return torch.log_softmax(logits, dim=-1, out=logits)


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, position: Tensor, targets: Tensor, keep: bool, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        result = torch.empty(len(targets), device=hidden.device)
        entropy = torch.zeros(len(hidden), device=hidden.device)
        ctx.kept = {}
        ctx.set_materialize_grads(False)
        for rows, members in _chunks(hidden, weight, position):
            logprobs = _log_softmax(hidden[rows], weight)
            result[members] = logprobs[position[members] - rows.start, targets[members]]
            if with_entropy:
                entropy[rows] = -logprobs.exp().mul_(logprobs).sum(-1)
            if keep and rows.stop * len(weight) <= _KEPT_LOGITS:
                ctx.kept[rows.start] = logprobs
        ctx.save_for_backward(hidden, weight, position, targets, entropy)
        return result, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, position, targets, entropy = ctx.saved_tensors
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        grad_by_position = grad.new_zeros(len(hidden)).index_add_(0, position, grad)
        for rows, members in _chunks(hidden, weight, position):
            logprobs = ctx.kept.pop(rows.start) if rows.start in ctx.kept else _log_softmax(hidden[rows], weight)
            # By the logits, a log-prob's derivative is one-hot minus p, and the entropy's is -p (log p + entropy).
            factor = -grad_by_position[rows, None]
            if grad_entropy is not None:
                factor = factor - grad_entropy[rows, None] * (logprobs + entropy[rows, None])
            grad_logits = logprobs.exp_().mul_(factor)
            chosen = (position[members] - rows.start) * len(weight) + targets[members]
            grad_logits.view(-1).index_add_(0, chosen, grad[members])
            grad_logits = grad_logits.to(weight.dtype)
            torch.mm(grad_logits, weight, out=grad_hidden[rows])
            if weight.dtype == torch.float32:
                grad_weight.addmm_(grad_logits.T, hidden[rows])
            else:
                grad_weight += grad_logits.T @ hidden[rows]
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None, None
