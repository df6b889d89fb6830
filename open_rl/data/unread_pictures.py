"""Notices picture files that a row names in a column from which no picture is read, such as `figure` or `file_name`.

`media.py` catches the columns that are plainly named for media, whatever the model. A file's name in any other column
may be ordinary text, so it counts only for a model that takes pictures, and only if the file exists or the column's
name speaks of pictures. A cached table notes the names, and the files are looked for at each start.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from open_rl.data.cells import column_key, structured

NAMED_FILES = "named_picture_files"
"""The column of a cached table that holds `named_files_cell`."""

_PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".avif", ".heic", ".bmp", ".tif", ".tiff")
_SPEAKS_OF_PICTURES = re.compile(r"image|img|picture|photo|figure|diagram|screenshot")
_LONGEST_CELL = 4096


def named_files_cell(row: dict[str, Any], text_columns: Collection[str]) -> str | None:
    """Returns JSON pairs of a column and a picture file that it names, or None. `text_columns` are passed over."""
    pairs = []
    for column, cell in row.items():
        if column_key(column) not in text_columns:
            pairs += [(str(column), name) for name in _picture_names(cell)]
    return json.dumps(pairs) if pairs else None


def first_unread_picture(cell: str, folders: Collection[Path]) -> tuple[str, str] | None:
    """Returns the first pair in a `named_files_cell` that stands for a picture. Paths start from one of `folders`."""
    for column, name in json.loads(cell):
        exists = any(os.path.isfile(folder / name) for folder in folders)
        if exists or _SPEAKS_OF_PICTURES.search(column_key(column)):
            return column, name
    return None


def _picture_names(cell: Any) -> Iterator[str]:
    """Yields the texts within a cell that end as a picture file's name does. Of a list, only the first item counts."""
    if isinstance(cell, str):
        if len(cell) > _LONGEST_CELL:
            return
        cell = structured(cell)
    if isinstance(cell, str):
        name = cell.strip()
        if name.lower().endswith(_PICTURE_ENDINGS) and "\n" not in name:
            yield name
    elif isinstance(cell, list) and cell:
        yield from _picture_names(cell[0])
    elif isinstance(cell, dict):
        for value in cell.values():
            yield from _picture_names(value)
