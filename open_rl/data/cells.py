"""Reads single cells and headers, whatever file they come from."""

import ast
import json
from typing import Any


class WrittenFloat(float):
    """A number that remembers its spelling, so that an answer `0.50` stays `0.50`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def column_key(name: Any) -> str:
    """Returns a header in its normal spelling: `Ground Truth` is `ground_truth`."""
    return "_".join(str(name).replace("-", " ").split()).casefold()


def is_blank(value: Any) -> bool:
    is_nan = value != value
    return value is None or is_nan or value == [] or (isinstance(value, str) and not value.strip())


def structured(value: Any) -> Any:
    """Returns the list or mapping that a text spells, as JSON or as Python prints it. Any other value stays."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def as_text(value: Any) -> Any:
    """Returns a cell as text, a list item by item, a mapping as it is, and None for a blank."""
    if is_blank(value):
        return None
    if isinstance(value, list):
        return [as_text(item) for item in value]
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, dict):
        return value
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def with_plain_floats(value: Any) -> Any:
    """Returns the value as any other reader of JSON would have it."""
    if isinstance(value, list):
        return [with_plain_floats(item) for item in value]
    if isinstance(value, dict):
        return {name: with_plain_floats(item) for name, item in value.items()}
    return float(value) if isinstance(value, WrittenFloat) else value
