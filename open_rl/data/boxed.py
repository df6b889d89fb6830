"""Finds the answer that a solution puts in a box."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")


def last_boxed(text: str) -> str | None:
    """None without a box. A last box that is never closed gives an empty answer, not the box before it."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start = boxes[-1].end()
    depth = 0
    if not text.startswith("{", start):
        return re.split(r"[\s$]", text[start:], maxsplit=1)[0]
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()]
    return ""
