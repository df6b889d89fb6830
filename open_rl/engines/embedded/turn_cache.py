"""Keeps the keys and values of episodes between their turns, so that a turn computes only its new tokens."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_rl.types import shared_length


class _Context(NamedTuple):
    """What an episode has read and written so far."""

    tokens: np.ndarray
    slots: np.ndarray
    """Where each token's keys and values are. Episodes share the slots of a shared prefix."""
    routing: np.ndarray | None


class TurnCache:
    """A fixed number of slots, of one token each. An episode that finds no room is computed again in its next turn."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._contexts: dict[Hashable, _Context] = {}
        self._free = np.arange(capacity)
        self._store: Tensor | None = None
        """(slot, layer, key or value, head, head_dim). Slots come first, so unused ones take no memory on a CPU."""

    def keep_only(self, episodes: Collection[Hashable]) -> None:
        """Frees the slots that none of these episodes needs. Call it between rounds."""
        self._contexts = {episode: self._contexts[episode] for episode in episodes if episode in self._contexts}
        is_free = np.ones(self.capacity, bool)
        for context in self._contexts.values():
            is_free[context.slots] = False
        self._free = np.flatnonzero(is_free)

    def slots_of(self, episode: Hashable, tokens: np.ndarray) -> np.ndarray:
        """Returns the slots of as many of these tokens, from their start, as the episode has left."""
        context = self._contexts.get(episode)
        return np.empty(0, np.int64) if context is None else context.slots[: shared_length(context.tokens, tokens)]

    def has_room(self, tokens: int) -> bool:
        return tokens <= len(self._free)

    def write(self, states: Tensor) -> np.ndarray:
        """Stores (token, layer, key or value, head, head_dim), and returns the slots."""
        if self._store is None:
            self._store = states.new_empty(self.capacity, *states.shape[1:])
        slots = self._free[: len(states)]
        self._free = self._free[len(states) :]
        self._store[torch.from_numpy(slots).to(states.device)] = states
        return slots

    def read(self, slots: np.ndarray) -> Tensor:
        assert self._store is not None
        return self._store[torch.from_numpy(slots).to(self._store.device)]

    def remember(self, episode: Hashable, tokens: np.ndarray, slots: np.ndarray, routing: np.ndarray | None) -> None:
        self._contexts[episode] = _Context(tokens, slots, routing)

    def routing_of(self, episode: Hashable) -> np.ndarray:
        routing = self._contexts[episode].routing
        assert routing is not None
        return routing
