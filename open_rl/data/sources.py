"""Reads a source's rows, each with the place that an error message should name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from open_rl.data import arithmetic
from open_rl.errors import InputError, first_line
from open_rl.lookup import refuse_placeholder

Row = tuple[str, dict[str, Any]]


class WrittenFloat(float):
    """A number that remembers its spelling, so that an answer `0.50` stays `0.50`."""

    def __init__(self, text: str) -> None:
        self.text = text


def source_name(source: Any) -> str:
    return source if isinstance(source, str) else "Dataset"


def read_rows(source: Any, split: str) -> Iterator[Row]:
    if isinstance(source, datasets.Dataset):
        return _numbered("the Dataset", source)
    if not isinstance(source, str):
        raise InputError(f"A data source must be a path or a datasets.Dataset, but got a {type(source).__name__}.")
    refuse_placeholder(source, "A data source")
    if source == arithmetic.NAME:
        return _numbered(source, arithmetic.arithmetic_rows(split))
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no data file {source}. Check the path; it starts from the working folder.")
    readers = {".jsonl": _read_jsonl, ".parquet": _read_parquet}
    if path.suffix.lower() not in readers:
        raise InputError(f"Cannot tell the format of {source}. Its name must end in {' or '.join(readers)}.")
    return readers[path.suffix.lower()](path)


def _numbered(name: str, rows: Any) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_jsonl(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    row = json.loads(line, parse_float=WrittenFloat)
                except ValueError as error:
                    raise InputError(f"{path}, line {number} is not valid JSON: {error}. Mend that line.") from None
                if not isinstance(row, dict):
                    raise InputError(f"{path}, line {number} must be a JSON object, with a key for each column.")
                yield f"{path}, line {number}", row


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        batches = pq.ParquetFile(path).iter_batches(1024)
        yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet ({first_line(error)}). Write the file again.") from None
