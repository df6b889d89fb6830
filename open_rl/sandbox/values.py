"""Lets a test use a solution that is in another process. Plain values cross by copy, and anything else as a handle.

The test compares what it has received, in its own process. A handle equals only itself, so no object of the solution's
making takes part in a comparison: one that claims to equal everything gains nothing.
"""

import builtins
import collections
import contextlib
import datetime
import io
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

# By tag: the type, how its own content is read past any override of a subclass, and how it is built again.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, lambda value: hex(int.__index__(value)), lambda text: int(text, 16)),
    "float": (float, float.hex, float.fromhex),
    "str": (str, str.__str__, str),
    "complex": (complex, complex.__repr__, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "decimal": (Decimal, Decimal.__str__, Decimal),
    "fraction": (Fraction, Fraction.__str__, Fraction),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_COLLECTIONS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_MUTABLE = (list, dict, set, bytearray, collections.deque)
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    **{kind.__name__: kind for kind in (iter, next, len, bool, str, repr, int, float)},
}


class Handle:
    """Stands for an object in the other process. It has no `__eq__`, no order and no `__contains__` of its own."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._peer.ask("call", self, list(arguments), keywords)

    def __getattr__(self, name: str) -> Any:
        return self._peer.ask("getattr", self, name)


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda handle, *arguments: handle._peer.ask(operation, handle, *arguments)


for _name in _OPERATIONS.keys() - {"call", "getattr"}:
    setattr(Handle, f"__{_name}__", _forwarding(_name))


class Peer:
    """One end of the channel. While it waits for an answer it serves the other's requests, such as to call a lambda."""

    def __init__(self, descriptor: int, is_test: bool) -> None:
        self._reader = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._is_test = is_test
        self._own: dict[int, Any] = {}
        self._handles: dict[int, Handle] = {}
        self._exceptions: dict[str, type] = {}
        self._printed = io.StringIO()
        if not is_test:
            sys.stdout = self._printed  # A test may capture what the solution prints.

    def forget_all_but(self, value: Any) -> None:
        """Lets go of what was handed out, so that one test's objects take no memory from the next."""
        self._own = {id(value): value}

    def offer(self, value: Any) -> None:
        self._send("value", self._encode(value), None)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send("ask", operation, self._encode(list(arguments)))
        return self.wait(arguments[1] if operation == "call" else [])

    def wait(self, arguments: list[Any]) -> Any:
        """Returns the next value, or raises the next exception. Changes that a call made to `arguments` are copied."""
        while True:
            with self._failing_for_good():
                kind, first, second, printed = json.loads(self._reader.readline())
                sys.stdout.write(printed)
                if kind == "ask":
                    self._answer(first, self._decode(second))
                    continue
                value = self._decode(first)
                for argument, changed in zip(arguments, self._decode(second) or [], strict=False):
                    _update(argument, changed)
                if kind == "raise":
                    error, message = value
                    if not issubclass(error, Exception):
                        raise TypeError(error)
            if kind == "raise":
                raise _built(error, message)
            return value

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """If the other end has gone or talks nonsense, no `except` in a test may make a pass of it."""
        try:
            yield
        except BaseException:
            os._exit(1)

    def _answer(self, operation: str, arguments: list[Any]) -> None:
        if self._is_test and not _may_be_asked_of_a_test(operation, arguments):
            self._send("raise", self._encode([AttributeError, "this is the test's own"]), None)
            return
        try:
            kind = "value"
            value = _OPERATIONS[operation](*arguments)
        except Exception as error:
            kind = "raise"
            value = [type(error), str(error.args[0]) if len(error.args) == 1 else str(error)]
        passed = arguments[1] if operation == "call" else []
        self._send(
            kind, self._encode(value), self._encode([each if type(each) in _MUTABLE else None for each in passed])
        )

    def _send(self, kind: str, first: Any, second: Any) -> None:
        with self._failing_for_good():
            self._writer.write(json.dumps([kind, first, second, self._printed.getvalue()]).encode() + b"\n")
            self._writer.flush()
            self._printed.seek(0)
            self._printed.truncate()

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and abs(value) < 2**64):
            return value
        if kind is Handle:
            return ["yours", value._number]
        for tag, (scalar, read, _) in _SCALARS.items():
            if issubclass(kind, scalar):
                return [tag, read(value)]
        for tag, collection in _COLLECTIONS.items():
            if issubclass(kind, collection):
                return [tag, [self._encode(item) for item in collection.__iter__(value)]]
        for tag, mapping in _MAPPINGS.items():
            if issubclass(kind, mapping):
                return [tag, [[self._encode(key), self._encode(item)] for key, item in mapping.items(value)]]
        if issubclass(kind, type) and issubclass(value, Exception):
            base = next(each for each in value.__mro__ if each.__module__ == "builtins")
            return ["exception", [value.__name__, base.__name__]]
        self._own[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, content = encoded
        if tag in _SCALARS:
            return _SCALARS[tag][2](content)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag]([self._decode(item) for item in content])
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({self._decode(key): self._decode(item) for key, item in content})
        if tag == "exception":
            name, base = content
            kind = getattr(builtins, base)
            if not issubclass(kind, Exception):
                raise TypeError(base)
            return kind if name == base else self._exceptions.setdefault(name, type(name, (kind,), {}))
        return self._own[content] if tag == "yours" else self._handles.setdefault(content, Handle(self, content))


def _built(error: type[Exception], message: str) -> Exception:
    try:
        return error(message)
    except TypeError:  # UnicodeError's kin want five arguments.
        return error.__new__(error, message)


def _may_be_asked_of_a_test(operation: str, arguments: list[Any]) -> bool:
    """The solution may use what it was given, but not go from there to the test's frames, which hold the answers."""
    if operation not in ("getattr", "setattr"):
        return True
    target, name = arguments[:2]
    return type(target).__module__ == "__main__" and not name.startswith("_")


def _update(argument: Any, changed: Any) -> None:
    """Gives an argument what the call has made of its copy."""
    if type(argument) not in _MUTABLE or type(changed) is not type(argument) or argument == changed:
        return
    argument.clear()
    (argument.update if isinstance(argument, dict | set) else argument.extend)(changed)
