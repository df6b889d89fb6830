"""Caches a long table in pieces. Processes that start together share the work, and one that is killed keeps its own."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from open_rl.data.cache import cache_key, cache_path, cached_table
from open_rl.data.examples import short_hash

PIECE_ROWS = 20_000


def cached_in_pieces(
    key: str, schema: pa.Schema, rows: np.ndarray, entries_of: Callable[[np.ndarray], Iterable[tuple]]
) -> pa.Table:
    """Returns a table with an entry for each of these row numbers."""
    pieces = [rows[start : start + PIECE_ROWS] for start in range(0, len(rows), PIECE_ROWS)]
    by_key = {cache_key(key, short_hash(piece.tobytes())): piece for piece in pieces}

    @functools.cache
    def table_of(own_key: str) -> pa.Table:
        return cached_table(own_key, schema, lambda: entries_of(by_key[own_key]))

    # First make those that no other process is at, and only then wait for the rest.
    for own_key in by_key:
        with contextlib.suppress(Timeout), FileLock(cache_path(f"{own_key}.claim.lock"), timeout=0):
            table_of(own_key)
    return pa.concat_tables(map(table_of, by_key))
