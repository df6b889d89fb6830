"""Shares each step's prompts out to the tasks, so that over time each task has exactly its weight.

A step can only give whole prompts, so the mix remembers what it owes each task, and pays the largest debt first. With
3 prompts a step and two tasks of equal weight:

    step 1   owed 1.5 and 1.5   given 2 and 1   left -0.5 and 0.5
    step 2   owed 1.0 and 2.0   given 1 and 2   left  0.0 and 0.0
"""

import heapq
import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import NamedTuple

from open_rl.errors import suggest


class Quota(NamedTuple):
    """One step's prompts by task, the shares that they follow, and what each task is owed after that step."""

    counts: dict[str, int]
    shares: dict[str, float]
    owed: dict[str, float]


class Mix:
    """The tasks' weights, and the quotas that follow from them. The caller keeps what each task is owed."""

    def __init__(self, weights: Mapping[str, float], prompts_per_step: int) -> None:
        self._of_settings = dict(weights)
        self._prompts_per_step = prompts_per_step
        self.held: dict[str, float] = {}
        """The weights that a callback has set."""

    @property
    def weights(self) -> dict[str, float]:
        return self._of_settings | self.held

    def set_weights(self, weights: Mapping[str, float | None]) -> None:
        for name, weight in weights.items():
            if name not in self._of_settings:
                known = ", ".join(self._of_settings)
                raise ValueError(f"set_task_weights takes {known}, but got {name}.{suggest(name, self._of_settings)}")
            if weight is not None and not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise ValueError(f"set_task_weights needs numbers from 0 up, or None, but {name} has {weight!r:.80}.")
        self.held = {name: float(weight) for name, weight in {**self.held, **weights}.items() if weight is not None}

    def shares(self, available: Collection[str]) -> dict[str, float]:
        """Returns the share of each of these tasks that has any. They add up to 1."""
        weights = {name: weight for name, weight in self.weights.items() if weight and name in available}
        largest = max(weights.values(), default=1.0)  # Dividing first keeps the sum finite.
        total = sum(weight / largest for weight in weights.values())
        return {name: weight / largest / total for name, weight in weights.items()}

    def next_quota(self, owed: Mapping[str, float], available: Collection[str]) -> Quota:
        """Gives a step's prompts out one by one, each to the task that is owed most. The first task wins a tie."""
        shares = self.shares(available)
        due = self._with_a_step(owed, shares)
        counts = dict.fromkeys(shares, 0)
        by_debt = [(-due[name], place, name) for place, name in enumerate(shares)]
        heapq.heapify(by_debt)
        for _ in range(self._prompts_per_step if shares else 0):
            _, place, name = by_debt[0]
            counts[name] += 1
            heapq.heapreplace(by_debt, (counts[name] - due[name], place, name))
        return self.quota_of(counts, owed, available)

    def quota_of(self, counts: Mapping[str, int], owed: Mapping[str, float], available: Collection[str]) -> Quota:
        """Returns the quota of a step that gives the tasks these counts."""
        shares = self.shares(available)
        due = self._with_a_step(owed, shares)
        given = {name: count for name, count in counts.items() if count}
        return Quota(given, shares, {name: debt - given.get(name, 0) for name, debt in due.items()})

    def _with_a_step(self, owed: Mapping[str, float], shares: dict[str, float]) -> dict[str, float]:
        """Returns what each task is owed once its share of one more step is added."""
        return {name: owed.get(name, 0.0) + shares.get(name, 0.0) * self._prompts_per_step for name in self.weights}
