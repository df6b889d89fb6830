"""Builds an environment for each episode, also from a class that counts on TRL's way of building them.

TRL builds one instance for each episode that is under way, all in one process, and keeps them for the whole run. So
its classes need no `close`, and some take the next server's address from an iterator in the class.
"""

import copy
import gc
import operator
from collections.abc import Callable
from typing import Any

import psutil

_LIST_ITERATORS: tuple[Any, ...] = (type(iter([])), type(iter(())))


class Builder:
    """Builds instances with one factory.

    If the constructor takes, say, a server's address from an iterator in its class, each episode under way has a
    number of its own, its place. The episode in place N gets the iterator's Nth item.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._class = getattr(factory, "func", factory)  # Looks through `functools.partial`.
        attributes = {name: getattr(self._class, name, None) for name in dir(self._class)}
        self._items = {
            name: list(copy.copy(value)) for name, value in attributes.items() if isinstance(value, _LIST_ITERATORS)
        }

    def build(self, place: int | None) -> Any:
        if place is not None:
            for name, items in self._items.items():
                setattr(self._class, name, iter(items[place:]))
        return self._factory()

    def most_places(self) -> int | None:
        """Returns how many instances there can be at one time, or None for any number.

        Call this after building one instance, which shows what iterators the constructor draws from.
        """
        drawn_from = [
            items
            for name, items in self._items.items()
            if operator.length_hint(getattr(self._class, name)) < len(items)
        ]
        return min(map(len, drawn_from), default=None)


class ConnectionWatch:
    """Notices an instance that leaves a client's connection open. Only its process's end frees that session."""

    def __init__(self) -> None:
        """Build it before the instance."""
        self._open_before = psutil.Process().num_fds()

    def has_leaked(self) -> bool:
        """Call this once nothing refers to the instance any more."""
        if psutil.Process().num_fds() <= self._open_before:
            return False
        gc.collect()
        return psutil.Process().num_fds() > self._open_before


def holds_a_client(environment: Any) -> bool:
    """Whether any of its attributes has a `close` method."""
    return any(callable(getattr(type(value), "close", None)) for value in getattr(environment, "__dict__", {}).values())
