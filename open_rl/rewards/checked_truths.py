"""Checks a source's ground truths at the start. A large source is gone through once, and the outcome is cached."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from open_rl.data.cache import cache_key, cached_table, code_digest
from open_rl.data.examples import Examples, short_hash
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings

_MANY_ROWS = 20_000
_SCHEMA = pa.schema({"row": pa.int64()})


def check_truths(part: Examples, choice: VerifierChoice) -> None:
    """Refuses what the verifiers cannot use, and lets `choice` note the verifiers and settings that the rows use."""
    settings = choice.settings
    if not settings.uses_verifiers:
        return
    rows = part.rows[part.kept]
    if len(rows) >= _MANY_ROWS:
        every_row = rows
        key = cache_key(
            part.key, short_hash(rows.tobytes()), _settings_as_key(settings), code_digest("rewards/**/*.py")
        )
        rows = cached_table(key, _SCHEMA, lambda: _rows_with_a_first_use(part, every_row, settings))["row"].to_numpy()
    for row, example in part.distinct_truths(rows):
        choice.check(example, part.place_of(row))


def _rows_with_a_first_use(part: Examples, rows: np.ndarray, settings: RewardSettings) -> Iterator[tuple[int]]:
    """Checks all rows, and yields those that are the first to use a verifier or a setting."""
    choice = VerifierChoice(settings)
    for row, example in part.distinct_truths(rows):
        before = choice.uses_noted
        choice.check(example, part.place_of(row))
        if choice.uses_noted != before:
            yield (row,)


def _settings_as_key(settings: RewardSettings) -> str:
    """Returns the settings as text. A function stands as its type, since its `repr` differs in each process."""
    return json.dumps(vars(settings), default=lambda value: type(value).__name__, skipkeys=True)
