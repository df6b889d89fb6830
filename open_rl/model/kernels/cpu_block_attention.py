"""Attention from some queries to one block of keys on a CPU, with the log-sum-exp by which blocks are merged.

Torch's fused kernel always multiplies through MKL. Where oneDNN is the faster, large blocks use its products instead.
Tensors are (batch, heads, tokens, head_dim).
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from open_rl.model.kernels.cpu_products import onednn_is_faster, onednn_product

_FEW_SCORES = 2**17  # For each head of keys. With fewer, the many calls cost more than they gain.
_LOG2_E = math.log2(math.e)  # Scores are kept in base 2, since `exp` goes through MKL too, and `exp2` does not.

Mask = Tensor | Literal["causal", "none"]
"""A tensor is added to the scores. Under the causal mask, the queries after the keys' own tokens see all keys."""


def attend_block(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    if not _uses_onednn(q, k, mask):
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*map(_dense_heads, (q, k, v)), **_fused_options(mask, scale))
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:-1])
    for head, queries in enumerate(_by_key_head(q * (scale * _LOG2_E), k)):
        scores = _scores(queries, k[0, head], mask, q.shape[2])
        largest = scores.amax(-1, keepdim=True)
        odds = scores.sub_(largest).exp2_()
        total = odds.sum(-1, keepdim=True)
        torch.div(onednn_product(odds, v[0, head].T), total, out=_by_key_head(out, k)[head])
        torch.add(largest / _LOG2_E, total.log(), out=_by_key_head(lse, k)[head])
    return out, lse


def block_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this block's share of the gradients of `q`, `k` and `v`. `out` and `lse` are those of all blocks."""
    if not _uses_onednn(q, k, mask):
        return _fused_gradients(grad, q, k, v, out, lse, mask, scale)
    grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    by_query = (q * (scale * _LOG2_E), lse * _LOG2_E, grad, (grad * out).sum(-1))
    heads = zip(*(_by_key_head(tensor, k) for tensor in by_query), strict=True)
    for head, (queries, log_total, grad_out, mean_grad) in enumerate(heads):
        weights = _scores(queries, k[0, head], mask, q.shape[2]).sub_(log_total).exp2_()
        grad_scores = onednn_product(grad_out, v[0, head]).sub_(mean_grad).mul_(weights)
        _by_key_head(grad_q, k)[head] = onednn_product(grad_scores, k[0, head].T * scale)
        grad_k[0, head] = onednn_product(queries.T, grad_scores.T).T / _LOG2_E
        grad_v[0, head] = onednn_product(grad_out.T, weights.T).T
    return grad_q, grad_k, grad_v


def _fused_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel shares out the few heads of keys among the cores. A batch entry for each query head makes more."""
    key_heads = k.shape[1]
    grad, q, out, lse = (tensor[0].unflatten(0, (key_heads, -1)).transpose(0, 1) for tensor in (grad, q, out, lse))
    k, v = (tensor.expand(len(q), -1, -1, -1) for tensor in (k, v))
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad_q, grad_k, grad_v = fused(*map(_dense_heads, (grad, q, k, v, out)), lse, **_fused_options(mask, scale))
    return grad_q.transpose(0, 1).flatten(0, 1)[None], grad_k.sum(0, keepdim=True), grad_v.sum(0, keepdim=True)


def _fused_options(mask: Mask, scale: float) -> dict[str, Any]:
    if isinstance(mask, str):
        return {"dropout_p": 0.0, "is_causal": mask == "causal", "scale": scale}
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask, "scale": scale}


def _dense_heads(tensor: Tensor) -> Tensor:
    """The fused kernel takes a head's numbers to lie side by side, and does not check."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _uses_onednn(q: Tensor, k: Tensor, mask: Mask) -> bool:
    is_one_row = len(q) == 1 and (isinstance(mask, str) or mask.shape == (q.shape[2], k.shape[2]))
    scores = q.shape[1] // k.shape[1] * q.shape[2] * k.shape[2]
    return is_one_row and scores >= _FEW_SCORES and onednn_is_faster(q, k)


def _by_key_head(tensor: Tensor, k: Tensor) -> Tensor:
    """Stacks the tokens of the heads that share their keys: (head of keys, heads x tokens, head_dim or 1)."""
    return tensor.contiguous().view(k.shape[1], tensor.shape[1] // k.shape[1] * tensor.shape[2], -1)


def _scores(queries: Tensor, keys: Tensor, mask: Mask, tokens: int) -> Tensor:
    scores = onednn_product(queries, keys)
    if mask == "causal":
        mask = torch.full((len(keys), len(keys)), -torch.inf).triu_(1)
    if isinstance(mask, Tensor):
        scores.view(-1, tokens, len(keys))[:, : len(mask)].add_(mask)
    return scores
