"""Attention over a prefix tree on a CPU. Memory grows with the row's length, never with its square.

Each block of keys meets all the queries below it at once, and the partial results are merged by their log-sum-exps.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_rl.model.kernels.cpu_block_attention import Mask, attend_block, block_gradients
from open_rl.model.recurrence import Advance, Inputs, scan_row
from open_rl.model.tree import PrefixTree, visible

# Finite, so that a query which sees no key of a block gets a weight of zero there instead of NaN.
HIDDEN = -1e30
# Runs of keys share a masked call up to this many keys: for fewer, the call costs more than its work.
_SMALL_BLOCK = 96
# Longer runs are cut, since within a block the scores that the mask hides are computed too.
_LARGE_BLOCK = 256


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, HIDDEN)


def merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Folds attention over further keys into `out` (..., head_dim) and its log-sum-exp `lse` (...), in place."""
    out.lerp_(other_out, (other_lse - lse).sigmoid_().unsqueeze(-1).to(out.dtype))
    torch.logaddexp(lse, other_lse, out=lse)


@dataclass
class _Block:
    keys: slice
    queries: slice
    mask: Mask


class _BlockAttention(torch.autograd.Function):
    """Attention over a list of blocks. Tensors are (1, heads, tokens, head_dim).

    It computes in float32 whatever their type, since many blocks are added up. On a Zen 5 that is also faster than
    bfloat16.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], scale: float) -> Tensor:
        inputs = q, k, v
        q, k, v = (tensor.float() for tensor in inputs)
        out = torch.zeros_like(q)
        lse = torch.full(q.shape[:-1], -torch.inf)
        for block in blocks:
            queries = (0, slice(None), block.queries)
            keys = (slice(None), slice(None), block.keys)
            part, part_lse = attend_block(q[:, :, block.queries], k[keys], v[keys], block.mask, scale)
            merge_(out[queries], lse[queries], part[0], part_lse[0])
        out = out.to(inputs[0].dtype)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.blocks = blocks
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, q, k, v, out, lse = (tensor.float() for tensor in (grad, *ctx.saved_tensors))
        grad_q = torch.zeros_like(q)
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        for block in ctx.blocks:
            queries = (slice(None), slice(None), block.queries)
            keys = (slice(None), slice(None), block.keys)
            part_q, grad_k[keys], grad_v[keys] = block_gradients(
                grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries], block.mask, ctx.scale
            )
            grad_q[queries].add_(part_q)
        return grad_q, grad_k, grad_v, None, None  # Autograd casts each to its input's type.


class TreeLayout:
    """One training row. It keeps the masks that it builds, for every layer and for the backward pass."""

    def __init__(self, tree: PrefixTree, device: torch.device, skipped: int = 0) -> None:
        self.tree = tree
        self._skipped = skipped
        self._tree_positions = torch.from_numpy(tree.positions).to(device)
        self.tokens = torch.from_numpy(tree.tokens[skipped:]).to(device)
        self.positions = self._tree_positions[skipped:]
        self._subtree_end = torch.from_numpy(tree.subtree_end).to(device)
        self._depth = int(tree.positions.max()) + 1
        self._blocks: dict[int | None, list[_Block]] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        window = window if window is not None and window < self._depth else None
        q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))
        return self._attend_blocks(q, k, v, scale, window).squeeze(0).transpose(0, 1)

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        return scan_row(self.tree.subtree_end, inputs, advance)

    def _attend_blocks(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._blocks:
            blocks = (self._block(keys, window) for keys in self._key_ranges(window))
            self._blocks[window] = [block for block in blocks if block]
        return _BlockAttention.apply(q, k, v, self._blocks[window], scale)

    def _key_ranges(self, window: int | None) -> list[slice]:
        length = len(self.tree)
        if window is not None:
            return _cut(slice(0, length))
        ranges: list[slice] = []
        branches = self._skipped + 1 + np.flatnonzero(np.diff(self.tree.subtree_end[self._skipped :]))
        for stop in [*branches.tolist(), length]:
            if ranges and stop - ranges[-1].start <= _SMALL_BLOCK:
                ranges[-1] = slice(ranges[-1].start, stop)
            else:
                ranges.append(slice(ranges[-1].stop if ranges else self._skipped, stop))
        return [block for run in [slice(0, self._skipped), *ranges] for block in _cut(run)]

    def _block(self, keys: slice, window: int | None) -> _Block | None:
        """Returns the queries that see these keys, with their mask, or None if the keys are outside every window."""
        ends = self.tree.subtree_end[keys]
        start, stop = max(keys.start, self._skipped), int(ends.max())
        last_seen = np.arange(len(self.tree)) if self.tree.sees_until is None else self.tree.sees_until
        start = int(np.searchsorted(last_seen, start))  # The start of a picture may see keys further on in it.
        is_causal = start == keys.start and (last_seen[keys] == np.arange(keys.start, keys.stop)).all()
        if window is not None:
            in_reach = np.flatnonzero(self.tree.positions[start:stop] < self.tree.positions[keys].max() + window)
            if not len(in_reach):
                return None
            stop = start + int(in_reach[-1]) + 1
        queries = slice(start - self._skipped, stop - self._skipped)
        if window is None and ends.min() == stop and is_causal:
            return _Block(keys, queries, "causal")
        if window is None and keys.stop <= self._skipped:
            return _Block(keys, queries, "none")
        seeing, seen = torch.from_numpy(last_seen[start:stop, None]), torch.arange(keys.start, keys.stop)
        distance = self.positions[queries, None] - self._tree_positions[keys]
        mask = visible(seeing, seen, self._subtree_end[keys], distance, window)
        return _Block(keys, queries, as_bias(mask, torch.float32))


def _cut(keys: slice) -> list[slice]:
    """Returns blocks of nearly equal size."""
    edges = np.linspace(keys.start, keys.stop, math.ceil((keys.stop - keys.start) / _LARGE_BLOCK) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges.tolist())]
