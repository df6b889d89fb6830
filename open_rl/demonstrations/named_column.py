"""Settles what `sft_messages_key` means in each source, where demonstrations and the eval's questions share a config.

That config serves a later RL run too, so the setting may name a column that only the questions have.
"""

import dataclasses
from typing import Any

from open_rl.algorithms.supervised_settings import SupervisedSettings
from open_rl.data.mixer import Ingredient
from open_rl.data.row import Row, named
from open_rl.data.settings import DataSettings
from open_rl.data.sources import open_source
from open_rl.demonstrations.forms import Conversation, Text
from open_rl.demonstrations.reading import COLUMNS, RowReader


class NamedColumn:
    """Goes by the first row of each source."""

    def __init__(
        self, mix: list[Ingredient], eval_mix: list[Ingredient], data: DataSettings, settings: SupervisedSettings
    ) -> None:
        self._data = data
        self._settings = settings
        self._first_rows: dict[int, tuple[str, dict[str, Any]]] = {}
        """By the ingredient's id. Opening a source can mean reading all of it, so that is done once."""
        self._is_in_an_eval = bool(data.sft_messages_key) and any(map(self._is_in, eval_mix))
        self.holds_questions = self._is_in_an_eval and bool(mix) and not any(map(self._is_plain_text, mix))
        """Whether an eval's text in this column is a question. Where training is on plain text, it is more of that."""

    def settings_for(self, ingredient: Ingredient) -> DataSettings:
        """Returns the settings without `sft_messages_key`, if this source's demonstrations are in other columns."""
        if not self._data.sft_messages_key:
            return self._data
        # A source may lack the column only if an eval has it, or a typo would pass.
        is_the_evals_alone = self._is_in_an_eval and not self._is_in(ingredient)
        if is_the_evals_alone or self._repeats_a_question(ingredient):
            return dataclasses.replace(self._data, sft_messages_key=None)
        return self._data

    def _is_in(self, ingredient: Ingredient) -> bool:
        place, row = self._first_row(ingredient)
        (key,) = named(self._data.sft_messages_key)
        cells = Row(row, place)
        return key in cells or cells.get(key) is not None

    def _repeats_a_question(self, ingredient: Ingredient) -> bool:
        """Whether the column only holds what the user asks in the row's whole conversation."""
        place, row = self._first_row(ingredient)
        cells = Row(row, place)
        text = cells.first(*named(self._data.sft_messages_key)).value
        if not isinstance(text, str) or cells.first("messages", "conversations", "conversation").key is None:
            return False
        by_usual_names = dataclasses.replace(self._data, sft_messages_key=None)
        for answer in RowReader(row, place, by_usual_names, self._settings).read().answers:
            turns = answer.messages if isinstance(answer, Conversation) else []
            if any(turn["role"] == "user" and text.strip() in turn["content"] for turn in turns):
                return True
        return False

    def _is_plain_text(self, ingredient: Ingredient) -> bool:
        place, row = self._first_row(ingredient)
        reading = RowReader(row, place, self.settings_for(ingredient), self._settings).read()
        return any(isinstance(answer, Text) for answer in reading.answers)

    def _first_row(self, ingredient: Ingredient) -> tuple[str, dict[str, Any]]:
        if id(ingredient) not in self._first_rows:
            source = open_source(ingredient, self._data, {*COLUMNS, *named(self._settings.completion_key)})
            self._first_rows[id(ingredient)] = next(iter(source.rows()), (source.name, {}))
        return self._first_rows[id(ingredient)]
