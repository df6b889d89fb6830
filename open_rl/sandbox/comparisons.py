"""Applies operators to the solution's objects without letting the solution decide how a check comes out.

An object that is compared with a plain value first has to say which plain value it stands for, without seeing the
other. The test's process then compares the two. The same holds for `x - 7`, since that is how `abs(x - 7) < 1e-9`
compares. So whatever its methods claim, an object passes only where it could as well have returned the right value.
"""

import collections
import math
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any

from open_rl.sandbox.handles import BINARY, COMPARISONS, NUMERIC, build_handle, is_handle, note, plain_value_of
from open_rl.sandbox.twins import is_array

_COMPARING_OPERATORS = ("sub", "truediv", "xor")
_FORMS = (str, list, tuple, set, frozenset, dict, bytes, collections.deque)
_NOT_IN_OPERATOR: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (bool, int, float, complex, round, divmod, pow)},
    **{function.__name__: function for function in (math.trunc, math.floor, math.ceil)},
}
_NOTHING = object()
"""Stands in for an object that has no plain value. It equals nothing, and any arithmetic with it raises TypeError."""


class Referee:
    """Stands between a test and the special methods of its solution's objects."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask
        self._stand_ins: dict[tuple[int, str], Any] = {}

    def forget(self) -> None:
        """Forgets the stand-ins, since objects may have changed. Until then, `0 < x < 1` gets one value for `x`."""
        self._stand_ins.clear()

    def apply(self, method: str, handle: Any, *arguments: Any) -> Any:
        name = method.strip("_")
        if name in COMPARISONS:
            return self._compare(name, handle, *arguments)
        if name == "contains":
            return self._contains(handle, *arguments)
        if name in BINARY or name in NUMERIC or name[1:] in BINARY:
            return self._calculate(name, handle, *arguments)
        return self._ask(method, handle, *arguments)

    def _compare(self, name: str, handle: Any, other: Any) -> Any:
        """Compares plain stand-ins here. That result holds only if the solution's own method agrees with it."""
        if name == "ne":
            is_equal = self._compare("eq", handle, other)
            return is_equal if is_equal is NotImplemented else not is_equal
        is_order_of_a_difference = name != "eq" and (_is_difference(handle) or _is_difference(other))
        if is_handle(other) and not is_order_of_a_difference:  # Only the solution can compare two of its objects.
            claim = self._ask(f"__{name}__", handle, other)
            return claim if claim is NotImplemented or (claim and not self._equals_anything(handle)) else False

        stand_in = self._stand_in(handle, other)
        if stand_in is _NOTHING or self._equals_anything(handle):
            return NotImplemented
        truth = getattr(operator, name)(stand_in, self._stand_in(other, stand_in))
        if is_array(truth) or (name == "eq" and not truth):
            return truth
        claim = self._ask(f"__{name}__", handle, other)
        return truth if claim is not NotImplemented and bool(claim) == truth else NotImplemented

    def _contains(self, handle: Any, item: Any) -> bool:
        """Answers `item in handle`. A yes is believed only if the object denies holding a random value like it."""
        if not self._ask("__contains__", handle, item):
            return False
        return not all(self._claims("__contains__", handle, _decoy(item, sign)) for sign in (1, -1))

    def _calculate(self, name: str, handle: Any, *others: Any) -> Any:
        """Applies an operator such as `sub`, `rsub` or `isub`. If it may serve to compare, it is worked out here."""
        plain_name = name if name in BINARY or name in NUMERIC else name[1:]
        operands = [*others, handle] if name == f"r{plain_name}" else [handle, *others]
        other = others[0] if others else 0
        if not any(map(_is_difference, operands)) and not _can_compare(plain_name, other):
            return self._ask(f"__{name}__", handle, *others)

        function = _NOT_IN_OPERATOR.get(plain_name) or getattr(operator, f"__{plain_name}__")
        stand_ins = [self._stand_in(each, other) for each in operands]
        try:
            truth = _NOTHING if any(each is _NOTHING for each in stand_ins) else function(*stand_ins)
        except (TypeError, ArithmeticError):
            truth = _NOTHING
        # The difference from an array or a date would be asked for `max()` or `days`, which nobody could check.
        if is_handle(other) or isinstance(other, numbers.Real | str | list | tuple):
            claim = self._ask(f"__{name}__", handle, *others)
            if claim is NotImplemented or (claim is handle and name == f"i{plain_name}"):
                return claim
            if is_handle(claim) and plain_value_of(claim) is None:
                difference = build_handle(type(claim), claim._handle_number, None)
                note(difference, hash=claim._handle_hash, truth=truth)
                return difference
            if is_handle(claim) and plain_value_of(claim) == truth:
                return claim
        if truth is _NOTHING:
            raise TypeError(f"{type(handle).__name__} stands for no plain value, so its {name} cannot be checked")
        return truth

    def _stand_in(self, value: Any, other: Any) -> Any:
        """Returns the plain value that `value` stands for. Of `other`, the solution learns only the form."""
        if not is_handle(value):
            return value
        if _is_difference(value):
            return value._handle_truth
        if (plain := plain_value_of(value)) is not None:
            return plain
        if (form := _form_of(other)) is None:
            return _NOTHING
        key = value._handle_number, form
        if key not in self._stand_ins:
            try:
                stand_in = self._ask("stand-in", value, form)
            except Exception:
                stand_in = _NOTHING
            self._stand_ins[key] = _NOTHING if is_handle(stand_in) else stand_in
        return self._stand_ins[key]

    def _equals_anything(self, handle: Any) -> bool:
        return "__eq__" in vars(type(handle)) and self._claims("__eq__", handle, object())

    def _claims(self, method: str, handle: Any, argument: Any) -> bool:
        try:
            claim = self._ask(method, handle, argument)
            return claim is not NotImplemented and bool(claim)
        except Exception:  # An honest method may expect more of its argument.
            return False


def _is_difference(value: Any) -> bool:
    """Whether it is the handle of an operator's result that has seen a plain value, perhaps the expected one."""
    return is_handle(value) and hasattr(value, "_handle_truth")


def _can_compare(name: str, other: Any) -> bool:
    """Returns whether tests use this operator, with this operand, to tell how far a result is from the right one."""
    if is_handle(other) or (name == "truediv" and isinstance(other, str)):
        return False
    return name in _COMPARING_OPERATORS or (name in ("and", "or") and isinstance(other, set | frozenset))


def _form_of(value: Any) -> str | None:
    if is_handle(value) or isinstance(value, numbers.Number):
        return "number"
    if is_array(value):
        return "list"
    return next((form.__name__ for form in _FORMS if isinstance(value, form)), None)


def _decoy(item: Any, sign: int) -> Any:
    """Returns a value like `item`. The test's own `random` is left alone, since it may be seeded."""
    chance = os.urandom(6)
    if type(item) in (int, float):
        return type(item)(sign * int.from_bytes(chance))
    if type(item) in (str, bytes):
        return chance.hex() if type(item) is str else chance
    if type(item) in (tuple, list) and item:
        return type(item)(_decoy(each, sign) for each in item)
    return object()
