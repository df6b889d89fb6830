"""Keeps the two copies of a list, dict, set, array or record alike, so that they behave as one object.

Each side remembers what a copy held when the two last agreed, and its next message carries those that have changed.
"""

import collections
import contextlib
import itertools
import json
import operator
import sys
from collections.abc import Iterator
from typing import Any

CONTAINERS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(list, dict, set, bytearray),
        *(collections.deque, collections.Counter, collections.OrderedDict, collections.defaultdict),
    )
}
Content = list[Any] | bytes | str
_ROWS_OF_A_TABLE = 500
_CELLS = {type(None), bool, int, float, str}
# Work is measured in items that are looked at.
_WORK_OF_A_TWIN = 30
_CHEAP_WORK = 2000
_MOST_IDLE_WORK = 2_000_000  # About a twentieth of a second.


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array. NumPy's own subclasses, such as `matrix`, cross as plain arrays."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray) and type(value).__module__.startswith("numpy")


def content_of(value: Any) -> Content:
    """Returns what it holds directly. Of a mapping or a record, that is the keys followed by the values.

    A long list of plain rows, such as a graph's edges, becomes JSON text. A twin for each row would take too long.
    """
    if type(value) is list and len(value) >= _ROWS_OF_A_TABLE and _is_a_table(value):
        with contextlib.suppress(ValueError):  # A number has too many digits.
            return json.dumps(value, check_circular=False)
    if isinstance(value, list | set | collections.deque):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, bytearray):
        return bytes(value)
    if is_array(value):
        return list(value.flat) if value.dtype.hasobject else value.tobytes()
    return content_of(vars(value))


def _is_a_table(rows: list[Any]) -> bool:
    if type(rows[0]) is not list or set(map(type, rows)) != {list}:
        return False
    return set(map(type, itertools.chain.from_iterable(rows))) <= _CELLS and len(set(map(id, rows))) == len(rows)


def refill(value: Any, content: Any) -> None:
    """Makes it hold `content`, in the form that `content_of` gives."""
    if isinstance(value, list | bytearray):
        value[:] = json.loads(content) if isinstance(content, str) else content
    elif isinstance(value, set):
        value.clear()
        value.update(content)
    elif isinstance(value, collections.deque):
        value.clear()
        value.extend(content)
    elif isinstance(value, dict):
        value.clear()
        half = len(content) // 2
        for key, item in zip(content[:half], content[half:], strict=True):
            value[key] = item
    elif not is_array(value):
        refill(vars(value), content)
    elif value.dtype.hasobject:
        for index, item in enumerate(content):
            value.flat[index] = item
    elif content:
        value[...] = sys.modules["numpy"].frombuffer(content, value.dtype).reshape(value.shape)


class Twin:
    """This side's copy of a value that both processes have."""

    __slots__ = ("agreed", "number", "used_at", "value")

    def __init__(self, number: int, value: Any) -> None:
        self.number = number
        self.value = value
        self.agreed: Content | None = None
        """Its content as the other side knows it."""
        self.used_at = 0

    @property
    def work(self) -> int:
        """What it costs to look for a change in it."""
        if isinstance(self.agreed, bytes):  # Comparing 100 bytes takes about as long as one item.
            return _WORK_OF_A_TWIN + len(self.agreed) // 100
        return _WORK_OF_A_TWIN + len(self.agreed or ())

    def has_changed(self) -> bool:
        return self.differs_from(content_of(self.value))

    def differs_from(self, content: Content) -> bool:
        """Whether `content` is not the agreed one. Items go by identity: `==` may run a program, and 1 == True."""
        if self.agreed is None or len(content) != len(self.agreed):
            return True
        if type(content) is list and type(self.agreed) is list:
            return any(map(operator.is_not, content, self.agreed))
        return content != self.agreed


class Twins:
    """All of one side's copies. Only the test's side decides which to forget, and tells the other."""

    def __init__(self, is_test: bool) -> None:
        self._by_number: dict[int, Twin] = {}
        self._by_identity: dict[int, Twin] = {}
        self._last_number = 1 if is_test else 0  # One side counts in odd numbers, and the other in even ones.
        self._idle_work = 0
        self.requests = 0

    def __getitem__(self, number: int) -> Twin:
        return self._by_number[number]

    def __contains__(self, number: int) -> bool:
        return number in self._by_number

    def find(self, value: Any) -> Twin | None:
        return self._by_identity.get(id(value))

    def add(self, value: Any, number: int | None = None) -> Twin:
        if number is None:
            number = self._last_number = self._last_number + 2
        twin = self._by_number[number] = self._by_identity[id(value)] = Twin(number, value)
        return twin

    def are_few(self) -> bool:
        twins = self._by_number.values()
        return len(twins) * _WORK_OF_A_TWIN <= _CHEAP_WORK and sum(twin.work for twin in twins) <= _CHEAP_WORK

    def changed(self) -> Iterator[Twin]:
        return (twin for twin in list(self._by_number.values()) if twin.has_changed())

    def forget(self, number: int) -> None:
        twin = self._by_number.pop(number)
        del self._by_identity[id(twin.value)]

    def forget_unneeded(self) -> list[int]:
        """Forgets those that the test has dropped, and large ones that are only being looked through in vain.

        Otherwise each of ten thousand small calls would pay for one large argument before them.
        """
        self.requests += 1
        forgotten = []
        for number in list(self._by_number):
            twin = self._by_number[number]
            is_dropped = sys.getrefcount(twin.value) <= 2  # Its twin's reference, and this call's.
            if is_dropped and not twin.has_changed():  # After `tree.children.append(node)`, the change is still to go.
                self.forget(number)
                forgotten.append(number)
        if self.are_few():
            return forgotten

        idle = [twin for twin in self._by_number.values() if self.requests - twin.used_at > 2]
        work = sum(twin.work for twin in idle)
        self._idle_work += work
        if self._idle_work > _MOST_IDLE_WORK:
            self._idle_work = 0
            idle.sort(key=lambda twin: twin.work)
            while work > _CHEAP_WORK / 2:
                largest = idle.pop()
                work -= largest.work
                if not largest.has_changed():
                    self.forget(largest.number)
                    forgotten.append(largest.number)
        return forgotten
