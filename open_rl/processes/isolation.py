"""Keeps the loans of a shared worker out of each other's way, in what a process has only one of.

Each loan gets its own `random` and `numpy.random`. What cannot be divided is watched, and a change is a breach.
"""

import contextvars
import copy
import pickle
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from open_rl.processes.outside_state import Container

_PROCESS_WIDE_EVENTS = frozenset({"os.chdir", "os.putenv", "os.unsetenv"})

_generators: contextvars.ContextVar[dict[type, Any]] = contextvars.ContextVar("generators")


class Isolation:
    """Gives each loan its own generators, and calls `on_breach` if one changes what they all share.

    Building it changes this process for good, so only a shared worker does.
    """

    def __init__(self, containers: list[Container], on_breach: Callable[[], None]) -> None:
        self._on_breach = on_breach
        self._containers = containers
        self._copies = [copy.copy(each) for each in containers]  # Those inside another are listed too.
        modules: dict[type, ModuleType] = {random.Random: random}
        self._state_readers: list[Callable[[], Any]] = [random.getstate]
        if numpy := sys.modules.get("numpy"):
            modules[numpy.random.RandomState] = numpy.random
            self._state_readers.append(numpy.random.get_state)
        self._kinds = list(modules)
        _route_to_own_generators(modules)
        self._global_states = self._read_global_states()
        sys.addaudithook(self._audit)

    def new_context(self) -> contextvars.Context:
        """Returns the context for all of one loan's tasks."""
        context = contextvars.copy_context()
        context.run(_generators.set, {kind: kind() for kind in self._kinds})
        return context

    def check_generators(self) -> None:
        """Reports a draw from the process's own generators, such as by a plain thread, since it would not repeat."""
        if self._read_global_states() != self._global_states:
            self._on_breach()

    def check_containers(self) -> None:
        """Reports a change to a list, dict or set that passed for a constant, before another loan can see it."""
        try:
            is_unchanged = self._containers == self._copies
        except Exception:  # A new item, such as an array, may refuse to be compared.
            is_unchanged = False
        if not is_unchanged:
            self._on_breach()

    def _read_global_states(self) -> bytes:
        return pickle.dumps([read() for read in self._state_readers])

    def _audit(self, event: str, arguments: tuple) -> None:
        if event in _PROCESS_WIDE_EVENTS:
            self._on_breach()


class _Routed:
    """Stands in for a function such as `random.choice`, and calls that method of the running loan's generator."""

    def __init__(self, kind: type, name: str, original: Callable) -> None:
        self._kind = kind
        self.__name__ = name
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generators = _generators.get(None)
        function = getattr(generators[self._kind], self.__name__) if generators else self._original
        return function(*args, **kwargs)


def _route_to_own_generators(modules: dict[type, ModuleType]) -> None:
    """Replaces the modules' functions in every module, since `from random import choice` has made copies."""
    stand_ins = {}
    for kind, module in modules.items():
        for name in module.__all__:
            if hasattr(kind, name):
                original = getattr(module, name)
                stand_ins[id(original)] = _Routed(kind, name, original)
    for module in list(sys.modules.values()):
        variables = getattr(module, "__dict__", {})
        if isinstance(variables, dict):
            for name, value in list(variables.items()):
                if id(value) in stand_ins:
                    variables[name] = stand_ins[id(value)]
