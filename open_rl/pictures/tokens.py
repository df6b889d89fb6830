"""The ids that stand for a picture among tokens.

A processor gives a picture one or more runs of the same placeholder token, one for each tile. In their place we put
negative ids that are made from the picture's key: an odd one where a run starts, and an even one for the rest of it.

    the processor's   5  9  9  9  9  6
    ours              5 -7 -4 -4 -4  6
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from open_rl.errors import InputError
from open_rl.pictures.picture import Picture, Pictures


class Run(NamedTuple):
    """The tokens of one tile of a picture."""

    start: int
    stop: int
    picture: Picture
    tile: int


def _ids_of(key: str, tile: int) -> tuple[int, int]:
    """Returns the id of a run's first token, and that of its others. Together they hold 60 bits of the key."""
    digest = hashlib.sha256(f"{key} {tile}".encode()).digest()
    first, others = (int.from_bytes(digest[start : start + 4]) >> 2 for start in (0, 4))
    return -2 * first - 1, -2 * others - 2


def picture_ids(key: str, run_lengths: Sequence[int]) -> list[int]:
    """Returns the ids of all of a picture's runs, one run after another."""
    ids = []
    for tile, length in enumerate(run_lengths):
        first, others = _ids_of(key, tile)
        ids += [first, *[others] * (length - 1)]
    return ids


def run_starts(tokens: np.ndarray) -> np.ndarray:
    return np.flatnonzero((tokens < 0) & (tokens % 2 == 1))


def continues_a_run(tokens: np.ndarray, index: int) -> bool:
    return index < len(tokens) and tokens[index] < 0 and tokens[index] % 2 == 0


def find_runs(tokens: np.ndarray, pictures: Pictures, run_lengths: Callable[[Picture], Sequence[int]]) -> list[Run]:
    """Returns the runs in a sequence, or in a prefix tree, where each run is one stretch too."""
    # A run is recognised by its first two ids, or by its only one.
    by_ids = {}
    for picture in pictures.values():
        for tile, length in enumerate(run_lengths(picture)):
            by_ids[_ids_of(picture.key, tile)[:length]] = picture, tile, length

    runs = []
    for start in run_starts(tokens).tolist():
        id_count = 2 if continues_a_run(tokens, start + 1) else 1
        ids = tuple(tokens[start : start + id_count].tolist())
        if ids not in by_ids:
            break  # The check below then refuses the tokens.
        picture, tile, length = by_ids[ids]
        runs.append(Run(start, start + length, picture, tile))
    are_whole = all(run.stop <= len(tokens) and tokens[run.start : run.stop].max() < 0 for run in runs)
    if not are_whole or sum(run.stop - run.start for run in runs) != (tokens < 0).sum():
        raise InputError(
            "Some tokens stand for a picture that did not come with them, or for only a part of one. Keep a picture's "
            "tokens whole, and use only models that cut pictures into the same tokens."
        )
    return runs


def with_placeholders(tokens: np.ndarray, placeholder: int | None) -> np.ndarray:
    """Returns the ids as the model's processor gives them."""
    if placeholder is None or not (is_picture := tokens < 0).any():
        return tokens
    return np.where(is_picture, placeholder, tokens).astype(tokens.dtype)


def text_with_marks(tokens: np.ndarray, pictures: Pictures, decode: Callable[[list[int]], str]) -> str:
    """Returns what the tokens spell, with a mark where each picture's first run is."""
    if not pictures:
        return decode(tokens.tolist())
    marks = {_ids_of(key, 0)[0]: picture.mark for key, picture in pictures.items()}
    text = ""
    for is_picture, members in itertools.groupby(tokens.tolist(), key=lambda token: token < 0):
        own = list(members)
        text += marks.get(own[0], "") if is_picture else decode(own)
    return text
