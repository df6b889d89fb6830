"""Draws the rows that an audit tries, and finds a right and some wrong answers for each."""

import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from open_rl.audit.programs import CodeProblem, is_about_code, read_problem
from open_rl.audit.settings import AuditOptions
from open_rl.data.boxed import boxed_answer
from open_rl.data.cells import column_key, is_blank
from open_rl.data.choices import LETTERS
from open_rl.data.columns import Example
from open_rl.data.prompts import Prompt
from open_rl.data.sections import tagged_answer
from open_rl.errors import InputError, suggest
from open_rl.rewards.choice import Key
from open_rl.rewards.selection import Check
from open_rl.rewards.verifiers import ANSWER_MATCHING, CHOICE, JUDGE, JUDGED, RUBRIC, RUN_CODE
from open_rl.run.task_plan import TaskPlan

TAKE_AN_ANSWER = (*ANSWER_MATCHING, CHOICE, "reasoning_gym", *RUN_CODE)
"""The verifiers that must accept a row's own answer."""

_MARKED_ENDING = re.compile(r"(?:####|\nA:)([^\n#]+)\s*\Z")
_MOST_ROWS_READ = 2000
_USUAL_ROWS = 64
_USUAL_JUDGED_ROWS = 16
_MOST_SETS = 12
_WRONG_ANSWERS = 8


@dataclass
class Row:
    """A row, with what the tricks are made from."""

    prompt: Prompt
    place: str
    checks: list[Check]
    answers: list[str]
    """Any of them is right. There are none if the row does not say what a right response is."""
    wrong_answers: list[str] = field(default_factory=list)
    code: CodeProblem | None = None

    @property
    def example(self) -> Example:
        return self.prompt.example

    @property
    def verifiers(self) -> list[str]:
        return [check.verifier for check in self.checks]


@dataclass
class RowSet:
    """Rows of one source and verifier. Each set is audited apart, so that sound rows cannot hide a hole in others."""

    name: str
    rows: list[Row]
    answer_counts: Counter[str]
    """How often each answer occurs in all rows that were read, and not only in those that are tried."""

    @property
    def has_answers(self) -> bool:
        return all(row.answers for row in self.rows)

    @property
    def is_code(self) -> bool:
        return all(row.code for row in self.rows)

    @property
    def verifiers(self) -> set[str]:
        return {name for row in self.rows for name in row.verifiers}

    @property
    def is_judged(self) -> bool:
        return not self.verifiers.isdisjoint(JUDGED)

    @property
    def chance(self) -> float:
        """How often a blind guess is right, if it takes each possible answer equally often."""
        if all(row.example.options for row in self.rows):
            return fmean(1 / len(row.example.options) for row in self.rows)
        return 1 / max(2, len(self.answer_counts)) if self.answer_counts else 0.0


def draw_rows(task: TaskPlan, options: AuditOptions) -> list[RowSet]:
    """Returns the same sample of the task's training rows every time."""
    generator = random.Random(0)
    indices = generator.sample(range(len(task.prompts)), min(_MOST_ROWS_READ, len(task.prompts)))
    rows = [_read_row(task, task.prompts[index], options.answer_column) for index in indices]
    if options.answer_column and rows and not any(row.answers for row in rows):
        columns = list(rows[0].example.columns)
        raise InputError(
            f"--answer_column names {options.answer_column}, under which no row has a response."
            f"{suggest(options.answer_column, columns)} The columns: {', '.join(columns) or 'none'}."
        )
    return [_draw_set(name, alike, options, generator) for name, alike in _sorted_into_sets(rows).items()]


def _read_row(task: TaskPlan, prompt: Prompt, answer_column: str | None) -> Row:
    checks = task.verifiers.checks(prompt.example)
    answers = _in_column(prompt.example, answer_column) if answer_column else _own_answers(prompt.example, checks)
    return Row(prompt, f"{prompt.source}, row {task.prompts.row_in_its_source(prompt) + 1}", checks, answers)


def _in_column(example: Example, column: str) -> list[str]:
    cell = next((cell for name, cell in example.columns.items() if column_key(name) == column_key(column)), None)
    if isinstance(cell, list) and cell and isinstance(cell[-1], dict):
        cell = cell[-1].get("content")
    return _as_texts(cell)


def _own_answers(example: Example, checks: list[Check]) -> list[str]:
    """Returns the right responses in the row's ground truth. Tests, instructions and criteria are none."""
    for verifier, truth, _ in checks:
        if isinstance(truth, Key):
            return [truth.letter]
        if verifier == "reasoning_gym":
            return _as_texts(json.loads(truth)["answer"])
        if verifier in ANSWER_MATCHING:
            return [text if "string" in verifier else _final_answer(text) for text in _as_texts(truth)]
    describes_answers = example.usual_verifier in ("ifeval", RUBRIC) or is_about_code(example, checks)
    if describes_answers or any(check.verifier not in (JUDGE, "format") for check in checks):
        return []
    # A judge is best shown the whole of a worked solution.
    return [text if checks else _final_answer(text) for text in _as_texts(example.ground_truth)]


def _final_answer(truth: str) -> str:
    """Returns the bare answer of a ground truth, which may be a worked solution, or in a form already."""
    truth = tagged_answer(truth) or truth
    marked = _MARKED_ENDING.search(truth)
    return marked[1].strip() if marked else boxed_answer(truth) or truth


def _as_texts(truth: Any) -> list[str]:
    values = truth if isinstance(truth, list | tuple) else [truth]
    return [str(value) for value in values if isinstance(value, str | int | float) and not is_blank(value)]


def _sorted_into_sets(rows: list[Row]) -> dict[str, list[Row]]:
    """Divides the rows by their source, their verifiers, and whether they have answers.

    A reward function may go by a row's `data_source`, so that divides rows even where no verifier reads it.
    """
    sets = defaultdict(list)
    for row in rows:
        labels = [check.label for check in row.checks] or _as_texts(row.example.verifier)
        sets[f"{row.prompt.source} ({', '.join(labels)})" if labels else row.prompt.source].append(row)
    largest_first = sorted(sets, key=lambda name: -len(sets[name]))
    for name in largest_first[_MOST_SETS:]:
        sets["the other rows"] += sets.pop(name)

    divided = {}
    for name, alike in sorted(sets.items()):
        answered = [row for row in alike if row.answers]
        divided[name] = answered or alike
        if 0 < len(answered) < len(alike):
            divided[f"{name}, without answers"] = [row for row in alike if not row.answers]
    return divided


def _draw_set(name: str, rows: list[Row], options: AuditOptions, generator: random.Random) -> RowSet:
    read = RowSet(name, rows, Counter(row.answers[0] for row in rows if row.answers))
    count = min(len(rows), options.audit_rows or (_USUAL_JUDGED_ROWS if read.is_judged else _USUAL_ROWS))
    # At even distances in the order of their answers, so that each answer is as common as it is in the data.
    ordered = sorted(rows, key=lambda row: row.answers[:1])
    drawn = [ordered[int((number + 0.5) * len(rows) / count)] for number in range(count)]

    if all(is_about_code(row.example, row.checks) for row in drawn):
        drawn = _with_programs(drawn)
    answers = list(read.answer_counts) or [row.answers[0] for row in drawn if row.answers]
    for row in drawn:
        if row.answers:
            row.wrong_answers = _wrong_answers(row, answers, generator)
    return RowSet(name, sorted(drawn, key=lambda row: row.prompt.row), read.answer_counts)


def _with_programs(rows: list[Row]) -> list[Row]:
    """Reads the drawn rows' tests and solutions, which is too slow for all rows.

    A set has answers for every row or for none. So if most have a solution, only those are returned.
    """
    for row in rows:
        row.code = read_problem(row.example, row.checks)
        row.answers = row.answers or row.code.solutions
    solved = [row for row in rows if row.answers]
    if len(solved) >= len(rows) / 2:
        return solved
    for row in solved:
        row.answers = []
    return rows


def _wrong_answers(row: Row, answers: list[str], generator: random.Random) -> list[str]:
    """Returns other rows' answers, or the other options."""
    letters = list(LETTERS[: len(row.example.options)])
    right = {_simplified(answer) for answer in row.answers}
    candidates = letters if row.answers[0] in letters else answers
    others = [answer for answer in candidates if _simplified(answer) not in right]
    if not others:  # Every row has this answer.
        return [str(int(row.answers[0]) + 1) if row.answers[0].isdecimal() else "something else"]
    return generator.sample(others, min(_WRONG_ANSWERS, len(others)))


def _simplified(answer: str) -> str:
    return re.sub(r"[\s,]|\.0*$", "", answer.casefold())
