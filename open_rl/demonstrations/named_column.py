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
from open_rl.demonstrations.forms import Text
from open_rl.demonstrations.reading import COLUMNS, RowReader


class NamedColumn:
    """Goes by the first row of each source."""

    def __init__(
        self, mix: list[Ingredient], eval_mix: list[Ingredient], data: DataSettings, settings: SupervisedSettings
    ) -> None:
        self._data = data
        self._settings = settings
        self._is_in_an_eval = bool(data.sft_messages_key) and any(map(self._is_in, eval_mix))
        self.holds_questions = self._is_in_an_eval and bool(mix) and not any(map(self._is_plain_text, mix))
        """Whether an eval's text in this column is a question. Where training is on plain text, it is more of that."""

    def settings_for(self, ingredient: Ingredient) -> DataSettings:
        """A source that lacks the column has its own recognised. That needs an eval with it, or a typo would pass."""
        if self._is_in_an_eval and not self._is_in(ingredient):
            return dataclasses.replace(self._data, sft_messages_key=None)
        return self._data

    def _is_in(self, ingredient: Ingredient) -> bool:
        place, row = self._first_row(ingredient)
        (key,) = named(self._data.sft_messages_key)
        cells = Row(row, place)
        return key in cells or key.partition(".")[0] in cells

    def _is_plain_text(self, ingredient: Ingredient) -> bool:
        place, row = self._first_row(ingredient)
        reading = RowReader(row, place, self.settings_for(ingredient), self._settings).read()
        return any(isinstance(answer, Text) for answer in reading.answers)

    def _first_row(self, ingredient: Ingredient) -> tuple[str, dict[str, Any]]:
        source = open_source(ingredient, self._data, {*COLUMNS, *named(self._settings.completion_key)})
        return next(iter(source.rows()), (source.name, {}))
