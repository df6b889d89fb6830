"""Any function of each position's logits over the whole vocabulary, a few positions at a time.

`logprobs.py` is faster, but sees only a slice of the vocabulary at once, which cannot tell a nucleus or a top-k.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from open_rl.model.kernels.cpu_products import add_product_
from open_rl.model.logprobs import logit_factors, logits_of
from open_rl.model.lora import LowRank

# Logits in a chunk. While one is worked on, there are about eight tensors of its size.
_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_WHOLE_VOCABULARY = slice(None)

Summary = Callable[[Tensor, slice], Tensor]
"""Given the logits of some rows, and which rows those are, returns (rows, numbers). Backward calls it again."""


def summarise_logits(hidden: Tensor, weight: Tensor, low_rank: LowRank | None, summary: Summary) -> Tensor:
    """Returns the summary of `hidden @ weight.T`, with its gradient. `low_rank` is an adapter of the weight."""
    factors = logit_factors(hidden, weight, low_rank)
    with torch.autocast(hidden.device.type, enabled=False):
        return _InChunks.apply(*factors, summary)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, _CHUNK_LOGITS["cpu" if hidden.is_cpu else "cuda"] // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, narrow: Tensor | None, b: Tensor, rows: slice) -> Tensor:
    return logits_of(hidden[rows], weight, None if narrow is None else narrow[rows], b, _WHOLE_VOCABULARY)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, narrow: Tensor | None, b: Tensor, summary: Summary) -> Tensor:
        ctx.save_for_backward(hidden, weight, narrow, b)
        ctx.summary = summary
        return torch.cat([summary(_logits(hidden, weight, narrow, b, rows), rows) for rows in _chunks(hidden, weight)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, narrow, b = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # In float32, since many chunks are added up.
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_narrow, grad_b = (None, None) if narrow is None else (torch.empty_like(narrow), torch.zeros_like(b))
        for rows in _chunks(hidden, weight):
            logits = _logits(hidden, weight, narrow, b, rows).requires_grad_()
            with torch.enable_grad():
                (grad_logits,) = torch.autograd.grad(ctx.summary(logits, rows), logits, grad[rows])
            if grad_narrow is not None and grad_b is not None:
                grad_narrow[rows] = grad_logits @ b
                grad_b.addmm_(grad_logits.T, narrow[rows])
            grad_logits = grad_logits.to(weight.dtype)
            add_product_(grad_hidden[rows], grad_logits, weight.T)
            if grad_weight is not None:
                add_product_(grad_weight, grad_logits.T, hidden[rows].T)
        return grad_hidden, grad_weight, grad_narrow, grad_b, None  # Autograd casts each to its input's type.
