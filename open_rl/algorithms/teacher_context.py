"""Shows the teacher more than the student saw, such as a worked solution. The sampled tokens stay as they are."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from open_rl.algorithms.episode import Episode
from open_rl.algorithms.row_columns import cell_of, prompts_to_check
from open_rl.data.cells import as_text, column_key, with_plain_floats
from open_rl.data.chat import PromptEncoder
from open_rl.data.prompts import Prompt, PromptSet
from open_rl.errors import InputError, RunError, suggest
from open_rl.types import Datum, as_tokens, shared_length

_PLACEHOLDER = re.compile(r"\{(prompt|privileged_context)\}")


class _Edit(NamedTuple):
    """What turns the student's prompt into the teacher's. It is told from the end, since tools change the start."""

    removed: np.ndarray
    inserted: np.ndarray
    ending: np.ndarray
    """What follows in both, such as the start of the assistant's turn."""


@dataclass
class TeacherContext:
    """Writes a row's column into the user's last message. A row that leaves it blank keeps its prompt."""

    column: str
    template: str
    encoders: Mapping[str, PromptEncoder]
    """By task."""
    most_tokens: int
    """The teacher's context length."""
    _last: tuple[Prompt, _Edit] | None = None

    def check(self, sets: Iterable[PromptSet], room_for_samples: Mapping[str, int]) -> None:
        """Refuses a column that is empty, or that makes a prompt too long. `room_for_samples` is by task."""
        prompts = prompts_to_check(sets)
        if all(cell_of(prompt, self.column) is None for prompt in prompts):
            columns = {column_key(name) for prompt in prompts for name in prompt.example.columns}
            raise InputError(
                f"teacher_context_key is {self.column}, but the rows have nothing in such a column."
                f"{suggest(self.column, columns)} They have {', '.join(sorted(columns)) or 'only their prompts'}."
            )
        for prompt in prompts:
            if self.encoders[prompt.task].is_templated(prompt.example):
                raise InputError(
                    f"teacher_context_key adds to the user's message, but prompts of {prompt.source} have been through "
                    "the chat template already. Give them as messages."
                )
            edit = self._edit_of(prompt)
            length = len(prompt.tokens) + len(edit.inserted) - len(edit.removed) + room_for_samples[prompt.task]
            if length > self.most_tokens:
                raise InputError(self._too_long(prompt, length))

    def sequences_of(self, episode: Episode) -> list[Datum]:
        """Returns the episode as the teacher reads it."""
        prompt = episode.prompt
        assert prompt is not None
        removed, inserted, ending = self._edit_of(prompt)
        first = episode.sample.turns[0].prompt
        stop = len(first) - len(ending)
        start = stop - len(removed)
        sequences = []
        for datum in episode.sequences:
            is_as_in_the_row = np.array_equal(first[start:stop], removed) and shared_length(datum.tokens, first) >= stop
            if not is_as_in_the_row:
                raise RunError(
                    f"The episode of row {prompt.row} has rewritten the user's message, so the teacher's context has "
                    "no place in it. Remove teacher_context_key."
                )
            tokens = np.concatenate([datum.tokens[:start], inserted, datum.tokens[stop:]])
            if len(tokens) > self.most_tokens:
                raise RunError(self._too_long(prompt, len(tokens)))
            positions = datum.positions + (len(inserted) - len(removed))
            sequences.append(dataclasses.replace(datum, tokens=tokens, positions=positions, routing=None))
        return sequences

    def _edit_of(self, prompt: Prompt) -> _Edit:
        if self._last is None or self._last[0] is not prompt:  # A group's episodes come one after another.
            self._last = prompt, self._new_edit(prompt)
        return self._last[1]

    def _new_edit(self, prompt: Prompt) -> _Edit:
        example = prompt.example
        context = cell_of(prompt, self.column)
        users = [place for place, message in enumerate(example.messages) if message["role"] == "user"]
        if context is None or not users:
            nothing = as_tokens([])
            return _Edit(removed=nothing, inserted=nothing, ending=nothing)
        messages = list(example.messages)
        texts = {"prompt": messages[users[-1]]["content"], "privileged_context": _as_text(context)}
        content = _PLACEHOLDER.sub(lambda found: texts[found[1]], self.template)
        messages[users[-1]] = {**messages[users[-1]], "content": content}

        encoded = self.encoders[prompt.task].encode([example, dataclasses.replace(example, messages=messages)])
        students, teachers = (as_tokens(each.tokens) for each in encoded)
        start = shared_length(students, teachers)
        students, teachers = students[start:], teachers[start:]
        ending = shared_length(students[::-1], teachers[::-1])
        stop = len(students) - ending
        return _Edit(students[:stop], teachers[: len(teachers) - ending], students[stop:])

    def _too_long(self, prompt: Prompt, length: int) -> str:
        return (
            f"With its {self.column}, row {prompt.row} takes {length} tokens, and the teacher's context has "
            f"{self.most_tokens}. Shorten it, lower response_length, or go beyond with max_position_embeddings."
        )


def _as_text(cell: Any) -> str:
    """Returns a cell as text. It may also hold several texts, or messages."""
    if isinstance(cell, list):
        return "\n".join(map(_as_text, cell))
    if isinstance(cell, dict):
        return _as_text(cell["content"]) if "content" in cell else json.dumps(with_plain_floats(cell), default=str)
    return as_text(cell) or ""
