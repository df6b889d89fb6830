"""Attention over a prefix tree on a GPU: FlexAttention, which skips the blocks of the mask that hide every key.

One compiled kernel serves every row and window. Rows are padded to whole blocks, the window is data and not code, and
the blocks to visit are found on the host from the tree, so no mask of tokens x tokens is ever built.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from open_rl.devices.device import upload
from open_rl.model.compiler import compiled, vary_length
from open_rl.model.recurrence import Advance, Inputs, scan_row
from open_rl.model.tree import PrefixTree

_BLOCK = 128
# The compiler treats a dimension of 1 as a case of its own, so even the shortest row gets two blocks.
_SHORTEST_ROW = 2 * _BLOCK
_NARROWEST_HEAD = 16
# Torch's tiles for wider heads than this overflow a GPU's shared memory.
_WIDEST_TUNED_HEAD = 256
_SMALL_TILES = {"BLOCK_M": 16, "BLOCK_N": 16, "num_stages": 1}


class _Mask(NamedTuple):
    """A row's mask for one window."""

    subtree_end: Tensor
    positions: Tensor
    window_end: Tensor
    """For each key, the first position that is too far away to see it."""
    block_lists: tuple[Tensor, ...]
    """Counts and indices of blocks, in `BlockMask`'s order: partly and fully visible by query, then both by key."""
    sees_until: Tensor | None
    """As in the tree. Rows that have it get a kernel of their own."""


class FlexLayout:
    """One training row. Filler tokens follow the tree's; each sees only itself, and nothing is read from them."""

    def __init__(self, tree: PrefixTree, device: torch.device, skipped: int = 0) -> None:
        length = max(_SHORTEST_ROW, len(tree) + -len(tree) % _BLOCK)
        filler = (0, length - len(tree))
        self._tree = tree
        self._device = device
        self._positions = np.pad(tree.positions, filler)
        self._subtree_end = np.concatenate([tree.subtree_end, np.arange(len(tree), length) + 1])
        self._sees_until = np.arange(length)
        if tree.sees_until is not None:
            self._sees_until[: len(tree)] = tree.sees_until
        self._masks: dict[int | None, _Mask] = {}
        self._skipped = skipped
        self.tokens = upload(np.pad(tree.tokens, filler)[skipped:], device)
        self.positions = upload(self._positions[skipped:], device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        if self._skipped:  # With a query for every key, the one compiled kernel serves these rows too.
            q = F.pad(q, (0, 0, 0, 0, self._skipped, 0))
        # The kernel needs heads of at least 16, and is tuned for powers of two. Zeros change no product.
        head_dim = q.shape[-1]
        width = max(_NARROWEST_HEAD, 1 << (head_dim - 1).bit_length())
        if width > head_dim:
            q, k, v = (F.pad(tensor, (0, width - head_dim)) for tensor in (q, k, v))
        q, k, v = (vary_length(tensor.contiguous(), 0) for tensor in (q, k, v))
        attended = compiled(_attend)(q, k, v, self._masks[window], scale)
        if self._skipped:
            attended = attended[self._skipped :]
        return attended[..., :head_dim] if width > head_dim else attended

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        return scan_row(self._tree.subtree_end, inputs, advance)

    def _mask(self, window: int | None) -> _Mask:
        length = len(self._positions)
        window_end = self._positions + min(window or length, length)
        partly, fully = _visible_blocks(self._subtree_end, self._positions, window_end, self._sees_until)
        by_token = [self._upload(table, 0) for table in (self._subtree_end, self._positions, window_end)]
        block_lists = []
        for blocks in (partly, fully, partly.T, fully.T):
            counts = blocks.sum(axis=1)
            visible_first = np.argsort(~blocks, axis=1, kind="stable")
            block_lists += [self._upload(counts[None, None], 2), self._upload(visible_first[None, None], 2, 3)]
        sees_until = None if self._tree.sees_until is None else self._upload(self._sees_until, 0)
        return _Mask(by_token[0], by_token[1], by_token[2], tuple(block_lists), sees_until)

    def _upload(self, table: np.ndarray, *varying_dims: int) -> Tensor:
        tensor = upload(table.astype(np.int32).ravel(), self._device)
        return vary_length(tensor.view(table.shape).detach(), *varying_dims)


def _visible_blocks(
    subtree_end: np.ndarray, positions: np.ndarray, window_end: np.ndarray, sees_until: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two tables by (query block, key block): where the mask applies, and where all see all."""
    subtree_end, positions, window_end = (table.reshape(-1, _BLOCK) for table in (subtree_end, positions, window_end))
    key_start = np.arange(len(positions)) * _BLOCK
    query_start = key_start[:, None]
    possibly = (
        (key_start <= sees_until.reshape(-1, _BLOCK).max(axis=1)[:, None])
        & (query_start < subtree_end.max(axis=1))
        & (positions.min(axis=1)[:, None] < window_end.max(axis=1))
    )
    fully = (
        (key_start < query_start)
        & (query_start + _BLOCK <= subtree_end.min(axis=1))
        & (positions.max(axis=1)[:, None] < window_end.min(axis=1))
    )
    return possibly & ~fully, fully


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: _Mask, scale: float) -> Tensor:
    subtree_end, positions, window_end, block_lists, sees_until = mask

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        last_seen = query if sees_until is None else sees_until[query]
        return (key <= last_seen) & (query < subtree_end[key]) & (positions[query] < window_end[key])

    block_mask = BlockMask((len(q), len(k)), *block_lists, BLOCK_SIZE=(_BLOCK, _BLOCK), mask_mod=is_visible)  # type: ignore[misc, arg-type]
    # The compiler cannot know that a row of varying length is whole blocks, and would check every index.
    options: Any = {"IS_DIVISIBLE": True, **(_SMALL_TILES if q.shape[-1] > _WIDEST_TUNED_HEAD else {})}
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))
    attended: Any = flex_attention(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=True, kernel_options=options)
    return attended.squeeze(0).transpose(0, 1)
