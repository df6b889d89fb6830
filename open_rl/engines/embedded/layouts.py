"""The layouts through which the model reads and writes the KV cache, with torch's own operations."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.engines.embedded.kv_cache import KVCache
from open_rl.engines.embedded.prompt_blocks import Block, blocks_of
from open_rl.engines.embedded.samples import RunningSample
from open_rl.model.kernels.cpu_attention import HIDDEN, as_bias, merge_
from open_rl.model.kernels.cpu_block_attention import attend_block
from open_rl.model.recurrence import Advance, Inputs
from open_rl.model.tree import visible

_ALIGNMENT = 8  # The fused kernel reads rows whose length is a multiple of this.
# Starting a call of attention and merging its result take as long as about this many scores of each head.
_CALL_COST = 2**13
_GPU_CALL_COST = 2**22


def attend_partially(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, with its log-sum-exp. Tensors are (batch, heads, tokens, head_dim)."""
    if q.is_cpu:
        return attend_block(q, k, v, bias, scale)
    has_fused_kernel = q.is_cuda and q.shape[-1] % _ALIGNMENT == 0
    return (_attend_fused if has_fused_kernel else attend_with_products)(q, k, v, bias, scale)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Torch's memory-efficient kernel, whose public function does not return the log-sum-exp."""
    keys = k.shape[2]
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    # The kernel hides keys by minus infinity, and gives a query that sees none the log-sum-exp 0.
    is_hidden = bias < 0
    padded = F.pad(torch.zeros_like(bias).masked_fill_(is_hidden, -torch.inf), (0, -keys % _ALIGNMENT))
    out, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        q.contiguous(), k, v, padded[..., :keys].expand(*q.shape[:-1], keys), compute_log_sumexp=True, scale=scale
    )
    sees_none = is_hidden.all(-1)
    return out.masked_fill(sees_none[..., None], 0), lse[..., : q.shape[2]].masked_fill(sees_none, HIDDEN)


def attend_with_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    by_kv_head = (len(q), k.shape[1], -1)
    scores = (q.reshape(*by_kv_head, q.shape[-1]) @ k.mT).view(*q.shape[:-1], -1).float() * scale + bias
    weights = scores.softmax(-1).to(v.dtype)
    return (weights.view(*by_kv_head, k.shape[2]) @ v).view(q.shape), scores.logsumexp(-1)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).unsqueeze(0)


def _by_layer(states: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns each layer's keys, and each layer's values. Making all views at once costs the least."""
    return states[:, 0].unbind(), states[:, 1].unbind()


class _CachedBlock(NamedTuple):
    """A block, with each layer's keys and values."""

    block: Block
    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]


class _PromptReader:
    """Attention from queries to the prompt tokens at or above their `anchors` in the tree."""

    def __init__(self, cache: KVCache, anchors: np.ndarray, positions: Tensor) -> None:
        self._cache = cache
        self._order: Tensor | None = None
        """The queries by their anchors, unless they come in that order."""
        if (np.diff(anchors) < 0).any():
            order = np.argsort(anchors, kind="stable")
            self._order = upload(order, cache.device)
            anchors = anchors[order]
            positions = positions[self._order]
        self._anchors = upload(anchors, cache.device)
        self._positions = positions
        call_cost = _CALL_COST if cache.device.type == "cpu" else _GPU_CALL_COST
        self._blocks: list[_CachedBlock] = []
        for tile in cache.live:
            for block in blocks_of(tile, cache.tree.subtree_end, anchors, call_cost):
                in_page = slice(block.keys.start - tile.start, block.keys.stop - tile.start)
                self._blocks.append(_CachedBlock(block, *_by_layer(cache.page_of(tile)[:, :, None, :, in_page])))
        self._biases: dict[int | None, list[Tensor]] = {}

    def merged(self, out: Tensor, lse: Tensor, layer: int, q: Tensor, scale: float, window: int | None) -> Tensor:
        """Returns `out` with attention to the prompts merged in. It may overwrite `out` and its log-sum-exp `lse`.

        `out` and `q` are (queries, heads, head_dim), and `lse` is (queries, heads).
        """
        if window not in self._biases:
            self._biases[window] = [self._bias(each.block, window, q.dtype) for each in self._blocks]
        if self._order is not None:
            out, lse, q = (tensor.index_select(0, self._order) for tensor in (out, lse, q))
        by_head = [_heads_first(tensor) for tensor in (out, lse, q)]
        for (block, keys, values), bias in zip(self._blocks, self._biases[window], strict=True):
            is_whole = len(bias) == len(q)
            own_out, own_lse, queries = by_head if is_whole else (tensor[:, :, block.queries] for tensor in by_head)
            merge_(own_out, own_lse, *attend_partially(queries, keys[layer], values[layer], bias, scale))
        return out if self._order is None else torch.empty_like(out).index_copy_(0, self._order, out)

    def _bias(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        cache = self._cache
        keys = torch.arange(block.keys.start, block.keys.stop, device=cache.device)
        distance = self._positions[block.queries, None] - cache.positions[block.keys]
        mask = visible(self._anchors[block.queries, None], keys, cache.subtree_end[block.keys], distance, window)
        return as_bias(mask, dtype)


class PrefillLayout:
    """Tokens of one tile of the prompts, as a row for the model."""

    def __init__(self, cache: KVCache, indices: np.ndarray) -> None:
        on_device = upload(indices, cache.device)
        self.tokens = cache.tokens[on_device]
        self.positions = cache.positions[on_device]
        self._cache = cache
        self._places = upload(cache.prompt_places(indices), cache.device)
        anchors = indices if cache.tree.sees_until is None else cache.tree.sees_until[indices]
        self._reader = _PromptReader(cache, anchors, self.positions)
        self._start = int(indices[0])

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        return self._cache.recurrent.prefill(layer, self._start, inputs, advance)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        self._cache.write(layer, self._places, k, v)
        out = torch.zeros_like(q)
        lse = torch.full(q.shape[:-1], -torch.inf, device=q.device)
        return self._reader.merged(out, lse, layer, q, scale, window)


class DecodeLayout:
    """One new token for each running sample."""

    def __init__(self, cache: KVCache, running: list[RunningSample]) -> None:
        lengths = [sample.slot_length for sample in running]
        columns = [
            [sample.last_token for sample in running],
            [sample.position for sample in running],
            [cache.slot_start(slot) + length for slot, length in enumerate(lengths)],
            lengths,
        ]
        self.tokens, self.positions, self._places, own_lengths = upload(np.array(columns), cache.device)
        longest = max(lengths) + 1
        self._distance = own_lengths.view(-1, 1, 1, 1) - torch.arange(longest, device=cache.device)
        self._cache = cache
        self._keys, self._values = _by_layer(cache.slot_states[:, :, : len(running), :, :longest])
        # Heads that share keys go in as the queries of one head, so that those keys are read once.
        group = cache.heads_per_key
        anchors = np.repeat([sample.anchor for sample in running], group)
        self._reader = _PromptReader(cache, anchors, self.positions[:, None].expand(-1, group).flatten())
        self._biases: dict[int | None, Tensor] = {}

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        return self._cache.recurrent.decode(layer, inputs, advance)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._biases:
            in_window = self._distance < window if window is not None else True
            self._biases[window] = as_bias((self._distance >= 0) & in_window, q.dtype)
        self._cache.write(layer, self._places, k, v)
        samples, key_heads, head_dim = k.shape
        grouped = q.view(samples, key_heads, -1, head_dim)
        out, lse = attend_partially(grouped, self._keys[layer], self._values[layer], self._biases[window], scale)
        out, lse, queries = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (out, lse, grouped))
        out = self._reader.merged(out, lse, layer, queries, scale, window)
        return out.view(samples, -1, key_heads, head_dim).transpose(1, 2).flatten(1, 2)
