"""How a setting is declared, and how a value from YAML, a flag or a keyword gets its declared type."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from open_rl.errors import InputError
from open_rl.support.files import check_path

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    is_path: bool = False,
) -> Any:
    """Declares a field of a `Settings` dataclass."""
    metadata = {"help": help, "choices": choices, "minimum": minimum, "above": above, "maximum": maximum}
    metadata["is_path"] = is_path
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass
class Settings:
    """The settings of one part. Building it converts and checks every value."""

    def __post_init__(self) -> None:
        for field in declared(type(self)):
            value = convert(field.name, getattr(self, field.name), field.type)
            for item in value if isinstance(value, list) else [value]:
                if item is not None:
                    _check_limits(field, item)
            setattr(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Refuses values that contradict each other."""

    def changed(self, *names: str) -> list[str]:
        """Those of `names` (by default, of all settings) that differ from their defaults."""
        return [
            field.name
            for field in declared(type(self))
            if (not names or field.name in names) and getattr(self, field.name) != default_of(field)
        ]

    def refuse_unused(self, names: Sequence[str], reason: str) -> None:
        """Refuses any of `names` (if empty, of all settings) that is set although it can have no effect."""
        if unused := self.changed(*names):
            raise InputError(f"{unused[0]} has no effect {reason}. Remove it, or change that.")


def declared(part: type) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(part) if "help" in field.metadata]


def default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def without_none(kind: Any) -> Any:
    """`X` for `X | None`; any other type as it is."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        options = [option for option in typing.get_args(kind) if option is not types.NoneType]
        if len(options) == 1:
            return options[0]
    return kind


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`. Types other than plain scalars and lists pass through."""
    optional, kind = without_none(kind) is not kind, without_none(kind)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if optional and (value is None or (isinstance(value, str) and value in ("null", "None"))):
        return None
    if typing.get_origin(kind) is list:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return [convert(name, item, typing.get_args(kind)[0]) for item in items]
    if kind not in _KIND_NAMES:
        return value
    try:
        return _convert_scalar(value, kind)
    except (ValueError, KeyError, TypeError, OverflowError):
        got = "nothing" if value is None else f"{value!r:.80}"
        raise InputError(f"{name} must be {_KIND_NAMES[kind]}, but got {got}.") from None


def _convert_scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if isinstance(value, bool) or (kind is str and not isinstance(value, str | int | float)):
        raise TypeError(value)
    if kind is str:
        return str(value)
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(value)
    # Through float, a long seed would lose digits.
    return int(value) if kind is int and str(value).isdigit() else kind(number)


def _check_limits(field: dataclasses.Field, value: Any) -> None:
    choices, minimum, above, maximum = (field.metadata[key] for key in ("choices", "minimum", "above", "maximum"))
    if field.metadata["is_path"]:
        check_path(value, field.name)
        return
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        rule = "UTF-8 text"
    elif choices and value not in choices:
        rule = f"one of {', '.join(choices)}"
    elif minimum is not None and value < minimum:
        rule = f"at least {minimum}"
    elif above is not None and value <= above:
        rule = f"above {above}"
    elif maximum is not None and value > maximum:
        rule = f"at most {maximum}"
    else:
        return
    raise InputError(f"{field.name} must be {rule}, but got {value!r:.80}.")
