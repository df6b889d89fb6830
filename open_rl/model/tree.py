"""Token sequences as a prefix tree, flattened depth first.

In that order a token's descendants directly follow it, so one number per token describes the whole tree:
token `q` attends to token `k` exactly when `k <= q < subtree_end[k]`.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch


@dataclass
class PrefixTree:
    tokens: np.ndarray
    positions: np.ndarray
    """Each token's position within its own sequence."""
    subtree_end: np.ndarray
    """The index after each token's last descendant."""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the indices of its tokens."""

    def __len__(self) -> int:
        return len(self.tokens)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def build_tree(sequences: Sequence[list[int]]) -> PrefixTree:
    tokens: list[int] = []
    positions: list[int] = []
    paths = [np.empty(0, np.int64)] * len(sequences)
    previous: list[int] = []
    path = np.empty(0, np.int64)
    subtree_end = np.zeros(sum(map(len, sequences)), np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        path = np.concatenate([path[:shared], len(tokens) + np.arange(len(sequence) - shared)])
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        subtree_end[path] = len(tokens)
        paths[index], previous = path, sequence
    return PrefixTree(np.array(tokens, np.int64), np.array(positions, np.int64), subtree_end[: len(tokens)], paths)


def split_into_rows(sequences: Sequence[list[int]], pack_length: int, ranks: int = 1) -> list[list[int]]:
    """Groups the sequences' indices into trees of at most `pack_length` tokens, the largest first.

    Sorting puts sequences that share a prefix side by side. A longer sequence gets a row to itself. Ranks take a row
    each at a time and wait for the slowest, so rows are made as equal as their number of turns allows.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [0, *(shared_length(sequences[before], sequences[index]) for before, index in pairwise(order))]

    def split(limit: int) -> list[tuple[int, list[int]]]:
        rows: list[tuple[int, list[int]]] = []
        for index, common in zip(order, shared, strict=False):
            if rows and (size := rows[-1][0] + len(sequences[index]) - common) <= limit:
                rows[-1][1].append(index)
                rows[-1] = size, rows[-1][1]
            else:
                rows.append((len(sequences[index]), [index]))
        return rows

    pack_length = min(pack_length, sum(map(len, sequences)))
    count = math.ceil(len(split(pack_length)) / ranks) * ranks
    # Below the longest sequence, a tighter limit would only repeat work.
    least = min(pack_length, max(map(len, sequences), default=0))
    tightest = bisect.bisect_left(range(pack_length), True, least, key=lambda limit: len(split(limit)) <= count)
    return [members for _, members in sorted(split(tightest), key=lambda row: -row[0])]


def visible(
    query: torch.Tensor, key: torch.Tensor, subtree_end: torch.Tensor, distance: torch.Tensor, window: int | None
) -> torch.Tensor:
    """Whether each query attends to each key. `subtree_end` is the key's; `distance` is in positions."""
    is_ancestor = (key <= query) & (query < subtree_end)
    return is_ancestor if window is None else is_ancestor & (distance < window)
