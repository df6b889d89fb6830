"""The embedded engine's KV cache.

All prompts of a call form one prefix tree, stored once, in tiles of consecutive tokens. A tile is prefilled into a free
page when the first sample below it starts, and gives the page back when the last one ends. Each running sample has a
slot for its own tokens, which on a CPU may follow a copy of its prompt's end. Pages and slots are stretches of one
tensor, in which each token's index is called its place:

    | page 0 | page 1 | ... | slot 0 | slot 1 | ... | one spare place |
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.engines.embedded.recurrent_cache import RecurrentCache
from open_rl.engines.embedded.turn_cache import TurnCache
from open_rl.model.families import attention_layers, head_dim
from open_rl.model.interface import TreeModel
from open_rl.model.tree import PrefixTree

# A tile is prefilled in one pass. On a GPU, launching a pass takes as long as computing thousands of tokens.
_TILE_TOKENS = 512
_GPU_TILE_TOKENS = 4096


def _tile_tokens(prompt_tokens: int, device: torch.device) -> int:
    """Returns the size of a tile. It must leave several pages, since one slow sample holds its whole page."""
    usual = max(1, min(_TILE_TOKENS, prompt_tokens // 2))
    if device.type == "cpu":
        return usual
    return max(usual, min(_GPU_TILE_TOKENS, prompt_tokens // 8))


@dataclass
class Tile:
    """A stretch of the prompts' tree."""

    start: int
    stop: int
    reach: int
    """Tokens from `start` up to here have an ancestor in this tile."""
    place: int = -1
    """Where its page begins."""


class KVCache:
    """The keys and values of the prompts and of the running samples, which fill the first slots without gaps."""

    def __init__(self, model: TreeModel, tree: PrefixTree, prompt_tokens: int, slots: int, slot_tokens: int) -> None:
        """It exceeds `prompt_tokens` only if one prompt alone needs more pages than those fill."""
        self.device = model.device
        self.tree = tree
        self.tokens, self.positions, self.subtree_end = (
            upload(array, self.device) for array in (tree.tokens, tree.positions, tree.subtree_end)
        )
        self._tile_size = size = _tile_tokens(prompt_tokens, self.device)
        self._tiles = [
            Tile(start, min(start + size, len(tree)), int(tree.subtree_end[start : start + size].max()))
            for start in range(0, len(tree), size)
        ]
        self._prefilled = 0
        self._deferred = np.empty(0, np.int64)
        self.live: list[Tile] = []
        self.kept_slots = np.full(len(tree), -1)
        """For each token of the tree, where the turn cache has it, or -1."""
        self.routing: np.ndarray | None = None
        """The experts that each token of the tree has passed, if the sampling asks for them."""

        pages = min(len(self._tiles), max(prompt_tokens // size, self._most_tiles_above_a_token()))
        self._free_pages = [page * size for page in range(pages)]
        self._first_slot = pages * size
        self.slots = slots
        self.recurrent = RecurrentCache(tree, slots, self.device)
        self.slot_tokens = slot_tokens
        self.spare_place = self._first_slot + slots * slot_tokens
        config = model.hf_config
        self.heads_per_key = config.num_attention_heads // config.num_key_value_heads
        layers = len(attention_layers(config))
        shape = (layers, 2, config.num_key_value_heads, self.spare_place + 1, head_dim(config))
        # Zeros, since attention multiplies hidden values by 0, which would not hide a NaN.
        self.states = torch.zeros(shape, dtype=model.compute_dtype, device=self.device)
        """(layer, key or value, head, place, head_dim)"""
        own = self.states[:, :, :, self._first_slot : self.spare_place]
        self.slot_states = own.unflatten(3, (slots, slot_tokens)).transpose(2, 3)
        """(layer, key or value, slot, head, token, head_dim)"""

    def _most_tiles_above_a_token(self) -> int:
        """Returns how many tiles a single prompt may need at once."""
        reaches = np.array([tile.reach for tile in self._tiles])
        most = 0
        for number, tile in enumerate(self._tiles):
            reaches_this_tile = reaches[: number + 1] > tile.start
            most = max(most, int(reaches_this_tile.sum()))
        return most

    def missing(self, leaf: int) -> list[Tile]:
        """Returns the tiles to prefill, in order, before a sample can start below token `leaf`."""
        return self._tiles[self._prefilled : leaf // self._tile_size + 1]

    def has_room(self, tiles: list[Tile]) -> bool:
        return len(tiles) <= len(self._free_pages)

    def add(self, tile: Tile, kept: TurnCache | None) -> np.ndarray:
        """Gives the tile a page. Returns the indices of its tokens that no earlier turn has left, to be computed."""
        self._prefilled += 1
        self.live.append(tile)
        tile.place = self._free_pages.pop()
        slots = self.kept_slots[tile.start : tile.stop]
        if kept is not None and len(known := np.flatnonzero(slots >= 0)):
            self.page_of(tile)[:, :, :, upload(known, self.device)] = kept.read(slots[known]).permute(1, 2, 3, 0, 4)
        indices = tile.start + np.flatnonzero(slots < 0)
        if self.tree.sees_until is None:
            return indices
        # A picture whose tokens see each other both ways is computed in one pass, with the tile in which it ends.
        indices = np.concatenate([self._deferred, indices])
        is_ready = self.tree.sees_until[indices] < tile.stop
        self._deferred = indices[~is_ready]
        return indices[is_ready]

    def page_of(self, tile: Tile) -> Tensor:
        """Returns (layer, key or value, head, token, head_dim)."""
        return self.states[:, :, :, tile.place : tile.place + tile.stop - tile.start]

    def prompt_places(self, indices: np.ndarray) -> np.ndarray:
        """Returns the places of tokens of live tiles, given their indices in the tree."""
        pages = np.array([tile.place for tile in self._tiles], np.int64)
        return pages[indices // self._tile_size] + indices % self._tile_size

    def slot_start(self, slot: int) -> int:
        return self._first_slot + slot * self.slot_tokens

    def write(self, layer: int, places: Tensor, k: Tensor, v: Tensor) -> None:
        """`k` and `v` are (token, head, head_dim)."""
        self.states[layer].index_copy_(2, places, torch.stack([k, v]).transpose(1, 2))

    def read(self, places: np.ndarray) -> Tensor:
        """Returns (token, layer, key or value, head, head_dim)."""
        return self.states[:, :, :, upload(places, self.device)].permute(3, 0, 1, 2, 4)

    def copy_to_slot(self, slot: int, indices: np.ndarray) -> None:
        """Fills the start of a slot with tokens of live tiles, given their indices in the tree."""
        places = upload(self.prompt_places(indices), self.device)
        self.slot_states[:, :, slot, :, : len(indices)] = self.states.index_select(3, places)

    def move(self, source: int, target: int, length: int) -> None:
        """Moves a sample to another slot."""
        self.slot_states[:, :, target, :, :length] = self.slot_states[:, :, source, :, :length]
        self.recurrent.move(source, target)

    def release(self, running: list[int], next_waiting: int | None) -> None:
        """Frees the tiles that no running sample is below. Samples start in order, so later ones keep theirs."""
        kept = []
        for tile in self.live:
            is_awaited = next_waiting is not None and next_waiting < tile.reach
            if is_awaited or any(tile.start <= leaf < tile.reach for leaf in running):
                kept.append(tile)
            else:
                self._free_pages.append(tile.place)
        self.live = kept
