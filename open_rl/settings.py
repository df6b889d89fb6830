"""How a setting is declared, and how a value from YAML, a flag or a keyword gets its declared type."""

import dataclasses
import functools
import json
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import SchemaValidator, core_schema

from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.secrecy import REFERENCE

MAPPINGS = ("chat_template_kwargs", "reward_kwargs", "llm_judge_criteria", "environment_kwargs", "mm_processor_kwargs")
"""Settings that are mappings with values of any type."""
OBJECTS = ("environment_factory", "agent_fn", "environment_kind")
"""Settings that are unset, or a Python object, or the name of one."""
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
    metadata = {
        "help": help,
        "choices": choices,
        "minimum": minimum,
        "above": above,
        "maximum": maximum,
        "is_path": is_path,
    }
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Unused(NamedTuple):
    """A setting that has a value although it can have no effect."""

    name: str
    reason: str
    fix: str = "Remove it, or change that."
    may_be_stored: bool = False
    """Whether a run that was stored with this setting may resume, although a new run is refused."""

    def error(self) -> InputError:
        return InputError(f"{self.name} has no effect {self.reason}. {self.fix}")


def refuse(unused: Iterable[Unused]) -> None:
    """Raises the error of the first of these, if there is one."""
    for each in unused:
        raise each.error()


class Settings:
    """The base of one part's dataclass of settings. Building it converts and checks every value.

    They are frozen, except where a callback has them as its own fields.
    """

    def __post_init__(self) -> None:
        for field in declared(type(self)):
            value = convert(field.name, getattr(self, field.name), field.type)
            for item in value if isinstance(value, list) else [value]:
                if item is not None:
                    _check_limits(field, item)
            object.__setattr__(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Refuses values that contradict each other."""

    def changed(self, *names: str) -> list[str]:
        """Returns those of `names` (by default, of all settings) that differ from their defaults."""
        return [
            field.name
            for field in declared(type(self))
            if (not names or field.name in names) and getattr(self, field.name) != default_of(field)
        ]

    def unused(self) -> Iterator[Unused]:
        """Yields the settings that the others here leave without effect. The caller refuses or drops them."""
        yield from ()

    def without_effect(self, names: Sequence[str], reason: str) -> list[Unused]:
        """Returns those of `names` (if empty, of all settings) that are set, as without effect for this reason."""
        return [Unused(name, reason) for name in self.changed(*names)]

    def refuse_unused(self, names: Sequence[str], reason: str) -> None:
        refuse(self.without_effect(names, reason))


def declared(part: type) -> list[dataclasses.Field]:
    """Returns the fields of a dataclass that were declared with `setting`."""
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
    """Returns the setting's value as its declared type. Types other than plain scalars and lists pass through."""
    is_optional = without_none(kind) is not kind or (kind is Any and name in OBJECTS)
    kind = without_none(kind)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    means_none = value is None or (isinstance(value, str) and value in ("null", "None"))
    if is_optional and means_none:
        return None
    if typing.get_origin(kind) is list:
        if value is None:
            return []
        items = value if isinstance(value, list | tuple) else [value]
        return [convert(name, item, typing.get_args(kind)[0]) for item in items]
    if typing.get_origin(kind) is dict and name in MAPPINGS:
        return as_mapping(name, value)
    if kind not in _KIND_NAMES or (kind is str and type(value) is str):  # A path need not be valid Unicode.
        return value
    try:
        if isinstance(value, bool) and kind is not bool:
            raise TypeError(value)  # pydantic would take it for a number.
        return _reader(kind).validate_python(value.strip() if kind is bool and isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        got = "nothing" if value is None else f"{value!r:.80}"
        raise InputError(f"{name} must be {_KIND_NAMES[kind]}, but got {got}.") from None


def check_url(url: str, subject: str, routes: tuple[str, ...]) -> None:
    if REFERENCE.search(url):
        return  # It is checked where the run starts.
    if not url.startswith(("http://", "https://")) or not url.rstrip("/").endswith(routes):
        raise InputError(f"{subject} must be an address that ends in {' or '.join(routes)}, but is {url!r:.80}.")


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """Reads a setting that is a mapping, the JSON of one, or unset."""
    if value is None:
        return {}
    got = f"{value!r:.80}"
    try:
        content = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        content = None
        if value.lstrip().startswith("{"):  # In text that does not parse, a secret cannot be told from the rest.
            got = f"text that is no JSON ({error})"
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        raise InputError(f'{name} must be a mapping from names, or JSON like {{"name": false}}, but got {got}.')
    return dict(content)


@functools.cache
def _reader(kind: type) -> SchemaValidator:
    """Returns pydantic's validator for a plain type. Its core is enough, and imports in a tenth of the time."""
    number = core_schema.float_schema(allow_inf_nan=False)
    whole = core_schema.int_schema(ge=-(10**308), le=10**308)  # Beyond that, no arithmetic with a float works.
    # A count may be written as 1e6. Reading it as a whole number comes first, or a long seed would lose digits.
    written_as_float = core_schema.no_info_after_validator_function(_whole_number, number)
    schemas: dict[type, Any] = {
        bool: core_schema.bool_schema(),
        int: core_schema.union_schema([whole, written_as_float], mode="left_to_right"),
        float: number,
        str: core_schema.str_schema(coerce_numbers_to_str=True),
    }
    return SchemaValidator(schemas[kind])


def _whole_number(number: float) -> int:
    if not number.is_integer():
        raise ValueError(number)
    return int(number)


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
