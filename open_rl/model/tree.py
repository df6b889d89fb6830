"""Token sequences as a prefix tree, flattened depth first.

In that order a token's descendants directly follow it, so one number per token describes the whole tree:
token `q` attends to token `k` exactly when `k <= q < subtree_end[k]`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from open_rl.types import Tokens, as_tokens, shared_length

_DECIDING_LENGTH = 1024


@dataclass
class PrefixTree:
    """Sequences with each shared prefix held once. Its arrays have an entry for each distinct token."""

    tokens: np.ndarray
    positions: np.ndarray
    """Each token's position within its own sequence."""
    subtree_end: np.ndarray
    """The index after each token's last descendant."""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the indices of its tokens."""
    sees_until: np.ndarray | None = None
    """For each token, the last one that it sees. Set only where a picture's tokens also see its later ones."""

    def __len__(self) -> int:
        return len(self.tokens)


def sort_key(sequence: np.ndarray) -> bytes:
    """Returns a key that puts sequences in dictionary order. Big-endian bytes compare as the numbers do."""
    return sequence.astype(">u4").tobytes()


def sorted_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Returns the sequences' indices in dictionary order, which puts those that share a prefix side by side."""
    # The start nearly always decides, which spares a copy of the rest.
    keys = [sort_key(sequence[:_DECIDING_LENGTH]) for sequence in sequences]
    counts = Counter(keys)
    for index, sequence in enumerate(sequences):
        if counts[keys[index]] > 1:
            keys[index] = sort_key(sequence)
    return sorted(range(len(sequences)), key=keys.__getitem__)


def build_tree(sequences: Sequence[Tokens]) -> PrefixTree:
    arrays = [as_tokens(sequence) for sequence in sequences]
    most = sum(map(len, arrays))
    tokens, positions, subtree_end = np.zeros((3, most), np.int64)
    previous = path = np.empty(0, np.int64)
    paths = [path] * len(arrays)
    size = 0
    for index in sorted_order(arrays):
        sequence = arrays[index]
        shared = shared_length(previous, sequence)
        new = np.arange(size, size + len(sequence) - shared)
        size += len(new)
        tokens[new] = sequence[shared:]
        positions[new] = np.arange(shared, len(sequence))
        path = np.concatenate([path[:shared], new])
        subtree_end[path] = size
        paths[index] = path
        previous = sequence
    return PrefixTree(tokens[:size], positions[:size], subtree_end[:size], paths)


def visible(
    query: torch.Tensor, key: torch.Tensor, subtree_end: torch.Tensor, distance: torch.Tensor, window: int | None
) -> torch.Tensor:
    """Whether each query attends to each key. `subtree_end` is the key's; `distance` is in positions."""
    is_ancestor = (key <= query) & (query < subtree_end)
    return is_ancestor if window is None else is_ancestor & (distance < window)
