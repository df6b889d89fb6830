"""The embedded engine's KV cache, and the layouts through which the model reads it.

All prompts of a call form one prefix tree, stored once, in tiles of consecutive tokens. A tile is prefilled when
the first sample below it starts and freed when the last one ends. Each running sample has a slot for its own tokens.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.engines.embedded.turn_cache import TurnCache
from open_rl.model.architecture import head_dim
from open_rl.model.kernels.cpu_attention import as_bias, merge_
from open_rl.model.kernels.cpu_products import ROWS_AT_ONCE
from open_rl.model.tree import PrefixTree, visible


def kv_bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim(config) * dtype.itemsize


def attend_partially(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, with its log-sum-exp. Tensors are (batch, heads, tokens, head_dim)."""
    if not q.is_cpu:
        return attend_with_products(q, k, v, bias, scale)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def attend_with_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    by_kv_head = (len(q), k.shape[1], -1)
    scores = (q.reshape(*by_kv_head, q.shape[-1]) @ k.mT).view(*q.shape[:-1], -1).float() * scale + bias
    weights = scores.softmax(-1).to(v.dtype)
    return (weights.view(*by_kv_head, k.shape[2]) @ v).view(q.shape), scores.logsumexp(-1)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).unsqueeze(0)


@dataclass
class Tile:
    """A stretch of the prompts' tree, with its keys and values once it is prefilled."""

    start: int
    stop: int
    reach: int
    """Tokens from `start` up to here have an ancestor in this tile."""
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class PromptCache:
    """The keys and values of the prompts."""

    def __init__(self, tree: PrefixTree, tile_size: int, device: torch.device) -> None:
        self.device = device
        self.tokens, self.positions, self.subtree_end = (
            torch.from_numpy(array).to(device) for array in (tree.tokens, tree.positions, tree.subtree_end)
        )
        self._tiles = [
            Tile(start, min(start + tile_size, len(tree)), int(tree.subtree_end[start : start + tile_size].max()))
            for start in range(0, len(tree), tile_size)
        ]
        self._tile_size = tile_size
        self._prefilled = 0
        self.live: list[Tile] = []
        self.kept_slots = np.full(len(tree), -1)
        """For each token, where the turn cache has it, or -1."""

    @property
    def size(self) -> int:
        return sum(tile.stop - tile.start for tile in self.live)

    def missing(self, leaf: int) -> list[Tile]:
        """Returns the tiles to prefill, in order, before a sample can start below token `leaf`."""
        return self._tiles[self._prefilled : leaf // self._tile_size + 1]

    def add(self, tile: Tile, kept: TurnCache | None) -> "PrefillLayout | None":
        """Returns the tile's tokens that the model must compute, or None if earlier turns have left them all."""
        self._prefilled += 1
        self.live.append(tile)
        slots = self.kept_slots[tile.start : tile.stop]
        if kept is not None and slots.max() >= 0:
            # The tokens without a slot get some other's keys here, until the model has computed theirs.
            states = kept.read(np.where(slots < 0, slots.max(), slots)).permute(1, 2, 3, 0, 4).contiguous()
            tile.layers = [(keys[None], values[None]) for keys, values in states]
        missing = np.flatnonzero(slots < 0)
        return PrefillLayout(self, tile, tile.start + missing) if len(missing) else None

    def states_of(self, indices: np.ndarray) -> Tensor:
        """Returns (token, layer, key or value, head, head_dim) of tokens in live tiles, by their rising indices."""
        parts = []
        for tile in self.live:
            own = indices[(tile.start <= indices) & (indices < tile.stop)] - tile.start
            if len(own):
                rows = torch.from_numpy(own).to(self.device)
                layers = [torch.cat([keys[:, :, rows], values[:, :, rows]]) for keys, values in tile.layers]
                parts.append(torch.stack(layers).permute(3, 0, 1, 2, 4))
        return torch.cat(parts)

    def release(self, running: list[int], next_waiting: int | None) -> None:
        """Frees the tiles that no running sample is below. Samples start in order, so later ones keep theirs."""
        kept = []
        for tile in self.live:
            is_awaited = next_waiting is not None and next_waiting < tile.reach
            if is_awaited or any(tile.start <= leaf < tile.reach for leaf in running):
                kept.append(tile)
            else:
                tile.layers.clear()
        self.live = kept


class _PromptReader:
    """Attention from queries to the prompt tokens at or above their `anchors` in the tree."""

    def __init__(self, cache: PromptCache, anchors: np.ndarray, positions: Tensor) -> None:
        self._cache = cache
        self._positions = positions
        self._anchors = torch.from_numpy(anchors).to(cache.device)
        self._tiles: list[tuple[Tile, Tensor | None]] = []
        for tile in cache.live:
            rows = np.flatnonzero((tile.start <= anchors) & (anchors < tile.reach))
            if len(rows):
                self._tiles.append(
                    (tile, None if len(rows) == len(anchors) else torch.from_numpy(rows).to(cache.device))
                )
        self._biases: dict[tuple[int, int | None], Tensor] = {}

    def merge_into(self, out: Tensor, lse: Tensor, layer: int, q: Tensor, scale: float, window: int | None) -> None:
        """`out` and `q` are (queries, heads, head_dim), and `lse` is (queries, heads)."""
        for tile, rows in self._tiles:
            bias = self._bias(tile, rows, window, q.dtype)
            part, part_lse = attend_partially(
                _heads_first(q if rows is None else q[rows]), *tile.layers[layer], bias, scale
            )
            part = part[0].transpose(0, 1)
            part_lse = part_lse[0].T
            if rows is None:
                merge_(out, lse, part, part_lse)
            else:
                merged = out[rows]
                merged_lse = lse[rows]
                merge_(merged, merged_lse, part, part_lse)
                out[rows] = merged
                lse[rows] = merged_lse

    def _bias(self, tile: Tile, rows: Tensor | None, window: int | None, dtype: torch.dtype) -> Tensor:
        if (tile.start, window) not in self._biases:
            cache = self._cache
            queries = slice(None) if rows is None else rows
            keys = torch.arange(tile.start, tile.stop, device=cache.device)
            distance = self._positions[queries][:, None] - cache.positions[keys]
            mask = visible(self._anchors[queries][:, None], keys, cache.subtree_end[keys], distance, window)
            self._biases[tile.start, window] = as_bias(mask, dtype)
        return self._biases[tile.start, window]


class PrefillLayout:
    """Tokens of one tile of the prompts, as a row for the model."""

    def __init__(self, cache: PromptCache, tile: Tile, indices: np.ndarray) -> None:
        on_device = torch.from_numpy(indices).to(cache.device)
        self.tokens = cache.tokens[on_device]
        self.positions = cache.positions[on_device]
        self._tile = tile
        self._places = on_device - tile.start if tile.layers else None
        """Where they go among the tokens that earlier turns have left."""
        self._reader = _PromptReader(cache, indices, self.positions)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if self._places is None:
            self._tile.layers.append((_heads_first(k).contiguous(), _heads_first(v).contiguous()))
        else:
            for stored, new in zip(self._tile.layers[layer], (k, v), strict=True):
                stored[:, :, self._places] = _heads_first(new)
        out = torch.zeros_like(q)
        lse = torch.full(q.shape[:-1], -torch.inf, device=q.device)
        self._reader.merge_into(out, lse, layer, q, scale, window)
        return out


class SampleCache:
    """Running samples fill the first slots without gaps."""

    def __init__(self, layers: int, slots: int, length: int) -> None:
        self._layers = layers
        self._slots = slots
        self._length = length
        self._store: Tensor | None = None

    def layer(self, layer: int, k: Tensor) -> Tensor:
        """(key or value, slot, head, token, head_dim), for keys like `k`."""
        if self._store is None:
            self._store = k.new_zeros(self._layers, 2, self._slots, k.shape[1], self._length, k.shape[2])
        return self._store[layer]

    def states_of(self, slot: int, length: int) -> Tensor:
        """Returns (token, layer, key or value, head, head_dim)."""
        assert self._store is not None
        return self._store[:, :, slot, :, :length].permute(3, 0, 1, 2, 4)

    def move(self, source: int, target: int, length: int) -> None:
        assert self._store is not None
        self._store[:, :, target, :, :length] = self._store[:, :, source, :, :length]


class DecodeLayout:
    """One new token for each running sample. `lengths` counts the tokens already in its slot.

    Filler tokens follow, to make a count that the matrix products are fast for. They attend to nothing.
    """

    def __init__(
        self,
        prompts: PromptCache,
        samples: SampleCache,
        tokens: list[int],
        positions: list[int],
        leaves: list[int],
        lengths: list[int],
    ) -> None:
        self._count = len(tokens)
        self._filler = -self._count % ROWS_AT_ONCE if self._count > ROWS_AT_ONCE else 0
        columns = torch.tensor([tokens, positions, lengths], device=prompts.device)
        self.tokens, self.positions = F.pad(columns[:2], (0, self._filler))
        self._slots = torch.arange(self._count, device=prompts.device)
        self._lengths = columns[2]
        self._distance = self._lengths.view(-1, 1, 1, 1) - torch.arange(max(lengths) + 1, device=prompts.device)
        self._samples = samples
        self._reader = _PromptReader(prompts, np.array(leaves), columns[1])
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._biases:
            in_window = self._distance < window if window is not None else True
            self._biases[window] = as_bias((self._distance >= 0) & in_window, q.dtype)
        if self._filler:
            q = q[: self._count]
            k = k[: self._count]
            v = v[: self._count]
        keys, values = self._samples.layer(layer, k)[:, : self._count, :, : self._distance.shape[-1]]
        keys[self._slots, :, self._lengths] = k
        values[self._slots, :, self._lengths] = v
        # Heads that share a key head go in as several queries of it, so that its keys are read once.
        out, lse = attend_partially(q.unflatten(1, (k.shape[1], -1)), keys, values, self._biases[window], scale)
        out = out.flatten(1, 2)
        lse = lse.flatten(1, 2)
        self._reader.merge_into(out, lse, layer, q, scale, window)
        return F.pad(out, (0, 0, 0, 0, 0, self._filler)) if self._filler else out
