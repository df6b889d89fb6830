"""The order in which prompts are sampled."""

import functools
import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real

import numpy as np

from open_rl.data.prompts import Prompt, PromptSet

_POSITIONS_AT_ONCE = 4096


class PromptStream:
    """The prompts without end, in a new order each epoch. Any position can be read without the ones before it.

    Weights thin the stream out. A row of the largest weight comes in every epoch, and one of half that weight in every
    second one. Nothing random is used up, so a position and the weights are all that a resume needs.
    """

    def __init__(self, prompts: PromptSet, seed: int, number: int = 0) -> None:
        """`number` is the task's, so that two tasks on the same data do not go through it in step."""
        self.prompts = prompts
        self._seed = seed
        self._task_seed = [2, number] if number else []
        """What the task adds to the seed of an epoch's order. The 2 keeps that apart from the seed of `_phases`."""
        self._epoch = -1
        self._order = np.empty(0, np.int64)
        self._weights: dict[int, float] = {}
        """By row, where it is not 1."""
        self.solved: set[int] = set()
        """Rows that `no_resampling_pass_rate` has retired, whatever their weight."""

    def __getitem__(self, position: int) -> tuple[int, Prompt]:
        epoch, index = divmod(position, len(self.prompts))
        return epoch, self.prompts[int(self._order_of(epoch)[index])]

    @property
    def is_exhausted(self) -> bool:
        """Whether every row is retired."""
        return len(self._weights) + len(self.solved) >= len(self.prompts) and not self._all_weights().any()

    def set_weights(self, weights: Mapping[int, float]) -> None:
        for row, weight in weights.items():
            if weight == 1:
                self._weights.pop(int(row), None)
            else:
                self._weights[int(row)] = float(weight)

    def positions_from(self, start: int) -> Iterator[int]:
        """Yields the positions that the present weights keep: without end, or none if every row is retired."""
        weights = self._all_weights() if self._weights or self.solved else None
        largest = 1.0 if weights is None else weights.max()
        while largest:
            epoch, first = divmod(start, len(self.prompts))
            indices = self._order_of(epoch)[first : first + _POSITIONS_AT_ONCE]
            positions = start + np.arange(len(indices))
            if weights is not None:
                # A row gains its share of a turn in each epoch, and comes when that makes a whole turn.
                shares = weights[indices] / largest
                saved_up = (self._phases[indices] + epoch * shares) % 1
                positions = positions[saved_up + shares >= 1]
            yield from positions.tolist()
            start += len(indices)

    def restore(self, solved: list[int], rows: np.ndarray, weights: np.ndarray) -> None:
        self.solved = set(solved)
        self._weights = dict(zip(rows.tolist(), weights.tolist(), strict=True))

    def forget_rows(self) -> None:
        self._weights = {}
        self.solved = set()

    def weights_as_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows whose weight is not 1, and their weights. Arrays are quick to copy and send at each step."""
        return np.fromiter(self._weights, np.int64), np.fromiter(self._weights.values(), np.float64)

    def _all_weights(self) -> np.ndarray:
        """Returns a weight for each prompt."""
        by_row = np.ones(self.prompts.row_range.stop)
        rows, weights = self.weights_as_arrays()
        by_row[rows] = weights
        by_row[list(self.solved)] = 0
        return by_row[self.prompts.rows]

    def _order_of(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch, *self._task_seed]).permutation(len(self.prompts))
        return self._order

    @functools.cached_property
    def _phases(self) -> np.ndarray:
        """Each prompt's head start, so that rows of equal weight do not all come in the same epoch."""
        return np.random.default_rng([self._seed, 0, 1]).random(len(self.prompts))


def check_prompt_weights(weights: Mapping[int, float], row_count: int) -> None:
    for row, weight in weights.items():
        if not isinstance(row, Integral) or not 0 <= row < row_count:
            raise ValueError(
                f"set_prompt_weights takes rows from 0 to {row_count - 1}, as in group.prompt.row, but got {row!r:.80}."
            )
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"set_prompt_weights needs numbers from 0 up, but row {row} has {weight!r:.80}.")
