"""Finds a row's pictures, in its columns `image` and `images` and among its messages' parts, and marks their places."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from open_rl.data.cache import cache_path
from open_rl.data.cells import column_key, is_blank, structured
from open_rl.data.files import FileRow
from open_rl.data.media import names_a_media_file
from open_rl.data.messages import Message, parse_prompt
from open_rl.errors import InputError
from open_rl.pictures.picture import SLOT, BadPicture, Picture, Pictures, key_of, pictures_in
from open_rl.pictures.reader import PictureReader, is_encoded, is_picture_part, source_of

PICTURE_COLUMNS = ("images", "image")
"""Of a row with both, the model gets only the first, as in TRL."""
_MAY_BE_A_COLUMN = re.compile(r"\s*images?\s*", re.IGNORECASE)
_WRITTEN_PART = re.compile(r"""\s*\[\s*\{.*["'](input_)?image(s|_url)?["']""", re.DOTALL)


class _DataPictures(PictureReader):
    """Leaves a file where it is, and puts other pictures into the cache, so that none stays in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder=folder)
        self.paths: dict[str, str] = {}

    def _path_of(self, name: str) -> Path:
        path = super()._path_of(name)
        self.paths[name] = str(path)
        return path

    def _of_file(self, path: Path) -> Picture:
        return dataclasses.replace(super()._of_file(path), path=str(path), content=None)

    def _of_bytes(self, content: bytes) -> Picture:
        return self.found.get(key_of(content)) or _in_the_cache(Picture.of(content))

    def _of_image(self, image: Any) -> Picture:
        return self._of_bytes(super()._of_image(image).read())


def _in_the_cache(picture: Picture) -> Picture:
    content = picture.read()
    path = cache_path("pictures") / picture.key[:2] / picture.key
    if not (path.is_file() and path.read_bytes() == content):
        partial = path.with_suffix(f".{os.getpid()}")  # Another run may be writing the same picture.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    return dataclasses.replace(picture, path=str(path.absolute()), content=None)


class RowPictures:
    """Reads one row's pictures. In `row`, its columns hold `Picture`s, and its messages' picture parts are marks."""

    def __init__(self, row: dict[str, Any], place: str, are_ignored: bool = False) -> None:
        self._place = place
        self._folder = row.path.parent if isinstance(row, FileRow) else Path()
        self._reader = _DataPictures(self._folder)
        self._of_columns: dict[str, list[Picture]] = {}
        self._has_empty_parts = False
        self.row = row
        if are_ignored:
            return
        try:
            self.row = {name: self._read_cell(name, cell) for name, cell in _with_image_column(row).items()}
        except BadPicture as error:
            raise InputError(f"{place}: the picture {error}.") from None

    @property
    def pictures(self) -> dict[str, Picture]:
        return self._reader.found

    @property
    def paths(self) -> dict[str, str]:
        """Each path as it was given, and as it is from any folder."""
        return self._reader.paths

    def placed(self, messages: list[Message]) -> list[Message]:
        """Puts the columns' pictures where the messages have places for them, or else before the first question."""
        if not (self._of_columns or self._has_empty_parts):
            return messages
        given = next(filter(None, map(self._of_columns.get, PICTURE_COLUMNS)), [])
        slots = sum(turn["content"].count(SLOT) for turn in messages if turn["role"] != "assistant")
        if slots != len(given):  # A column may repeat the pictures that the messages hold themselves.
            shown = pictures_in("".join(turn["content"] for turn in messages), self.pictures)
            given = [picture for picture in given if picture not in shown]
        if not slots:
            return _before_the_question(messages, "".join(picture.mark for picture in given))
        if slots != len(given):
            raise InputError(
                f"{self._place} has {slots} places for pictures, as {SLOT} or as parts, and {len(given)} in its column "
                "image or images. Make them as many."
            )

        marks = (picture.mark for picture in given)
        placed = []
        for turn in messages:
            if turn["role"] != "assistant":
                turn = turn | {"content": re.sub(SLOT, lambda _: next(marks), turn["content"])}
            placed.append(turn)
        return placed

    def _read_cell(self, name: str, cell: Any) -> Any:
        if _MAY_BE_A_COLUMN.fullmatch(str(name)):
            return self._read_column(column_key(name), cell)
        if isinstance(cell, str) and _WRITTEN_PART.match(cell):
            with contextlib.suppress(InputError):  # It is raised again if this cell is the prompt.
                turns = parse_prompt(cell, self._place)
                if isinstance(turns, list) and (marked := [*map(self._read_turn, turns)]) != turns:
                    return marked
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            return [self._read_turn(turn) for turn in cell]
        if isinstance(cell, dict) and isinstance(cell.get("messages"), list):  # As in OpenAI's pairs.
            return cell | {"messages": [self._read_turn(turn) for turn in cell["messages"]]}
        return self._read_turn(cell)

    def _read_column(self, key: str, cell: Any) -> Any:
        """Returns the `Picture`s in a cell of `image` or `images`. Any other, such as a container's name, stays."""
        parsed = structured(cell)
        items = parsed if isinstance(parsed, list) else [parsed]
        items = [item for item in items if not is_blank(source_of(item))]
        if items and not any(map(self._looks_like_a_picture, items)):
            return cell
        pictures = self._of_columns[key] = [self._reader.read(item) for item in items]
        if not pictures:
            return cell
        return pictures if isinstance(parsed, list) else pictures[0]

    def _looks_like_a_picture(self, item: Any) -> bool:
        if not isinstance(item, str):
            return not isinstance(item, int | float)
        is_a_url = item.startswith(("http://", "https://", "file://"))
        return is_a_url or is_encoded(item) or names_a_media_file(item) or os.path.isfile(self._folder / item)

    def _read_turn(self, turn: Any) -> Any:
        if not (isinstance(turn, dict) and ("role" in turn or "from" in turn)):
            return turn
        key = "value" if "value" in turn and "content" not in turn else "content"
        if isinstance(turn.get(key), list):
            turn = turn | {key: [self._read_part(part) for part in turn[key]]}
        if turn.get("images") and isinstance(turn["images"], list) and isinstance(turn.get(key), str):  # Ollama's.
            marks = "".join(self._reader.read(item).mark for item in turn["images"])
            turn = {name: value for name, value in turn.items() if name != "images"} | {key: marks + turn[key]}
        return turn

    def _read_part(self, part: Any) -> Any:
        if not is_picture_part(part):
            return part
        if source_of(part) is None:
            self._has_empty_parts = True
            return {"type": "text", "text": SLOT}
        return {"type": "text", "text": self._reader.read(part).mark}


def with_absolute_paths(row: dict[str, Any], place: str) -> dict[str, Any]:
    """Returns a row that finds its pictures from any folder."""
    paths = RowPictures(row, place).paths

    def change(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: change(item) for name, item in value.items()}
        if isinstance(value, list):
            return [change(item) for item in value]
        if not isinstance(value, str):
            return value
        if (parsed := structured(value)) is not value and change(parsed) != parsed:  # A table's cell.
            return json.dumps(change(parsed))
        return paths.get(value, value)

    return change(_with_image_column(row)) if paths else row


def _with_image_column(row: dict[str, Any]) -> dict[str, Any]:
    """In the metadata file of one of `datasets`' image folders, `file_name` is the picture."""
    if not (isinstance(row, FileRow) and row.path.name.startswith("metadata.")):
        return row
    renamed = {"file_name": "image", "file_names": "images"}
    return {renamed.get(name, name) if renamed.get(name) not in row else name: cell for name, cell in row.items()}


def _before_the_question(messages: list[Message], marks: str) -> list[Message]:
    if not marks:
        return messages
    for place, turn in enumerate(messages):
        if turn["role"] == "user":
            return [*messages[:place], turn | {"content": marks + turn["content"]}, *messages[place + 1 :]]
    instructions = [turn for turn in messages if turn["role"] == "system"]
    answers = [turn for turn in messages if turn["role"] != "system"]
    return [*instructions, {"role": "user", "content": marks}, *answers]


# A cached table knows its rows' pictures only by their keys, so it also notes each file's size and time.

FILES = "picture_files"
"""That column of a table."""


def files_cell(pictures: Pictures) -> str | None:
    files = [[picture.key, picture.path, *_signature(picture.path)] for picture in pictures.values()]
    return json.dumps(files) if files else None


def _signature(path: str | None) -> list[int]:
    try:
        status = os.stat(str(path))
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def _files_of(table: pa.Table) -> Iterator[list[Any]]:
    for chunk in table[FILES].drop_null().chunks:
        for cell in chunk.to_pylist():
            yield from json.loads(cell)


def are_files_unchanged(table: pa.Table) -> bool:
    return all(_signature(path) == signature for _, path, *signature in _files_of(table))


def digest_of_pictures(table: pa.Table) -> str:
    """Returns a digest of the content of a table's pictures, or an empty text if it has none."""
    digest = hashlib.sha256()
    for key, *_ in _files_of(table):
        digest.update(key.encode())
    return digest.hexdigest()[:16] if table[FILES].null_count < len(table) else ""
