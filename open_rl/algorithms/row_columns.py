"""Brings the columns that a user's loss names from each sample's row to the loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from open_rl.algorithms.batch import Batch
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.policy_loss import INPUTS
from open_rl.data.cells import column_key, is_blank, with_plain_floats
from open_rl.data.prompts import Prompt, PromptSet
from open_rl.data.row import Row
from open_rl.errors import InputError, RunError, suggest
from open_rl.learner.micro_batch import MicroBatch

_TRIED_ROWS = 1000
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}


def prompts_to_check(sets: Iterable[PromptSet]) -> list[Prompt]:
    """Returns evenly spaced prompts of each task, for a check at the start that must not read millions of rows."""
    prompts = []
    for own in sets:
        indices = np.unique(np.linspace(0, len(own) - 1, min(len(own), _TRIED_ROWS)).round().astype(int))
        prompts += [own[index] for index in indices]
    return prompts


def cell_of(prompt: Prompt, column: str) -> Any:
    """Returns what the prompt's row has in this column, or None if that is blank."""
    value = Row(prompt.example.all_columns, prompt.source).get(column_key(column))
    return None if is_blank(value) else value


def _as_number(value: Any) -> float | None:
    """Returns the value as a number, or None. Text that spells one counts, since a table's cells are all text."""
    try:
        return float(_TRUTH_VALUES.get(str(value).strip().lower(), value))
    except (TypeError, ValueError, OverflowError):
        return None


def _input_name(column: str) -> str:
    return f"column {column}"


def column_values(batch: MicroBatch, column: str) -> Tensor | np.ndarray:
    """Returns a value for each token: numbers as a tensor, and anything else as an array of objects."""
    name = _input_name(column)
    if batch.data[0].inputs[name].dtype == object:
        return np.concatenate([datum.per_target(name) for datum in batch.data])
    return batch[name]


@dataclass
class RowColumns(Estimator):
    """Adds the columns to the episodes' inputs, and nothing to their advantages."""

    are_numbers: dict[str, bool]
    """For each column, whether it holds numbers."""

    @classmethod
    def of(cls, columns: list[str], sets: Iterable[PromptSet]) -> "RowColumns":
        """Refuses a parameter that is no column of the data."""
        prompts = prompts_to_check(sets)
        are_numbers = {}
        for column in columns:
            for prompt in prompts:
                if cell_of(prompt, column) is None:
                    hint = suggest(column, [*INPUTS, *map(column_key, prompt.example.columns)])
                    raise InputError(
                        f"loss_fn takes {column}, which a row of {prompt.source} has no value for.{hint} "
                        f"Name its parameters from {', '.join(INPUTS)}, and from the columns that every row fills."
                    )
            are_numbers[column] = all(_as_number(cell_of(prompt, column)) is not None for prompt in prompts)
        return cls(are_numbers)

    def add_advantages(self, batch: Batch) -> None:
        for group, episodes in zip(batch["groups"], batch.by_group, strict=True):
            inputs = {_input_name(column): self._value(group.prompt, column) for column in self.are_numbers}
            for episode in episodes:
                episode.inputs |= inputs

    def _value(self, prompt: Prompt, column: str) -> np.ndarray:
        cell = cell_of(prompt, column)
        value = _as_number(cell) if self.are_numbers[column] else with_plain_floats(cell)
        if value is None:
            raise RunError(
                f"loss_fn takes {column}, but row {prompt.row}, of {prompt.source}, has {cell!r:.80} there. "
                "Give that row a value like the others'."
            )
        # `np.asarray` would make a list into an array of its items, and this must be one value for all tokens.
        held = np.empty((), np.float32 if self.are_numbers[column] else object)
        held[()] = value
        return held
