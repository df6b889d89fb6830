"""Writes rows as a data file that is read back as the same rows."""

import io
import json
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from open_rl.data.cells import WrittenFloat
from open_rl.errors import InputError, first_line

ENDINGS = (".jsonl", ".ndjson", ".json", ".parquet")


def file_content(rows: list[dict[str, Any]], path: Path) -> bytes:
    """Returns the file that `path`'s ending asks for. Raises `InputError` if that format cannot hold the rows."""
    if path.suffix.lower() == ".parquet":
        return _as_parquet(rows, path)
    try:
        lines = [msgspec.json.encode(_as_written(row)) for row in rows]
    except TypeError as error:
        raise InputError(f"{path} cannot hold these rows: {error}. End its name in .parquet.") from None
    if path.suffix.lower() == ".json":
        return b"[\n" + b",\n".join(lines) + b"\n]\n"
    return b"".join(line + b"\n" for line in lines)


def _as_written(value: Any) -> Any:
    """Keeps a number's spelling, since an answer of `0.50` is text to a verifier."""
    if isinstance(value, dict):
        return {str(name): _as_written(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item) for item in value]
    if isinstance(value, bytes):
        raise TypeError("JSON has no binary data")
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text)
    return msgspec.Raw(json.dumps(value, default=str))


def _as_parquet(rows: list[dict[str, Any]], path: Path) -> bytes:
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError) as error:
            raise _not_for_parquet(path, f"the column {name} ({first_line(error)})") from None
        # A column has one type, so beside a 2.5, a 3 would become 3.0.
        if _spelt(columns[name].to_pylist()) != _spelt(cells):
            raise _not_for_parquet(path, f"the column {name} as it is written")
    file = io.BytesIO()
    try:
        pq.write_table(pa.table(columns), file)
    except pa.ArrowException as error:
        raise _not_for_parquet(path, f"these rows ({first_line(error)})") from None
    return file.getvalue()


def _not_for_parquet(path: Path, what: str) -> InputError:
    return InputError(f"{path} cannot hold {what}. End its name in .jsonl.")


def _spelt(value: Any) -> Any:
    """Returns the value with every number as text, and without the empty fields that Parquet fills in."""
    if isinstance(value, dict):
        return {name: _spelt(item) for name, item in value.items() if item is not None}
    return [_spelt(item) for item in value] if isinstance(value, list | tuple) else str(value)
