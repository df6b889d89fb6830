"""What one process does to its own objects at the other's request, and what of that a test refuses."""

import collections
import copy
import numbers
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from open_rl.sandbox import awaiting
from open_rl.sandbox.classes import TEST_MODULES
from open_rl.sandbox.handles import SPECIAL_METHODS, is_handle
from open_rl.sandbox.values import COMMON_TYPES

# Besides the test's own classes, a solution may use the public attributes of instances from these.
_HARMLESS_MODULES = (
    *("_io", "io", "tempfile", "re", "array", "queue", "_queue", "_thread", "random", "collections"),
    *("asyncio.queues", "asyncio.locks", "xml.etree.ElementTree", "sortedcontainers"),
)
_HARMLESS_TYPES = (types.SimpleNamespace, types.MappingProxyType)
_NAMES = ("__name__", "__qualname__", "__doc__")
_GENERATOR_METHODS = ("send", "throw", "close")
_ONLY_FOR_TESTS = ("stand-in", "derive")
_replaced: dict[tuple[Any, str], Any] = {}


def perform(operation: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
    if operation in _OPERATIONS:
        return _OPERATIONS[operation](*arguments, **keywords)
    if operation not in SPECIAL_METHODS:
        raise ValueError(operation)
    # Calling the method itself lets it answer NotImplemented, upon which the asking side tries the other operand.
    target, *others = arguments
    return getattr(type(target), operation)(target, *others, **keywords)


def runs_no_code(operation: str, arguments: tuple) -> bool:
    """Whether the operation only reads a plain field, so that nobody need look for changes afterwards."""
    if operation != "getattr":
        return False
    target, name = arguments
    is_ordinary = type(target).__getattribute__ is object.__getattribute__ and not hasattr(type(target), name)
    return is_ordinary and name in getattr(target, "__dict__", ())


def may_be_asked_of_a_test(operation: str, arguments: tuple) -> bool:
    """Whether the solution may ask this of the test.

    It may use what it was given, but not go from there to the test's frames, which hold the answers.
    """
    target = arguments[0]
    if operation in _ONLY_FOR_TESTS or is_handle(target):
        return False
    if isinstance(target, type):
        # Each instance brings its class along, and a file's class could open the descriptor of the verdicts.
        is_harmless = target.__module__ in TEST_MODULES or target in COMMON_TYPES.values()
        if not is_harmless and operation not in ("isinstance", "issubclass"):
            return False
    if operation not in ("getattr", "setattr", "delattr"):
        return True

    name = arguments[1]
    if type(name) is not str or name.startswith("_"):
        return operation == "getattr" and type(name) is str and name in _NAMES
    if name in ("format", "format_map") and isinstance(target, str | collections.UserString):
        return False  # "{0.__globals__}" reads any attribute.
    kind = target if isinstance(target, type) else type(target)
    if kind is types.GeneratorType:
        return name in _GENERATOR_METHODS
    if kind.__module__ == "unittest.mock":  # Its own methods, such as `configure_mock`, reach any attribute.
        return not hasattr(sys.modules["unittest.mock"].MagicMock, name)
    if target is kind:
        return kind.__module__ in TEST_MODULES and not hasattr(type, name)
    modules = (kind.__module__, kind.__module__.partition(".")[0])
    return kind in _HARMLESS_TYPES or any(module in (*TEST_MODULES, *_HARMLESS_MODULES) for module in modules)


def _get_attribute(target: Any, name: str) -> Any:
    if name == "__dict__" and isinstance(target, types.ModuleType):  # `mock.patch` asks, and can do without.
        raise AttributeError(name)
    return getattr(target, name)


def _set_attribute(target: Any, name: str, value: Any) -> None:
    if isinstance(target, type | types.ModuleType) and name in vars(target):
        _replaced.setdefault((target, name), vars(target)[name])
    setattr(target, name, value)


def _delete_attribute(target: Any, name: str) -> None:
    """Deletes an attribute, or restores the one that `_set_attribute` has replaced in a class or a module.

    `mock.patch` cannot see into their `__dict__`, so it undoes a patch by deleting its name.
    """
    if isinstance(target, type | types.ModuleType) and (target, name) in _replaced:
        setattr(target, name, _replaced.pop((target, name)))
    else:
        delattr(target, name)


def _stand_in(target: Any, form: str) -> Any:
    """Returns the plain value, of that form, which the object says it is."""
    kind = type(target)
    fields = list(getattr(target, "__dict__", {}).values())
    if form == "number":
        for method in ("__float__", "__index__", "__int__", "__complex__"):
            if hasattr(kind, method):
                return getattr(kind, method)(target)
        return next(field for field in fields if isinstance(field, numbers.Number))
    if form == "str":
        return str(target)
    if form == "dict":
        return dict(target)
    if hasattr(kind, "__next__"):  # Looking would use it up.
        raise TypeError(kind)
    return COMMON_TYPES[form](target if hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") else fields)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getattr": _get_attribute,
    "setattr": _set_attribute,
    "delattr": _delete_attribute,
    "isinstance": lambda kind, value: isinstance(value, kind),
    "issubclass": lambda kind, other: issubclass(other, kind),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "derive": lambda name, bases, members: types.new_class(name, bases, exec_body=lambda body: body.update(members)),
    "stand-in": _stand_in,
    "start": awaiting.start,
    "advance": awaiting.advance,
    "cancel": awaiting.cancel,
    # These are also asked of classes, which may lack the method.
    "__call__": operator.call,
    "__iter__": iter,
    "__len__": len,
    "__getitem__": operator.getitem,
}
