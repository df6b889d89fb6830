"""Decides from the user's code whether its episodes can share a process.

They can if they keep no state outside themselves. All that the code refers to is followed in turn, and must be a
constant, a function or a class of the user's, or part of a library that is known to keep no state. Any doubt is an
obstacle, since not sharing costs only memory.

A list, dict or set passes for a constant unless the code is seen to change it. That may still happen under another
name, so shared workers watch them.
"""

import ast
import builtins
import dataclasses
import datetime
import dis
import enum
import fractions
import functools
import inspect
import logging
import os
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from open_rl.files.code import is_installed, is_ours
from open_rl.files.snapshot import read_source

_STATELESS_LIBRARIES = frozenset(
    {"abc", "ast", "asyncio", "base64", "bisect", "builtins", "collections", "contextlib", "copy", "csv", "dataclasses"}
    | {"datetime", "difflib", "enum", "fractions", "functools", "hashlib", "heapq", "io", "itertools", "json", "math"}
    | {"operator", "pathlib", "random", "re", "shlex", "shutil", "statistics", "string", "subprocess", "tempfile"}
    | {"textwrap", "time", "traceback", "typing", "uuid", "os", "posix", "posixpath", "genericpath"}
    | {"aiohttp", "anthropic", "httpx", "numpy", "open_rl", "openai", "requests"}
)
_PROCESS_WIDE = re.compile(
    r"set.+|redirect_.+|exec|eval|globals|delattr|__import__|all_tasks|getpid|umask|dup2|printoptions|errstate"
)
"""The functions of those libraries that reach beyond one episode all the same."""

_CONSTANTS = (
    *(type(None), type(...), int, float, complex, str, bytes, range, re.Pattern, PurePath, fractions.Fraction),
    *(datetime.date, datetime.timedelta, datetime.timezone, types.GenericAlias, types.UnionType, logging.Logger),
)
_CHANGING_METHODS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault"}
    | {"sort", "update"}
)
_MOST_WATCHED_ITEMS = 20_000  # They are compared whenever a shared worker turns to another task.

Container = list | dict | set
_Named = tuple[str, Any]
"""A value, and what the user's code calls it."""


class Survey(NamedTuple):
    """What an agent or an environment can touch outside itself."""

    obstacle: str | None
    """Why its episodes cannot share a process."""
    containers: list[Container]
    """What must stay as it is while they do."""


class _Obstacle(Exception):
    """Says in the user's terms what was found."""


def survey(code: Any) -> Survey:
    """Follows all that an agent or an environment's factory refers to."""
    seen: dict[int, Any] = {}
    containers = []
    watched_items = 0
    pending: list[_Named] = [(getattr(code, "__name__", type(code).__name__), code)]
    try:
        while pending:
            name, value = pending.pop()
            if _is_constant(value) or id(value) in seen:
                continue
            seen[id(value)] = value  # Held, so that no later object gets its id.
            if type(value) in (list, dict, set):
                containers.append(value)
                watched_items += len(value)
                if watched_items > _MOST_WATCHED_ITEMS:
                    raise _Obstacle(f"{name} is too large to watch for changes, which a tuple would not need")
            pending += _parts(name, value)
    except _Obstacle as obstacle:
        return Survey(str(obstacle), [])
    except Exception as error:  # Looking at an object may run any code.
        return Survey(f"{name} cannot be examined ({error!r})", [])
    return Survey(None, containers)


def _is_constant(value: Any) -> bool:
    if value is os.environ:  # Shared workers notice a change.
        return True
    return isinstance(value, _CONSTANTS) and not _is_the_users(type(value).__module__)


def _parts(name: str, value: Any) -> Iterable[_Named]:
    """Returns what can be reached through a value. Raises if the value itself may hold state."""
    if isinstance(value, types.FunctionType) and _is_the_users(value.__globals__.get("__name__", "")):
        return _parts_of_function(value)
    if isinstance(value, type) and _is_the_users(value.__module__):
        return _parts_of_class(value)
    return [(name, part) for part in _contents(name, value)]


def _contents(name: str, value: Any) -> Iterable[Any]:
    """Returns what a container or a wrapper holds. Raises for an object that may keep state of its own."""
    kind = type(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind in (list, set) or isinstance(value, tuple | frozenset):
        return [kind, *value]
    if isinstance(value, enum.Enum):
        return [kind, *(own for key, own in vars(value).items() if key == "_value_" or not key.startswith("_"))]
    if dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen:
        return [kind, *(getattr(value, field.name) for field in dataclasses.fields(value))]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | types.DynamicClassAttribute):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if inspect.isdatadescriptor(value) and not _is_the_users(kind.__module__):  # A slot, or a named tuple's field.
        return []
    owner = getattr(value, "__self__", None)
    if owner is not None and not inspect.ismodule(owner):
        return [] if _is_a_global_generator(owner) else [owner, getattr(value, "__func__", None)]
    return _contents_of_a_library_object(name, value)


def _contents_of_a_library_object(name: str, value: Any) -> Iterable[Any]:
    """Lets a class or a function of a stateless library pass, and nothing else."""
    made_by = type(value).__module__.partition(".")[0]
    if made_by == "typing" or (made_by == "numpy" and callable(value)):
        module = made_by
    elif isinstance(value, types.FunctionType):
        module = value.__globals__["__name__"]  # Its `__module__` may be that of a function which it wraps.
    elif isinstance(value, type | types.BuiltinFunctionType) or type(value).__name__ == "cython_function_or_method":
        module = value.__module__
    else:
        raise _Obstacle(f"all episodes would use the one {type(value).__name__} in {name}")
    _check_library(module)
    if _PROCESS_WIDE.fullmatch(getattr(value, "__name__", "")):
        raise _Obstacle(f"{name} concerns the whole process")
    return [getattr(value, "__wrapped__", None)] if isinstance(value, types.FunctionType) else []


def _check_library(module: str) -> None:
    library = module.partition(".")[0].lstrip("_")
    if library not in _STATELESS_LIBRARIES:
        raise _Obstacle(f"it uses {library}, which may keep state for the whole process")


def _is_a_global_generator(value: Any) -> bool:
    """Whether it is the generator behind `random` or `numpy.random`. Shared workers give each episode its own."""
    draws = [random.random, getattr(sys.modules.get("numpy.random"), "rand", None)]
    return any(value is getattr(draw, "__self__", None) for draw in draws)


def _is_the_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if file and module != "__main__":
        return _is_a_users_file(file)
    return module.partition(".")[0] not in sys.stdlib_module_names


@functools.cache
def _is_a_users_file(file: str) -> bool:
    return not (is_installed(Path(file)) or is_ours(Path(file)))


def _parts_of_class(kind: type) -> Iterator[_Named]:
    for parent in (type(kind), *kind.__bases__):
        yield parent.__name__, parent
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        for default in (field.default, field.default_factory):
            if default is not dataclasses.MISSING:
                yield f"{kind.__name__}.{field.name}", default
    for name, member in vars(kind).items():
        if not _is_generated(kind, name, member):
            yield _unless_empty_container(f"{kind.__name__}.{name}", member)


def _is_generated(kind: type, name: str, member: Any) -> bool:
    """Whether Python has added a member to the class, as it does with `__doc__` or a dataclass's `__init__`."""
    if not (name in ("_abc_impl", "_field_defaults") or (name.startswith("_") and name.endswith("_"))):
        return False
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not inspect.isfunction(function):
        return True
    is_filled_in = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    return is_filled_in and function.__code__.co_filename == "<string>"


def _parts_of_function(function: types.FunctionType) -> Iterator[_Named]:
    title = function.__qualname__
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield _unless_empty_container(f"a default of {title}", value)
    for name, value in vars(function).items():
        yield _unless_empty_container(f"{title}.{name}", value)

    outside = _outside_variables(function)
    nodes = _nodes_of(function)
    before_a_dot = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if change := _change_by(node, outside):
            raise _Obstacle(f"{title} {change}")
        if isinstance(node, ast.Name | ast.Attribute) and node not in before_a_dot:
            first, *attributes = _dotted(node)
            if first in outside:
                yield _unless_empty_container(*_look_into_modules(first, outside[first], attributes))


def _unless_empty_container(name: str, value: Any) -> _Named:
    """Returns its arguments, but raises for an empty list, dict or set, which is only there to be filled."""
    if type(value) in (list, dict, set) and not value:
        raise _Obstacle(f"all episodes would fill the one {type(value).__name__} in {name}")
    return name, value


def _outside_variables(function: types.FunctionType) -> dict[str, Any]:
    """Returns the global and the enclosing variables that a function names."""
    scope = vars(builtins) | function.__globals__
    variables = {name: scope.get(name) for name in global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables[name] = cell.cell_contents
    return variables


def global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in filter(inspect.iscode, code.co_consts):
        yield from global_names(inner)


def _nodes_of(function: types.FunctionType) -> list[ast.AST]:
    """Returns all nodes of a function's body, and of any namesake that begins on the same line."""
    code = function.__code__
    body: list[ast.AST] = []
    for node in _nodes_of_file(code.co_filename):
        if isinstance(node, ast.Lambda):
            if (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno):
                body.append(node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (code.co_name, code.co_firstlineno) == (node.name, first_line):
                body += node.body
    if not body:
        raise _Obstacle(f"the source of {function.__qualname__} is in no file")
    return [node for statement in body for node in ast.walk(statement)]


def _nodes_of_file(file: str) -> list[ast.AST]:
    return _parse(read_source(file)) if os.path.isfile(file) else []


@functools.cache
def _parse(source: bytes) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))


def _change_by(node: ast.AST, outside: dict[str, Any]) -> str | None:
    """Says what a node does, if that may change something outside the episode."""
    match node:
        case ast.Global(names):
            return f"sets the global {names[0]}"
        case ast.Nonlocal(names) if outside.keys() & names:
            return f"sets {', '.join(names)} outside itself"
        case ast.Import() | ast.ImportFrom():
            return "has an import inside it"
        case ast.Attribute(owner, _, ast.Store() | ast.Del()) if ast.unparse(owner) != "self":
            return f"sets {ast.unparse(node)}"
        case ast.Subscript(owner, _, ast.Store() | ast.Del()) if _root(owner) in outside:
            return f"changes {ast.unparse(owner)}"
        case ast.Attribute(owner, method) if method in _CHANGING_METHODS:
            if isinstance(outside.get(_root(owner)), Container):
                return f"changes {ast.unparse(owner)}"
    return None


def _root(node: ast.AST) -> str:
    """Returns `a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _dotted(node: ast.AST) -> list[str]:
    """Returns the names in `a.b.c`. The first is empty if no variable stands there."""
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _look_into_modules(name: str, value: Any, attributes: list[str]) -> _Named:
    """Follows a dotted name through modules, and returns the first value that is none. Only that counts as used."""
    for attribute in attributes:
        if not inspect.ismodule(value):
            break
        if not _is_the_users(value.__name__):
            _check_library(value.__name__)
        name, value = f"{name}.{attribute}", getattr(value, attribute)
    return name, value
