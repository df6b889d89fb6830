"""Tells the reward functions that check an answer from those that pay a bonus, where none returns `correct`.

A function such as `format_reward(completions, **kwargs)` looks at nothing of the row, so it cannot know what is right.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from open_rl.data.answers import ANSWER_COLUMNS
from open_rl.data.cells import column_key

NAMED_FOR_THE_FORM = re.compile(r"(?<!in)format|xml|(?<![a-z])tags?(?![a-z])", re.IGNORECASE)
_NAMED_FOR_ACCURACY = re.compile(r"accura|(?<![a-z])correct|exact_match", re.IGNORECASE)
_TRUTH_PARAMETERS = {*ANSWER_COLUMNS, "ground_truths"}

Functions = Mapping[str, Collection[str]]
"""The names of each function's parameters, by its name."""


def possible_checkers(functions: Functions, columns: Iterable[str]) -> set[str]:
    """Returns the functions that take any column of the row, or are named for accuracy."""
    of_the_row = {*_TRUTH_PARAMETERS, "extra_info", "extra_infos"}
    for column in columns:
        of_the_row |= {column, column_key(column)}
    return {*_taking(functions, of_the_row), *_named_for_accuracy(functions)}


def likeliest_checkers(functions: Functions) -> list[str]:
    """Returns the functions that are named for accuracy, or else those that take the ground truth."""
    return _named_for_accuracy(functions) or _taking(functions, _TRUTH_PARAMETERS)


def counts_as_correct(reward: float | None, from_checkers: list[float]) -> bool:
    """Whether an answer counts as right where nothing has said so. `from_checkers` are the checkers' terms.

    A reward of at least 1 counts. But a bonus alone makes no answer right, and a penalty makes none wrong.
    """
    if reward is None:
        return False
    if not from_checkers:
        return reward >= 1
    return sum(from_checkers) >= 1 or (max(from_checkers) > 0 and reward >= 1)


def _taking(functions: Functions, wanted: set[str]) -> list[str]:
    return [name for name in _not_for_the_form(functions) if wanted.intersection(functions[name])]


def _named_for_accuracy(functions: Functions) -> list[str]:
    return [name for name in _not_for_the_form(functions) if _NAMED_FOR_ACCURACY.search(name)]


def _not_for_the_form(functions: Functions) -> list[str]:
    return [name for name in functions if not NAMED_FOR_THE_FORM.search(name)]
