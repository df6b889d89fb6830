"""The questions of the quickstart with pictures. It draws them itself."""

import io
import random
from typing import Any

from open_rl.errors import InputError
from open_rl.pictures.picture import NEEDS_THE_EXTRA

_ROWS = {"train": 1200, "test": 300}
_MOST_SHAPES = 6
_SIDE = 256
_CELLS = 3  # Along each side. Each shape gets a cell, so none hides another.
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_QUESTION = "How many shapes are there? Answer with a number."


def shapes_rows(split: str) -> list[dict[str, Any]]:
    """Returns pictures of circles, squares and triangles. Every count is equally frequent, so guessing cannot pay."""
    rng = random.Random(split)
    rows = []
    for number in range(_ROWS[split]):
        count = 1 + number % _MOST_SHAPES
        rows.append({"question": _QUESTION, "image": _draw(count, rng), "answer": str(count), "dataset": "gsm8k"})
    return rows


def _draw(count: int, rng: random.Random) -> bytes:
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise InputError(NEEDS_THE_EXTRA) from None

    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(image)
    cell_side = _SIDE // _CELLS
    for cell in rng.sample(range(_CELLS**2), count):
        radius = rng.randint(cell_side // 5, cell_side // 3)
        x, y = (start * cell_side + rng.randint(radius + 3, cell_side - radius - 3) for start in divmod(cell, _CELLS))
        colour = rng.choice(_COLOURS)
        if corners := rng.choice([0, 3, 4]):
            pen.regular_polygon((x, y, radius), corners, fill=colour)
        else:
            pen.circle((x, y), radius, fill=colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
