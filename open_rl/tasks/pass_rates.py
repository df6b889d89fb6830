"""Gives an eval's input rows back, each with the share of its samples that were correct."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from open_rl.data.cells import column_key
from open_rl.data.prompts import PromptSet
from open_rl.data.row_pictures import with_absolute_paths
from open_rl.tasks.metrics import outcomes_of
from open_rl.types import Group

PASS_RATE = "pass_rate"
PASS_RATE_TASK = "pass_rate_task"


class _InputRow(NamedTuple):
    cells: dict[str, Any]
    task: str
    places: list[int]
    """Its `row` in the task's eval. There are several if an amount repeats it."""


class InputRows:
    """The eval's rows as their sources have them, before anything is understood or dropped."""

    def __init__(self, sets: list[PromptSet]) -> None:
        self._rows = [row for prompts in sets for row in _read(prompts)]
        self._has_several_tasks = len(sets) > 1

    def with_pass_rates(self, groups: list[Group]) -> list[dict[str, Any]]:
        """Returns the rows, each with a `pass_rate` column. That is None for a row without a scored sample."""
        outcomes = {(group.prompt.task, group.prompt.row): outcomes_of(group) for group in groups}
        rated = []
        for cells, task, places in self._rows:
            own = [correct for place in places for correct in outcomes.get((task, place), ())]
            added: dict[str, Any] = {PASS_RATE_TASK: task} if self._has_several_tasks else {}
            added[PASS_RATE] = fmean(own) if own else None
            rated.append({name: cell for name, cell in cells.items() if column_key(name) not in added} | added)
        return rated


def _read(prompts: PromptSet) -> Iterator[_InputRow]:
    first_place = prompts.row_range.start
    for part in prompts.parts:
        places = defaultdict(list)
        for place, number in enumerate(part.rows.tolist(), first_place):
            places[number].append(place)
        first_place += len(part.rows)
        has_pictures = part.has_pictures
        for number, (row_name, cells) in enumerate(part.source.rows()):
            if number in places:
                if has_pictures:  # The rows are written to another folder.
                    cells = with_absolute_paths(cells, row_name)
                yield _InputRow(cells, prompts.task, places[number])
