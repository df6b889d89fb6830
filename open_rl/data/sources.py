"""Opens what a mixer names: a file, a folder, a hub data set, a `Dataset`, or generated tasks."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from open_rl.data import arithmetic, gym, shapes
from open_rl.data.answers import ANSWER_COLUMNS, VERIFIER_COLUMNS
from open_rl.data.cells import column_key
from open_rl.data.columns import PROMPT_COLUMNS
from open_rl.data.files import FORMATS, PlacedRow, arrow_rows, format_of, read_file, rows_at_once
from open_rl.data.mixer import Ingredient
from open_rl.data.settings import DataSettings
from open_rl.errors import InputError, first_line
from open_rl.files import check_path
from open_rl.files.lookup import refuse_placeholder
from open_rl.terminal.display import Activity

_BUILT_IN: dict[str, Callable[[str], list[Any]]] = {
    "builtin:arithmetic": arithmetic.arithmetic_rows,
    "builtin:calculator": arithmetic.calculator_rows,
    "builtin:shapes": shapes.shapes_rows,
}


class GivenRows(NamedTuple):
    """Rows that another part of the run makes, once they are needed."""

    name: str
    make: Callable[[], list[dict]]


@dataclass
class Source:
    name: str
    version: str
    """Changes whenever the rows do."""
    rows: Callable[[], Iterator[PlacedRow]]
    folders: tuple[Path, ...] = ()
    """Where its paths start from. The same rows in another folder may have other pictures."""


def open_source(ingredient: Ingredient, settings: DataSettings, more_headers: Iterable[str] = ()) -> Source:
    """Opens an ingredient's source. A table's header is found by the columns of prompts, and by `more_headers`."""
    headers = header_names(settings) | set(map(column_key, more_headers))
    source = ingredient.source
    if isinstance(source, GivenRows):
        if ingredient.split:
            raise InputError(f"{source.name} has no splits. Use an amount, or holdout_share, to take a part.")
        return _from_rows(source.name, source.make())
    if isinstance(source, datasets.DatasetDict):
        source = source[_choose_split("The DatasetDict", source, ingredient)]
    if isinstance(source, datasets.Dataset):
        return _from_dataset("Dataset", source)
    if not isinstance(source, str):
        raise InputError(
            f"A source of {ingredient.setting_name} must be a path, a hub id or a datasets.Dataset, "
            f"but got a {type(source).__name__}."
        )
    refuse_placeholder(source, "A data source")
    if source in _BUILT_IN or source.startswith(gym.PREFIX):
        split = _choose_split(source, ("train", "test"), ingredient)
        rows = _BUILT_IN[source](split) if source in _BUILT_IN else gym.gym_rows(source, split)
        return _from_rows(source, rows)
    check_path(source, f"A source of {ingredient.setting_name}")
    path = Path(source).expanduser()
    if path.is_file():
        if ingredient.split and not re.fullmatch(r"\w+", ingredient.split):
            raise InputError(
                f"{source} is a file, so it has no split {ingredient.split}. Remove that from "
                f"{ingredient.setting_name}_splits, and use an amount to take a part."
            )
        return _from_files(source, [path], headers)
    if path.is_dir() and not any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        splits = _files_by_split(path)
        return _from_files(source, splits[_choose_split(source, splits, ingredient)], headers)
    return _from_dataset(source, _load(source, ingredient))


def distinct_short_names(sources: Iterable[str]) -> dict[str, str]:
    """Returns what metrics call each source: its short name, or if two would share one, its whole name."""
    short = {source: short_name(source) for source in sources}
    return short if len(set(short.values())) == len(short) else {source: source for source in short}


def short_name(source: str) -> str:
    """Returns a source's name without its folders and its format's ending."""
    return re.sub(r"\.(jsonl?|ndjson|[ct]sv|parquet)(\.gz)?$", "", Path(source).name)


def _choose_split(name: str, splits: Iterable[Any], ingredient: Ingredient) -> str:
    available = [str(split) for split in splits]
    wanted = ingredient.split or (available[0] if len(available) == 1 else ingredient.usual_split)
    if wanted not in available:
        raise InputError(
            f"{name} has no split {wanted}. Set {ingredient.setting_name}_splits to one of {', '.join(available)}."
        )
    return wanted


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Returns each split's files, by the naming rules of `datasets`: train.jsonl, test/part-1.parquet, and so on."""
    try:
        patterns = datasets.data_files.get_data_patterns(str(folder.resolve()))
        found = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder.resolve()))
    except FileNotFoundError:
        found = {}
    splits = {
        str(split): [Path(file) for file in files if format_of(Path(file)) in FORMATS] for split, files in found.items()
    }
    if not any(splits.values()):
        raise InputError(f"The folder {folder} holds no data file. Their names end in one of {', '.join(FORMATS)}.")
    return splits


def _from_rows(name: str, rows: list[dict]) -> Source:
    numbered = [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]
    return Source(name, hashlib.sha256(repr(rows).encode()).hexdigest(), numbered.__iter__)


def _from_files(name: str, paths: list[Path], headers: set[str]) -> Source:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(format_of(path).encode() + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None

    def rows() -> Iterator[PlacedRow]:
        return itertools.chain.from_iterable(read_file(path, headers) for path in paths)

    return Source(name, digest.hexdigest(), rows, tuple(path.parent.absolute() for path in paths))


def header_names(settings: DataSettings) -> set[str]:
    """Returns the columns that may hold a prompt, an answer or a verifier's name."""
    named = filter(None, (settings.sft_messages_key, settings.ground_truths_key, settings.verifier_key))
    paths = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *VERIFIER_COLUMNS, "test_list", *map(column_key, named)}
    return paths | {path.partition(".")[0] for path in paths}


def _from_dataset(name: str, dataset: datasets.Dataset) -> Source:
    if dataset.format["type"] == "custom":
        raise InputError("A Dataset has a transform, which would be skipped. Apply it with map() instead.")
    table = dataset.with_format("arrow")
    # Its own `_fingerprint` is of how it was made, which two sets with different rows can share.
    digest = hashlib.sha256()
    count = rows_at_once(dataset.data.schema)
    for batch in table.iter(count):
        digest.update(_arrow_bytes(batch))
    return Source(name, digest.hexdigest(), lambda: arrow_rows(name, table.iter(count)), (Path.cwd(),))


def _arrow_bytes(table: pa.Table) -> pa.Buffer:
    """Returns the columns' names, types and cells. Taking the rows copies them, so how they lay in memory is gone."""
    table = table.take(np.arange(len(table))).combine_chunks().replace_schema_metadata()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _load(source: str, ingredient: Ingredient) -> datasets.Dataset:
    name, _, config = (source, "", "") if Path(source).expanduser().is_dir() else source.partition(":")
    path = Path(name).expanduser()
    looks_local = (
        format_of(path) in (*FORMATS, ".txt", ".xlsx") or name.startswith(("/", ".", "~")) or name.count("/") > 1
    )
    if looks_local and not path.is_dir():
        raise InputError(f"There is no data file {source}. Check the path; it starts from the working folder.")
    try:
        with Activity(f"Loading {source}", None):
            if path.is_dir() and not config:
                loaded = datasets.load_from_disk(path)
            else:
                where = str(path) if path.is_dir() else name
                loaded = datasets.load_dataset(where, config or None, split=ingredient.split)
    except Exception as error:
        raise InputError(
            f"Cannot load the data set {source}: it is no file, and `datasets` says: {first_line(error)} "
            "Check the id and the split. A config is written ID:CONFIG, and a private set needs HF_TOKEN."
        ) from error
    return loaded if isinstance(loaded, datasets.Dataset) else loaded[_choose_split(source, loaded, ingredient)]
