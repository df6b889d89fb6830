"""Packs data into rows, and deals the rows out to the data-parallel ranks.

Ranks take one row each at a time, and FSDP has them all wait for the slowest. So rows are made as equal in cost as
their number allows, and those of like cost run at the same time.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from open_rl.model.families import attention_layers, block_weights, head_dim, window_of
from open_rl.model.tree import sorted_order
from open_rl.types import shared_length


@dataclass(frozen=True)
class CostModel:
    """The multiplications of a forward pass. By default every token costs the same."""

    per_token: int = 1
    per_key: int = 0
    """For each key that a token attends to, in one layer."""
    windows: tuple[int | None, ...] = ()
    """Each layer's sliding window."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "CostModel":
        queries = config.num_attention_heads * head_dim(config)
        per_token = config.num_hidden_layers * block_weights(config) + config.hidden_size * config.vocab_size
        windows = [window_of(config, layer) for layer in attention_layers(config)]
        return cls(per_token, 2 * queries, tuple(windows))

    def of_prefixes(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the cost of a prefix of each of these lengths."""
        cost = self.per_token * lengths
        for window in self.windows:
            # Up to the window, token n attends to n keys. Each later token attends to a whole window.
            growing = lengths if window is None else np.minimum(lengths, window)
            attended = growing * (growing + 1) // 2 + (lengths - growing) * growing
            cost = cost + self.per_key * attended
        return cost


@dataclass
class PackedRow:
    """Sequences that go through the model together, as one prefix tree."""

    members: list[int]
    """Indices of its sequences."""
    tokens: int
    cost: int


class _Bundle(NamedTuple):
    """Sequences that must share a row. In the row of the bundle before them, they save the prefix that both share."""

    members: list[int]
    tokens_alone: int
    cost_alone: int
    tokens_joined: int
    cost_joined: int


@dataclass(frozen=True)
class Packer:
    """Splits sequences into rows for a number of data-parallel ranks."""

    row_tokens: int
    """The most tokens in a row, counting a shared prefix once. A longer sequence gets a row to itself."""
    ranks: int = 1
    costs: CostModel = CostModel()

    def deal(self, sequences: Sequence[np.ndarray], bundles: Sequence[int] | None = None) -> list[list[list[int]]]:
        """Returns, for each rank, the members of each of its rows. Empty rows make the counts equal."""
        rows = [row.members for row in self.pack(sequences, bundles)]
        rows += [[]] * (-len(rows) % self.ranks)
        return [rows[rank :: self.ranks] for rank in range(self.ranks)]

    def pack(self, sequences: Sequence[np.ndarray], bundles: Sequence[int] | None = None) -> list[PackedRow]:
        """Returns the rows, the costliest first. Sequences with the same number in `bundles` share a row."""
        if not sequences:
            return []
        measured = self._measure_bundles(sequences, bundles)
        fullest = self._fill_rows(measured, math.inf)
        count = math.ceil(len(fullest) / self.ranks) * self.ranks
        # The lowest limit on a row's cost that needs no more rows than that makes them the most equal.
        step = self.costs.per_token  # Finer limits than one token's cost would gain nothing.
        lowest = max(bundle.cost_alone for bundle in measured)  # A lower limit would only repeat work.
        limits = range(lowest, max(row.cost for row in fullest) + step, step)
        first_fit = bisect.bisect_left(limits, True, key=lambda limit: len(self._fill_rows(measured, limit)) <= count)
        return sorted(self._fill_rows(measured, limits[first_fit]), key=lambda row: -row.cost)

    def _measure_bundles(self, sequences: Sequence[np.ndarray], bundles: Sequence[int] | None) -> list[_Bundle]:
        """Returns the bundles in dictionary order. Without `bundles`, each sequence is one."""
        members: dict[int, list[int]] = {}
        for index in sorted_order(sequences):
            members.setdefault(index if bundles is None else bundles[index], []).append(index)
        order = [index for own in members.values() for index in own]
        lengths = np.array([len(sequences[index]) for index in order])
        shared = np.array(
            [0, *(shared_length(sequences[before], sequences[index]) for before, index in pairwise(order))]
        )
        firsts = np.cumsum([0, *map(len, members.values())])[:-1]  # Where each bundle starts in `order`.
        shared_cost = self.costs.of_prefixes(shared)
        tokens_joined = np.add.reduceat(lengths - shared, firsts)
        cost_joined = np.add.reduceat(self.costs.of_prefixes(lengths) - shared_cost, firsts)
        cost_alone = cost_joined + shared_cost[firsts]
        tokens_alone = tokens_joined + shared[firsts]
        sizes = np.transpose([tokens_alone, cost_alone, tokens_joined, cost_joined]).tolist()
        return [_Bundle(own, *own_sizes) for own, own_sizes in zip(members.values(), sizes, strict=True)]

    def _fill_rows(self, bundles: list[_Bundle], cost_limit: float) -> list[PackedRow]:
        """Adds each bundle to the last row, or starts a new row where that one has no room."""
        rows: list[PackedRow] = []
        for members, tokens_alone, cost_alone, tokens_joined, cost_joined in bundles:
            last = rows[-1] if rows else None
            if last and last.tokens + tokens_joined <= self.row_tokens and last.cost + cost_joined <= cost_limit:
                last.members += members
                last.tokens += tokens_joined
                last.cost += cost_joined
            else:
                rows.append(PackedRow(list(members), tokens_alone, cost_alone))
        return rows
