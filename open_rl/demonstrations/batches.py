"""Deals demonstrations into batches. Any batch can be read without the ones before it."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from open_rl.algorithms.supervised import IS_REJECTED, REFERENCE_TOTAL
from open_rl.demonstrations.sets import DemonstrationSet
from open_rl.types import Datum


@dataclass(frozen=True, eq=False)
class Batches:
    """A run's batches, by number. Every pass has each row once, so its last batch may be smaller."""

    rows: DemonstrationSet
    size: int
    seed: int | None = None
    """With a seed, each pass has a new order."""
    reference: np.ndarray | None = None
    """(rows, 2) the reference's log-probs of each pair's answers, where DPO needs them."""

    @property
    def per_pass(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def indices(self, number: int) -> np.ndarray:
        epoch, within = divmod(number, self.per_pass)
        start = within * self.size
        return _order(len(self.rows), self.seed, epoch)[start : start + self.size]

    def data(self, number: int) -> list[Datum]:
        """Returns a batch's data. Those of one row have the same `episode`, which is the row's place in the batch."""
        data = []
        for episode, index in enumerate(self.indices(number)):
            answers = self.rows[index]
            pictures = self.rows.pictures_of(index)
            for side, sequences in enumerate(answers):
                inputs: dict[str, float] = {IS_REJECTED: bool(side)} if len(answers) > 1 else {}
                if self.reference is not None:
                    inputs[REFERENCE_TOTAL] = self.reference[index, side]
                data += [sequence.to_datum(episode, pictures).with_inputs(**inputs) for sequence in sequences]
        return data


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng([seed, epoch]).permutation(count)
