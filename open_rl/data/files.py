"""Reads data files row by row.

`datasets` has readers for these formats, but they retype answers such as `0.50` and cannot say which row is broken.
"""

import contextlib
import csv
import gzip
import itertools
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from open_rl.data.cells import WrittenFloat, column_key
from open_rl.errors import InputError, first_line

PlacedRow = tuple[str, dict[str, Any]]
"""Where a row is, for messages, and its columns."""

MAX_TEXT_SIZE = 4 * 2**20
"""Of a prompt, or of a line or cell of a CSV file."""
MAX_ROW_SIZE = 256 * 2**20
"""The tests of one programming problem can be many megabytes."""
MAX_DEPTH = 32
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HEADER_WITHIN = 30
_FENCE = "```"


class FileRow(dict):
    """A row that knows its file, since the paths of its pictures start from there."""

    path: Path


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, header_names: Collection[str]) -> Iterator[PlacedRow]:
    """Yields a data file's rows. A table's header is the line that has the most of `header_names`."""
    for place, cells in _read_rows(path, header_names):
        row = FileRow(cells)
        row.path = path
        yield place, row


def _read_rows(path: Path, header_names: Collection[str]) -> Iterator[PlacedRow]:
    try:
        if format_of(path) == ".parquet":
            file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)  # Else a row group is read whole.
            yield from arrow_rows(str(path), file.iter_batches(rows_at_once(file.schema_arrow)))
        elif format_of(path) in (".csv", ".tsv"):
            yield from _read_table(path, header_names)
        elif format_of(path) in FORMATS:
            yield from _read_json(path)
        else:
            raise InputError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(FORMATS)}.")
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}). Write the file again.") from None


def rows_at_once(schema: pa.Schema) -> int:
    """Returns how many rows to read at a time: few, if they hold files such as pictures."""

    def holds_files(kind: pa.DataType) -> bool:
        is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        return is_binary or any(holds_files(kind.field(index).type) for index in range(kind.num_fields))

    return 8 if any(map(holds_files, schema.types)) else 1024


def arrow_rows(name: str, batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[PlacedRow]:
    numbers = itertools.count(1)
    for batch in batches:
        for index, field in enumerate(batch.schema):
            if field.type == pa.float32():  # Widened directly, 0.1 would read 0.10000000149.
                batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
        yield from ((f"{name}, row {next(numbers)}", row) for row in batch.to_pylist())


def check_depth(value: Any, place: str, depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{place} is nested more than {MAX_DEPTH} levels deep. Flatten or remove that row.")
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            check_depth(item, place, depth + 1)


def too_large(place: str, limit: int = MAX_ROW_SIZE) -> InputError:
    return InputError(f"{place} is larger than {limit // 2**20} MiB, which is its limit. Shorten or remove it.")


def _fenced(place: str) -> InputError:
    return InputError(f"{place} is a Markdown code fence. Remove the {_FENCE} lines around the data.")


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Bad bytes are kept as surrogates, so that the error can name their line.
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        yield file


def _lines(path: Path, limit: int = MAX_ROW_SIZE) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise too_large(f"{path}, line {number}", limit)
            if "\0" in line:
                raise InputError(f"{path}, line {number} holds a NUL character. Remove it, and save the file as UTF-8.")
            try:
                line.encode()
            except UnicodeError:
                raise InputError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from None
            yield line.removeprefix("\ufeff")  # Files that were joined have one each.


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return content


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_unique_keys)


def _parse(text: str, path: Path, line: int | None) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise InputError(f"{path}, line {line or 1} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except ValueError as error:
        place = f"{path}, line {line or getattr(error, 'lineno', 1)}"
        rest = text[error.pos :] if isinstance(error, json.JSONDecodeError) else ""
        if rest.startswith(_FENCE):
            raise _fenced(place) from None
        if rest.startswith(("//", "/*", "#")):
            raise InputError(f"{place} has a comment, which JSON does not allow. Remove it.") from None
        raise InputError(f"{place} is not valid JSON: {getattr(error, 'msg', error)}. Mend that line.") from None


def _is_one_row_a_line(path: Path) -> bool:
    """Whether the file is JSON lines, and not one JSON document. Either kind comes under either ending."""
    with _open_text(path) as file:
        start = file.read(MAX_TEXT_SIZE).lstrip()
    first, _, rest = start.partition("\n")
    if format_of(path) == ".json":
        return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    return not (first.strip() in ("[", "{") or (first.startswith("[{") and not rest.strip()))


def _read_json(path: Path) -> Iterator[PlacedRow]:
    rows: Iterable[tuple[str, Any]]
    if _is_one_row_a_line(path):
        lines = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
        rows = ((f"{path}, line {number}", _parse(line, path, number)) for number, line in lines)
    else:
        content = _rows_within(_parse("".join(_lines(path, 2**40)), path, None), path)
        rows = ((f"{path}, row {number}", row) for number, row in enumerate(content, 1))
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{place} must be a JSON object, with a key for each column.")
        yield place, row


def _rows_within(content: Any, path: Path) -> list[Any]:
    """Returns a JSON document's rows. It is a list of them, such a list under a key, an object of columns, or a row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = {name: value for name, value in content.items() if isinstance(value, list) and value}
    tables = [name for name, value in lists.items() if isinstance(value[0], dict) and "role" not in value[0]]
    if len(tables) > 1:
        raise InputError(f"{path} holds several lists of rows: {', '.join(tables)}. Save each as a file of its own.")
    if tables and column_key(tables[0]) != "kwargs":
        return lists[tables[0]]
    if len(lists) == len(content) and len({len(value) for value in lists.values()}) == 1:
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return [content]


def _records(path: Path, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_SIZE))
    reader = csv.reader(_lines(path, MAX_TEXT_SIZE), skipinitialspace=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if "field larger" in str(error):
            raise too_large(f"{path}, line {line}", MAX_TEXT_SIZE) from None
        raise InputError(f"{path}, line {line} has a stray or unclosed quote ({error}). Mend that row.") from None


class _Header(NamedTuple):
    """A line of a table that may be its header, as one delimiter splits it."""

    names: list[str]
    line: int
    delimiter: str
    known_columns: int


def _find_header(path: Path, header_names: Collection[str]) -> _Header | None:
    """Returns the line with the most known columns, and of those the earliest and widest. None for an empty file."""
    candidates = []
    for delimiter in ",;\t|":
        for line, cells in itertools.islice(_records(path, delimiter=delimiter), _HEADER_WITHIN):
            known = sum(column_key(cell) in header_names for cell in cells)
            candidates.append(_Header(cells, line, delimiter, known))
    if not candidates:
        return None
    return max(candidates, key=lambda each: (each.known_columns, -each.line, len(each.names), each.delimiter))


def _read_table(path: Path, header_names: Collection[str]) -> Iterator[PlacedRow]:
    found = _find_header(path, header_names)
    if found is None:
        return
    header, header_line, delimiter, known = found
    if not known:
        raise InputError(
            f"{path} has no header with a known column; its first row is {', '.join(header):.200}. "
            "Add a header, or name the columns with sft_messages_key and ground_truths_key. "
            "Rows without a prompt, for an environment, can be JSON lines."
        )
    named = [name for name in header if name]
    if len(set(map(column_key, named))) < len(named):
        raise InputError(f"{path}, line {header_line} names a column twice. Rename one.")
    keys = list(map(column_key, header))
    needed = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in _records(path, delimiter=delimiter, strict=True):
        # Files that were joined have a header each. The first cell's length rules most rows out cheaply.
        repeats_the_header = len(cells[0]) == len(header[0]) and list(map(column_key, cells)) == keys
        if line > header_line and not repeats_the_header:
            if cells == [_FENCE]:
                raise _fenced(f"{path}, line {line}")
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise InputError(f"{path}, line {line} has a quote that swallows the next row. Double or remove it.")
            if len(cells) < needed or any(cells[needed:]):
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells, and the header has {needed}. "
                    f"Put quotes around text that holds {delimiter!r} or a line break, and remove notes."
                )
            yield f"{path}, line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
