"""Layers that carry a state from token to token, over a prefix tree.

The tree is cut into runs of tokens without a branch. Each run starts from the state that its parent run has left, and
autograd adds up what the children pass back. So a shared prefix is computed once here too.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

State = tuple[Tensor, ...]
"""Each tensor has a row for each sequence. Zeros are the state before the first token."""
Inputs = tuple[Tensor, ...]
Advance = Callable[[Inputs, State | None], tuple[Tensor, State]]
"""Takes inputs of (sequences, tokens, ...) and the state before them. Returns the outputs and the state after."""


class RecurrentLayout(Protocol):
    """What a layout needs, beside attention, for these layers."""

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        """The inputs and the result are (tokens, ...)."""


class _Ancestor(NamedTuple):
    subtree_end: int
    state: State


class TreeScan:
    """Takes one layer through a tree, in the order of its tokens, and may be given those a stretch at a time."""

    def __init__(self, subtree_end: np.ndarray, wanted: Collection[int] = ()) -> None:
        """The state after each of the `wanted` tokens is put in `kept`."""
        self.kept: dict[int, State] = {}
        self._subtree_end = subtree_end
        self._wanted = set(wanted)
        self._run_ends = np.union1d(np.flatnonzero(np.diff(subtree_end)), np.fromiter(self._wanted, np.int64)) + 1
        self._ancestors: list[_Ancestor] = []

    def run(self, start: int, inputs: Inputs, advance: Advance) -> Tensor:
        """Returns the layer's outputs, given the inputs of the tokens from `start` on."""
        stop = start + len(inputs[0])
        cuts = [start, *self._run_ends[(start < self._run_ends) & (self._run_ends < stop)].tolist(), stop]
        lengths = np.diff(cuts).tolist()
        runs = zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs), strict=True)
        outputs = []
        for first, length, own in zip(cuts, lengths, runs, strict=False):
            output, state = advance(own, self._state_before(first))
            outputs.append(output[0])
            self._ancestors.append(_Ancestor(self._subtree_end[first], state))
            if (last := first + length - 1) in self._wanted:
                self.kept[last] = state
        return torch.cat(outputs)

    def _state_before(self, token: int) -> State | None:
        ancestors = self._ancestors
        while ancestors and ancestors[-1].subtree_end <= token:
            ancestors.pop()
        if not ancestors:
            return None
        is_last_child = ancestors[-1].subtree_end == self._subtree_end[token]
        return (ancestors.pop() if is_last_child else ancestors[-1]).state


def scan_row(subtree_end: np.ndarray, inputs: Inputs, advance: Advance) -> Tensor:
    """Returns a layer's outputs for a whole training row. Padding after the tree's tokens gets zeros."""
    outputs = TreeScan(subtree_end).run(0, tuple(tensor[: len(subtree_end)] for tensor in inputs), advance)
    return F.pad(outputs, (0, 0, 0, len(inputs[0]) - len(subtree_end)))
