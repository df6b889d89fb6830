"""Turns what passes between a test and a solution into JSON, and back.

- Numbers, text, tuples and the like are copied (`scalars.py`, `symbolic.py`), and so are exceptions (`classes.py`).
- Lists, dicts, sets, arrays and records are copied and then kept alike (`twins.py`).
- Anything else stays where it is, and the other side gets a handle (`handles.py`).

The test's side believes nothing that it reads: whatever a message says, it builds only values of these kinds.
"""

import base64
import collections
import contextlib
import datetime
import importlib
import sys
import types
from decimal import Decimal
from fractions import Fraction
from typing import Any

from open_rl.sandbox import classes, handles
from open_rl.sandbox.awaiting import wait_for
from open_rl.sandbox.scalars import SCALARS, build_dtype, describe_dtype, scalar_tag
from open_rl.sandbox.symbolic import build_expression, describe_expression
from open_rl.sandbox.twins import CONTAINERS, Twin, Twins, content_of, is_array, refill

_AS_IN_JSON = {type(None), bool, float, str}
_LARGEST_IN_JSON = 2**64
_GROUPS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset}
_OTHER_TYPES = (bool, object, type(None), range, Decimal, Fraction, datetime.date, datetime.datetime)
COMMON_TYPES: dict[str, Any] = CONTAINERS | handles.VALUE_BASES | {kind.__name__: kind for kind in _OTHER_TYPES}
"""Each process uses its own of these, when one is passed as a value."""


class Codec:
    """One side's memory of all that has crossed during one test."""

    def __init__(self, peer: Any) -> None:
        self.twins = Twins(peer.is_test)
        self.record_names: set[str] = set()
        """The test's classes that are records. A record of the solution's with such a name crosses as the test's."""
        self._peer = peer
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self._numbers_of_exception_classes: dict[type, int] = {}
        self._record_classes: dict[str, type] = {}
        # For the message that is being written:
        self._new_classes: list[list[Any]] = []
        self._reached: dict[int, Twin] = {}
        self._waiting: list[Twin] = []

    def write(self, value: Any, may_have_changed: list[Any] | None) -> list[Any]:
        """Describes `value`, and the changes within it and `may_have_changed`. With None, it looks at all twins."""
        encoded = self._encode(value)
        if may_have_changed is None:
            for twin in self.twins.changed():
                self._reach(twin)
        else:
            self._encode_all(may_have_changed)
        changes = []
        while self._waiting:  # A loop, since a long linked list is too deep for recursion.
            twin = self._waiting.pop()
            content = content_of(twin.value)
            described = self._encode_all(content) if isinstance(content, list) else None  # It reaches those within.
            if twin.differs_from(content):
                shell = self._describe_shell(twin.value) if twin.agreed is None else None
                changes.append([twin.number, shell, _as_text(content) if described is None else described])
                twin.agreed = content
        new_classes, self._new_classes, self._reached = self._new_classes, [], {}
        return [new_classes, changes, encoded]

    def read(self, message: list[Any]) -> Any:
        """Applies a message's changes to this side's twins, and returns its value."""
        new_classes, changes, encoded = message
        for number, *description in new_classes:
            self._theirs[number] = self._build_class(number, description)
        for number, shell, _ in changes:  # All are made before any is filled, since they may hold each other.
            if number not in self.twins:
                self.twins.add(self._build_shell(*shell), number)
        for number, _, described in changes:
            twin = self.twins[number]
            content = self._decode_all(described) if type(described) is list else _from_text(described)
            refill(twin.value, content)
            twin.agreed = content if isinstance(content, str) else content_of(twin.value)
            twin.used_at = self.twins.requests
        return self._decode(encoded)

    # Writing

    def _encode_all(self, values: Any) -> Any:
        kinds = set(map(type, values))
        if kinds <= _AS_IN_JSON or (kinds == {int} and max(max(values), -min(values)) < _LARGEST_IN_JSON):
            return values
        return [self._encode(value) for value in values]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_IN_JSON or (kind is int and abs(value) < _LARGEST_IN_JSON):
            return value
        if kind is tuple or kind is frozenset:
            return [kind.__name__, self._encode_all(tuple(value))]
        if twin := self.twins.find(value):
            return self._reach(twin)
        if CONTAINERS.get(kind.__name__) is kind:
            return self._reach(self.twins.add(value))
        if handles.is_handle(value):
            return ["yours", value._handle_number]
        if is_array(value) or self._is_record(value):
            return self._reach(self.twins.add(value))
        if tag := scalar_tag(kind):
            return [tag, SCALARS[tag].describe(value)]
        if kind is slice:
            return ["slice", self._encode_all((value.start, value.stop, value.step))]
        if issubclass(kind, type):
            return self._encode_class(value)
        if issubclass(kind, BaseException):
            return ["exception", self._encode_all((kind, *classes.describe_exception(value)))]
        if str(kind.__module__).startswith("sympy.") or type(kind).__module__.startswith("sympy."):
            with contextlib.suppress(TypeError):
                return ["sympy", describe_expression(value)]
        if kind is types.CoroutineType:
            return ["coroutine", self._encode_handle(value)]
        return self._encode_handle(value)

    def _reach(self, twin: Twin) -> list[Any]:
        """Returns a reference to the twin, and queues it, once, to have its changes go into the message."""
        if twin.number not in self._reached:
            self._reached[twin.number] = twin
            self._waiting.append(twin)
            twin.used_at = self.twins.requests
        return ["twin", twin.number]

    def _is_record(self, value: Any) -> bool:
        kind = type(value)
        if self._peer.is_test:
            return kind.__module__ in classes.TEST_MODULES and classes.is_record(value)
        if self._record_classes.get(kind.__name__) is kind and kind.__module__ != classes.SOLUTION_MODULE:
            return True
        return kind.__name__ in self.record_names and classes.is_record(value)

    def _describe_shell(self, value: Any) -> list[Any]:
        """Says how to make an empty one of its kind."""
        kind = type(value)
        if kind is collections.defaultdict:
            return [kind.__name__, self._encode(value.default_factory)]
        if CONTAINERS.get(kind.__name__) is kind:
            return [kind.__name__, getattr(value, "maxlen", None)]
        if is_array(value):
            return ["array", [describe_dtype(value.dtype), value.shape]]
        if self._peer.is_test:
            self._record_classes[kind.__name__] = kind
        return ["record", [kind.__name__, classes.special_methods_of(kind)]]

    def _encode_class(self, kind: type) -> list[Any]:
        if COMMON_TYPES.get(kind.__name__) is kind:
            return ["type", kind.__name__]
        if kind.__module__ == "numpy" and issubclass(kind, sys.modules["numpy"].generic):
            return ["numpy type", kind.__name__]
        if kind in self._numbers_of_exception_classes:
            return ["yours", self._numbers_of_exception_classes[kind]]
        return ["class", self._introduce(kind)]

    def _introduce(self, kind: type) -> int:
        """Returns the class's number. The first time, the message gets its description."""
        if id(kind) not in self._own:
            self._own[id(kind)] = kind
            if issubclass(kind, BaseException):
                bases = [self._encode_class(base) for base in kind.__bases__ if issubclass(base, BaseException)]
                self._new_classes.append([id(kind), "exception", kind.__name__, kind.__module__, bases])
            else:
                self._new_classes.append([id(kind), "handle", *handles.describe_class(kind)])
        return id(kind)

    def _encode_handle(self, value: Any) -> list[Any]:
        kind = type(value)
        self._own[id(value)] = value
        copied = self._encode(handles.plain_value_of(value))
        hashed = None
        if copied is None and kind.__hash__ is not object.__hash__:
            with contextlib.suppress(Exception):
                hashed = hash(value)
        return ["handle", [id(value), self._introduce(kind), hashed, copied]]

    # Reading

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return [self._decode(each) for each in encoded] if list in map(type, encoded) else encoded

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is not list:
            return encoded
        tag, content = encoded
        if tag in _GROUPS:
            return _GROUPS[tag](self._decode_all(content))
        if tag in SCALARS:
            return SCALARS[tag].build(content)
        match tag:
            case "twin":
                return self.twins[content].value
            case "yours":
                return self._own[content]
            case "handle":
                return self._decode_handle(*content)
            case "class":
                return self._theirs[content]
            case "type":
                return COMMON_TYPES[content]
            case "numpy type":
                return build_dtype(content).type
            case "slice":
                return slice(*self._decode_all(content))
            case "exception":
                return classes.build_exception(*self._decode_all(content))
            case "sympy":
                return build_expression(content)
            case "coroutine":  # asyncio wants a real one.
                return wait_for(self._peer, self._decode(content))
        raise ValueError(tag)

    def _decode_handle(self, number: int, class_number: int, hashed: int | None, copied: Any) -> Any:
        if number not in self._theirs:
            kind = self._theirs[class_number]
            if type(kind) is not handles.HandleClass:
                raise TypeError(kind)
            self._theirs[number] = handles.build_handle(kind, number, self._decode(copied))
        handles.note(self._theirs[number], hash=hashed)
        return self._theirs[number]

    def _build_class(self, number: int, description: list[Any]) -> type:
        if description[0] == "handle":
            return handles.build_class(self._peer, number, handles.ClassDescription(*description[1:]))
        _, name, module, bases = description
        kind = classes.build_exception_class(name, module, self._decode_all(bases))
        self._numbers_of_exception_classes[kind] = number
        return kind

    def _build_shell(self, tag: str, detail: Any) -> Any:
        match tag:
            case "deque":
                return collections.deque(maxlen=detail)
            case "defaultdict":
                return collections.defaultdict(self._decode(detail))
            case "array":
                return importlib.import_module("numpy").zeros(detail[1], build_dtype(detail[0]))
            case "record":
                return object.__new__(self._record_class(*detail))
        return CONTAINERS[tag]()

    def _record_class(self, name: str, special_methods: list[str]) -> type:
        if name not in self._record_classes:
            if not self._peer.is_test:
                self._record_classes[name] = classes.build_record_class(self._peer, name, special_methods)
            elif name in self.record_names and type(own := vars(sys.modules["__main__"]).get(name)) is type:
                self._record_classes[name] = own
            else:  # The test has not got as far as defining it.
                return type(name, (), {})
        return self._record_classes[name]


def _as_text(content: Any) -> dict[str, str]:
    return {"table": content} if isinstance(content, str) else {"bytes": base64.b64encode(content).decode()}


def _from_text(described: dict[str, str]) -> str | bytes:
    return described["table"] if "table" in described else base64.b64decode(described["bytes"])
