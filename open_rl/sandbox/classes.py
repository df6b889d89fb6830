"""The two kinds of class whose instances cross as copies: exceptions, and records such as a linked list's nodes."""

import builtins
import contextlib
import sys
from typing import Any

from open_rl.sandbox.handles import SPECIAL_METHODS, forwarding

SOLUTION_MODULE = "solution"
PYTEST_MODULE = "test_solution"
TEST_MODULES = ("__main__", PYTEST_MODULE)
# Their exceptions skip a test or end the run.
_RUNNERS = ("_pytest", "pytest", "unittest", "bdb")


def is_from_a_test_runner(kind: type) -> bool:
    return any(str(each.__module__).partition(".")[0] in _RUNNERS for each in kind.__mro__)


def build_exception_class(name: str, module: str, bases: list[type]) -> type:
    """Returns this process's own class where both have it, such as `json.JSONDecodeError`, or else a new one."""
    if module not in (SOLUTION_MODULE, *TEST_MODULES):
        known = vars(sys.modules.get(module, builtins)).get(name)
        if isinstance(known, type) and issubclass(known, BaseException) and not is_from_a_test_runner(known):
            return known
    if not bases or not all(issubclass(base, BaseException) for base in bases):
        raise TypeError(bases)
    return type(name, tuple(bases), {"__module__": SOLUTION_MODULE, "__str__": _text_that_came_with_it})


def describe_exception(error: BaseException) -> tuple[tuple, tuple, str]:
    """Returns its arguments, its public attributes and its text."""
    # An OSError keeps its file's name apart from `args`.
    arguments = error.__reduce__()[1] if type(error).__module__ == "builtins" else error.args
    attributes = tuple((name, value) for name, value in vars(error).items() if not name.startswith("_"))
    return tuple(arguments), attributes, str(error)


def build_exception(kind: Any, arguments: tuple, attributes: tuple, text: str) -> BaseException:
    if not issubclass(kind, BaseException):
        raise TypeError(kind)
    error = kind.__new__(kind, *arguments)
    error.args = arguments
    # A class's own `__init__` may want other arguments than it has passed on.
    built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    with contextlib.suppress(TypeError):
        built_in.__init__(error, *arguments)
    vars(error).update(attributes, _text=str(text))
    return error


def _text_that_came_with_it(error: BaseException) -> str:
    return vars(error).get("_text") or BaseException.__str__(error)


def is_record(value: Any) -> bool:
    """Whether it has only public fields, and no methods but special ones. What hides something stays where it is."""
    kind = type(value)
    if kind.__bases__ != (object,) or "__slots__" in vars(kind) or vars(kind).get("__hash__"):
        return False
    fields = vars(value)
    has_only_fields = all(name in fields for name in vars(kind) if not name.startswith("__"))
    return has_only_fields and not any(name.startswith("_") for name in fields)


def special_methods_of(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if name in SPECIAL_METHODS and member is not None]


def build_record_class(peer: Any, name: str, special_methods: list[str]) -> type:
    """Returns the class that a test's record has in the solution: the solution's own of that name, if it has one."""
    own = vars(sys.modules.get(SOLUTION_MODULE, builtins)).get(name)
    if type(own) is not type or own.__new__ is not object.__new__ or "__slots__" in vars(own):
        own = type(name, (), {})
    missing = {method: forwarding(peer, method) for method in special_methods if method not in vars(own)}
    return type(name, (own,), missing) if missing else own
