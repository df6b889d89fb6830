"""Finds the answer that a solution puts in a box."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_UNBRACED = re.compile(r"[^\s$]*")
# What may stand between two parts of one answer, once delimiters and spacing are gone: `, and x_2 =`.
_DECORATION = re.compile(r"\\(?:text|mbox|q?quad)|\\[()\[\],;! ]|[$*{}]")
_JOINT = re.compile(r"\s*(?:[,;]\s*(?:and\b|or\b)?|and\b|or\b)\s*(?:[a-zA-Z](?:_\w)?\s*=\s*)?")
_NAME = re.compile(r"\b([a-zA-Z])(?:_\w)?\s*=\s*$")
_LONGEST_JOINT = 60
_MOST_PARTS = 32


class _Box(NamedTuple):
    content: str
    end: int


class PlacedBox(NamedTuple):
    start: int
    end: int
    content: str


def boxes(text: str) -> list[PlacedBox]:
    """Returns the last few boxes, in their order."""
    found = []
    for opening in list(_BOX.finditer(text))[-_MOST_PARTS:]:
        box = _read_box(text, opening.end())
        found.append(PlacedBox(opening.start(), box.end, box.content))
    return found


def last_boxed(text: str) -> str | None:
    """Returns the last box's content, or None. One that is never closed gives an empty answer, not the box before."""
    openings = list(_BOX.finditer(text))
    return _read_box(text, openings[-1].end()).content if openings else None


def final_boxes(text: str) -> list[str]:
    """Returns the last box, after those that "and", "or" or a comma join to it. Other earlier boxes are overruled."""
    parts: list[str] = []
    names: list[str] = []
    following = len(text)
    for box in reversed(boxes(text)):
        between = text[box.end : following]
        if parts and not (len(between) <= _LONGEST_JOINT and _JOINT.fullmatch(_DECORATION.sub(" ", between))):
            break
        if not box.content and not parts:
            return [""]
        parts.insert(0, box.content)
        following = box.start
        name = _NAME.search(_DECORATION.sub(" ", text[max(0, following - _LONGEST_JOINT) : following]))
        names.insert(0, name[1] if name else "")
    # The order of roots does not matter, but which variable has which value does.
    if len(set(names) - {""}) > 1:
        return [f"{name} = {part}" if name else part for name, part in zip(names, parts, strict=True)]
    return parts


def boxed_answer(text: str) -> str | None:
    """Returns the final boxes as one answer, or None without a box."""
    parts = final_boxes(text)
    return ", ".join(parts) if parts else None


def _read_box(text: str, start: int) -> _Box:
    if not text.startswith("{", start):
        unbraced = _UNBRACED.match(text, start)
        assert unbraced is not None
        return _Box(unbraced[0], unbraced.end())
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _Box(text[start + 1 : brace.start()], brace.end())
    return _Box("", len(text))
