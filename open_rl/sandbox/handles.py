"""Handles, which stand for objects that stay in the other process.

Each class over there gets a class here, with the same name and the same special methods. That class is at once the
handle of the real one, so `type(stack) is Stack` holds, and `callable` or `iter` say what they would over there.
"""

import collections
import re
import types
from collections.abc import Callable
from typing import Any

from open_rl.sandbox.twins import CONTAINERS

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BINARY = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
NUMERIC = ("neg", "pos", "abs", "invert", "bool", "int", "float", "complex", "index", "round", "trunc", "floor", "ceil")
_OTHERS = (
    *("call", "len", "iter", "reversed", "next", "contains", "getitem", "setitem", "delitem", "enter", "exit"),
    *("await", "aiter", "anext", "aenter", "aexit", "str", "repr", "format", "bytes", "hash", "fspath", "array"),
)
_REFLECTED = tuple(f"r{name}" for name in BINARY)
_IN_PLACE = tuple(f"i{name}" for name in BINARY)
SPECIAL_METHODS = frozenset(
    f"__{name}__" for name in (*COMPARISONS, *NUMERIC, *_OTHERS, *BINARY, *_REFLECTED, *_IN_PLACE)
)

VALUE_BASES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, complex, str, bytes, tuple, frozenset)}
"""The handle of a named tuple or an `IntEnum` really is a tuple or an int, with a copy of that value."""
_LOOKALIKES = CONTAINERS | {
    kind.__name__: kind for kind in (types.GeneratorType, types.FunctionType, re.Match, re.Pattern)
}
"""A handle passes `isinstance` for these, if its object does."""
_LOCAL_NAMES = ("_handle_", "__array")  # NumPy takes `__array_interface__` for an address in this process.

ClassDescription = collections.namedtuple("ClassDescription", "name module base special_methods hiding_names")


def describe_class(kind: type) -> ClassDescription:
    bases = [each for each in kind.__mro__ if each in VALUE_BASES.values() or each in _LOOKALIKES.values()]
    base = bases[0] if bases else object
    left_out = (base, object) if base in VALUE_BASES.values() else (object,)
    own: dict[str, Any] = {}
    for each in reversed(kind.__mro__):
        if each not in left_out:
            own |= vars(each)
    special_methods = [name for name in own if name in SPECIAL_METHODS and own[name] is not None]
    # These hide a method of the base, as a named tuple's field `count` does.
    hiding_names = [name for name in own if not name.startswith("_") and hasattr(left_out[0], name)]
    return ClassDescription(kind.__name__, str(kind.__module__), base.__name__, special_methods, hiding_names)


def build_class(peer: Any, number: int, description: ClassDescription) -> "HandleClass":
    """Returns the handle of a class in the other process. `peer` is the `channel.Peer` through which it asks."""
    members: dict[str, Any] = {
        name: forwarding(peer, name) for name in SPECIAL_METHODS & {*description.special_methods}
    }
    value_base = VALUE_BASES.get(description.base)
    if "__hash__" in members or "__eq__" in members:
        members["__hash__"] = value_base.__hash__ if value_base else _hash
    public_names = [name for name in description.hiding_names if not name.startswith("_")]
    for name in [*public_names, "__doc__"]:
        members[name] = _forwarded_attribute(name)
    if lookalike := _LOOKALIKES.get(description.base):
        members["__class__"] = property(lambda handle: lookalike)
    if lookalike is types.FunctionType:  # It may be made a method.
        members["__get__"] = lambda handle, owner, _=None: handle if owner is None else types.MethodType(handle, owner)
    if peer.is_test:
        members["__dict__"] = _forwarded_attribute("__dict__")
    members |= {"__module__": str(description.module), "_handle_peer": peer, "_handle_number": number}
    return HandleClass(description.name, (Handle, value_base) if value_base else (Handle,), members)


def build_handle(kind: Any, number: int, value: Any) -> "Handle":
    """Returns the handle of an instance. `value` is a copy of what it holds, if its class has one of `VALUE_BASES`."""
    base = kind.__bases__[-1]
    handle = object.__new__(kind) if base is Handle else base.__new__(kind, value)
    note(handle, number=number)
    return handle


def plain_value_of(value: Any) -> Any:
    """Returns an instance of a subclass of one of `VALUE_BASES` as that base, past any override. Otherwise None."""
    for base in VALUE_BASES.values():
        if issubclass(type(value), base):
            return frozenset(frozenset.__iter__(value)) if base is frozenset else base(*base.__getnewargs__(value))
    return None


def note(handle: "Handle", **facts: Any) -> None:
    """Stores something on the handle itself, where `setattr` would go to its object."""
    for name, value in facts.items():
        object.__setattr__(handle, f"_handle_{name}", value)


def is_handle(value: Any) -> bool:
    return issubclass(type(value), Handle | HandleClass)


def forwarding(peer: Any, name: str) -> Callable[..., Any]:
    """Returns a special method that has the other process run it."""
    return lambda target, /, *arguments, **keywords: peer.apply(name, target, *arguments, **keywords)


def _forwarded_attribute(name: str) -> property:
    return property(lambda handle: _get_attribute(handle, name))


def _get_attribute(handle: Any, name: str) -> Any:
    if name.startswith(_LOCAL_NAMES):
        raise AttributeError(name)
    return handle._handle_peer.ask("getattr", handle, name)


def _set_attribute(handle: Any, name: str, value: Any) -> None:
    handle._handle_peer.ask("setattr", handle, name, value)


def _delete_attribute(handle: Any, name: str) -> None:
    handle._handle_peer.ask("delattr", handle, name)


def _hash(handle: Any) -> int:
    """Returns the hash that came with the handle. Nothing can be asked while a message's set of handles is built."""
    return object.__hash__(handle) if handle._handle_hash is None else handle._handle_hash


class Handle:
    """The base of every handle of an instance."""

    _handle_peer: Any
    _handle_hash: int | None = None
    __getattr__ = _get_attribute
    __setattr__ = _set_attribute
    __delattr__ = _delete_attribute

    def __copy__(self) -> Any:
        return self._handle_peer.ask("copy", self)

    def __deepcopy__(self, seen: dict) -> Any:
        return self._handle_peer.ask("deepcopy", self)


class HandleClass(type):
    """The type of every handle of a class."""

    _handle_peer: Any
    __getattr__ = _get_attribute
    __setattr__ = _set_attribute
    __delattr__ = _delete_attribute

    def __new__(cls, name: str, bases: tuple, members: dict[str, Any]) -> Any:
        """A class that is derived from a handle is made in the other process. Its methods still run here."""
        if "_handle_peer" in members:
            return super().__new__(cls, name, bases, members)
        peer = next(base._handle_peer for base in bases if is_handle(base))
        cell = members.pop("__classcell__", None)
        derived = peer.ask("derive", name, bases, members)
        if cell:
            cell.cell_contents = derived
        return derived

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        return cls._handle_peer.ask("__call__", cls, *arguments, **keywords)

    def __instancecheck__(cls, value: Any) -> bool:
        return cls._handle_peer.ask("isinstance", cls, value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or (is_handle(kind) and cls._handle_peer.ask("issubclass", cls, kind))

    def __bool__(cls) -> bool:
        return True

    # These three are for enums.

    def __iter__(cls) -> Any:
        return cls._handle_peer.ask("__iter__", cls)

    def __len__(cls) -> int:
        return cls._handle_peer.ask("__len__", cls)

    def __getitem__(cls, key: Any) -> Any:
        return cls._handle_peer.ask("__getitem__", cls, key)
