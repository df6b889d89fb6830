"""Describes a function or an object that was given from Python, by what it would do.

That is its code, and all that this code refers to, followed in turn. Three things are left out: the inside of a
library, attributes that no code on the way names, and a callback's private attributes, which are its state.
"""

import argparse
import functools
import inspect
import math
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from olmo_core.train.callbacks import Callback
from torch import Tensor

from open_rl.files.code import is_installed, is_ours
from open_rl.processes.outside_state import global_names

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Path)
_DEEPEST = 24
_LARGEST_ARRAY = 10**6


def describe_object(thing: Any) -> list[str]:
    # An object may be met before the code that names one of its attributes, so the walk repeats until it learns none.
    names: set[str] = set()
    while True:
        known = len(names)
        description = list(_Walk(names).through(thing, depth=0))
        if len(names) == known:
            return description


class _Walk:
    def __init__(self, names: set[str]) -> None:
        self._seen: dict[int, Any] = {}
        self._names = names
        """The names that the code may look up as attributes."""

    def through(self, thing: Any, depth: int) -> Iterator[str]:
        if isinstance(thing, PLAIN):
            yield repr(thing)
        elif depth < _DEEPEST and id(thing) not in self._seen:
            self._seen[id(thing)] = thing  # Held, so that no later object gets its id.
            yield type(thing).__name__
            for part in self._parts(thing):
                yield from self.through(part, depth + 1)

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, types.CodeType):
            self._names.update(thing.co_names, (each for each in thing.co_consts if isinstance(each, str)))
            return [thing.co_code, thing.co_names, thing.co_varnames, thing.co_consts]
        if isinstance(thing, types.FunctionType):
            return _of_function(thing)
        if isinstance(thing, type):
            return [thing.__qualname__] if _is_from_a_library(thing.__module__) else [*thing.__bases__, _members(thing)]
        if isinstance(thing, types.ModuleType):
            return [thing.__name__] if _is_from_a_library(thing.__name__) else self._attributes(thing)
        if (inner := _inside_wrapper(thing)) is not None:
            return inner
        if isinstance(thing, Mapping):
            return [part for pair in thing.items() for part in pair]
        if isinstance(thing, list | tuple):
            return thing
        if isinstance(thing, argparse.Namespace | types.SimpleNamespace) or not _is_from_a_library(
            type(thing).__module__
        ):
            return self._attributes(thing)
        return _of_value(thing)

    def _attributes(self, thing: Any) -> Iterator[Any]:
        """Yields the type, and the attributes that the code reads: of a script's `args`, say, only a few count."""
        yield type(thing)
        own = [*getattr(thing, "__dict__", ()), *getattr(type(thing), "__slots__", ())]
        is_callback = isinstance(thing, Callback)
        for name in own:
            is_state = is_callback and name.startswith("_")
            if not is_state and (name in self._names or (is_callback and callable(vars(thing)[name]))):
                yield from (name, getattr(thing, name, None))


def _inside_wrapper(thing: Any) -> list[Any] | None:
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if "__wrapped__" in getattr(thing, "__dict__", ()):
        return [thing.__wrapped__]
    return None


def _of_value(thing: Any) -> list[str]:
    """Describes an object of a library's class, such as a pattern, a fraction or a client."""
    if isinstance(thing, set | frozenset):
        return sorted(repr(item) for item in thing if isinstance(item, (*PLAIN, tuple)))
    if isinstance(thing, np.ndarray | np.generic | Tensor):
        return [repr(thing.tolist())] if math.prod(thing.shape) <= _LARGEST_ARRAY else []
    try:
        text = repr(thing)
    except Exception:
        return []
    return [] if " at 0x" in text else [text]  # An address is another at each start.


def _of_function(function: types.FunctionType) -> list[Any]:
    file = Path(function.__code__.co_filename)
    wrapped = vars(function).get("__wrapped__")
    if is_installed(file) or (file.is_file() and is_ours(file)):
        # A library's factory may have made it of the user's arguments.
        return [function.__qualname__, [value for value in _closure(function) if isinstance(value, PLAIN)], wrapped]
    scope = function.__globals__
    used = {name: scope[name] for name in global_names(function.__code__) if name in scope}
    signature = [function.__defaults__, function.__kwdefaults__, function.__annotations__]
    return [function.__code__, function.__doc__, signature, _closure(function), used, wrapped]


def _closure(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # It is not assigned yet.
            continue
    return values


def _is_from_a_library(module: str) -> bool:
    """Whether a module is a library's. Our own count as such, since the release tells their version."""
    if file := getattr(sys.modules.get(module), "__file__", None):
        return module != "__main__" and (is_installed(Path(file)) or is_ours(Path(file)))
    return module.partition(".")[0] in sys.stdlib_module_names


def _members(kind: type) -> dict[str, Any]:
    """Returns a class's members, without those that Python and `dataclasses` add."""
    members = {}
    for name, member in vars(kind).items():
        is_generated = inspect.isfunction(member) and "__create_fn__" in inspect.unwrap(member).__code__.co_qualname
        if not name.startswith("__") or (callable(member) and not is_generated):
            members[name] = member
    return members
