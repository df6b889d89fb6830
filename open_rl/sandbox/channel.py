"""The two ends of the line between a test's process and a solution's.

They take turns. One asks, and while it waits for the answer it serves the other's requests, such as to call a lambda.
"""

import io
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from open_rl.sandbox.awaiting import wait_for
from open_rl.sandbox.classes import is_from_a_test_runner
from open_rl.sandbox.comparisons import Referee
from open_rl.sandbox.limits import CHANNEL, TURN
from open_rl.sandbox.operations import may_be_asked_of_a_test, perform, runs_no_code
from open_rl.sandbox.reading import TestProgram
from open_rl.sandbox.values import Codec

# A test may patch these in their modules.
_dumps, _loads, _exit, _pwrite = json.dumps, json.loads, os._exit, os.pwrite


def _check_form(kind: str, value: Any) -> None:
    is_a_request = type(value) is tuple and list(map(type, value)) == [str, tuple, tuple]
    if (kind == "ask" and not is_a_request) or (kind == "raise" and not issubclass(type(value), BaseException)):
        raise TypeError(kind)


def _give_up() -> NoReturn:
    """Exits, once the other end has gone or talks nonsense. An exception could be caught by a test, and so pass it."""
    _exit(1)


class Peer:
    """What the two ends have in common."""

    is_test: bool

    def __init__(self) -> None:
        self._reader = open(CHANNEL, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(CHANNEL, "wb", closefd=False)  # noqa: SIM115
        self._lock = threading.RLock()
        self._is_in_a_message = False
        self._depth = 0
        """How many of the other's requests we are in the middle of."""
        self.codec = Codec(self)

    def apply(self, method: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Runs a special method of a handle."""
        if method == "__await__":
            return wait_for(self, target).__await__()
        if method in ("__exit__", "__aexit__"):
            arguments = (*arguments[:2], None)  # A traceback leads to frames.
        return self.ask(method, target, *arguments, **keywords)

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Has the other process perform an operation, and returns its result or raises its exception."""
        with self._lock:
            if self._is_in_a_message:  # A dict that is being filled compares two keys whose hashes are the same.
                if operation == "__eq__":
                    return NotImplemented
                raise RuntimeError("the other process cannot be asked in the middle of a message")
            self._send("ask", (operation, arguments, tuple(keywords.items())), self._where_to_look([]))
            return self._wait()

    def _wait(self) -> Any:
        """Serves the other's requests until an answer comes. Returns its value, or raises its exception."""
        while True:
            kind, value = self._receive()
            if kind == "raise":
                raise value
            if kind != "ask":
                return value
            operation, arguments, keywords = value
            may_have_changed = self._where_to_look([arguments, keywords])
            self._depth += 1
            try:
                if runs_no_code(operation, arguments):
                    may_have_changed = []
                kind, value = "value", self._perform(operation, arguments, dict(keywords))
            except BaseException as error:
                kind, value = "raise", error
            finally:
                self._depth -= 1
            self._send(kind, value, may_have_changed)
            del value, arguments, keywords, may_have_changed  # So that it shows which twins are still in use.

    def _where_to_look(self, passed: list[Any]) -> list[Any] | None:
        """Returns the values in which to look for changes, or None for all twins.

        A callback may be called for each item of a long list, so it looks only in what it is passed.
        """
        is_callback = self._depth > 0 or (self.is_test and bool(passed))
        return passed if is_callback and not self.codec.twins.are_few() else None

    def _send(self, kind: str, value: Any, may_have_changed: list[Any] | None) -> None:
        try:
            self._is_in_a_message = True
            line = _dumps([kind, self._write_news(), self.codec.write(value, may_have_changed)])
            self._is_in_a_message = False
            self._note_turn(is_theirs=True)
            self._writer.write(line.encode() + b"\n")
            self._writer.flush()
        except BaseException:
            _give_up()

    def _receive(self) -> tuple[str, Any]:
        try:
            line = self._reader.readline()
            self._note_turn(is_theirs=False)
            kind, news, message = _loads(line.decode())
            self._read_news(news)
            self._is_in_a_message = True
            value = self.codec.read(message)
            self._is_in_a_message = False
            _check_form(kind, value)
            return kind, value
        except BaseException:
            _give_up()

    def _note_turn(self, is_theirs: bool) -> None:
        """Tells the watcher whose time it is if both processes sleep."""

    def _perform(self, operation: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _write_news(self) -> Any:
        """Returns what goes along with a message, besides its value."""
        raise NotImplementedError

    def _read_news(self, news: Any) -> None:
        raise NotImplementedError


class SolutionPeer(Peer):
    """The solution's end. It passes on what the solution prints, which a test may capture."""

    is_test = False

    def __init__(self, services: dict[str, Callable[..., Any]]) -> None:
        """`services` are further operations that the test may ask for."""
        super().__init__()
        self._services = services
        self._printed = sys.stdout, sys.stderr = io.StringIO(), io.StringIO()

    def serve(self) -> None:
        with self._lock:
            self._wait()

    def _perform(self, operation: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
        self._lock.release()  # The solution's other threads may call the test's functions meanwhile.
        try:
            if operation in self._services:
                return self._services[operation](*arguments)
            return perform(operation, arguments, keywords)
        finally:
            self._lock.acquire()

    def _write_news(self) -> Any:
        texts = [stream.getvalue() for stream in self._printed]
        for stream in self._printed:
            stream.seek(0)
            stream.truncate()
        return texts

    def _read_news(self, news: Any) -> None:
        is_new_test, forgotten = news
        if is_new_test:
            self.codec = Codec(self)
        for number in forgotten:
            self.codec.twins.forget(number)


class TestPeer(Peer):
    """The test's end. It keeps the solution from deciding a comparison, or steering the test by an exception."""

    is_test = True

    def begin(self, program: TestProgram) -> None:
        """Has both ends forget the test before."""
        self.codec = Codec(self)
        self.codec.record_names = program.record_names
        self.before_request: Callable[[], None] = lambda: None
        self.errors = 0
        """How often a call of the solution has raised."""
        self._program = program
        self._referee = Referee(self._ask)
        self._is_new_test = True
        self._may_forget = False

    def apply(self, method: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if method in ("__exit__", "__aexit__"):
            return self._leave(method, target, *arguments)
        if keywords or method in ("__call__", "__await__", "__next__", "__setitem__", "__delitem__"):
            return super().apply(method, target, *arguments, **keywords)
        if self._is_in_a_message:
            return super().apply(method, target, *arguments)
        return self._referee.apply(method, target, *arguments)

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        if operation != "getattr":
            self._referee.forget()
        return self._ask(operation, *arguments, **keywords)

    def _ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if not self._depth and not self._is_in_a_message:
                self.before_request()
                self._may_forget = operation != "advance"  # An awaited call still works on its arguments.
            try:
                return super().ask(operation, *arguments, **keywords)
            except BaseException as error:
                if operation == "__call__":
                    self.errors += 1
                if self._could_steer(error, operation):
                    raise RuntimeError(f"the solution raised {type(error).__name__}") from None
                raise

    def _could_steer(self, error: BaseException, operation: str) -> bool:
        """Whether the solution's exception could change the test's course, rather than fail it.

        SystemExit would end a test as passed, and StopIteration its loop over `map`, unless it expects them.
        """
        if is_from_a_test_runner(type(error)):
            return True
        if isinstance(error, StopIteration):
            return operation != "__next__" and "StopIteration" not in self._program.source
        if isinstance(error, SystemExit):
            vars(error)["_is_the_solutions"] = True
        return not isinstance(error, Exception) and type(error).__name__ not in self._program.source

    def _leave(self, method: str, target: Any, kind: Any, error: Any, traceback: Any) -> Any:
        """Leaves a `with` of the solution's, which may swallow an exception unless that would skip a check."""
        may_swallow = error is not None and self._program.may_be_swallowed(error, traceback)
        result = super().apply(method, target, kind, error, traceback)
        if method == "__exit__":
            return may_swallow and result

        async def leave() -> Any:
            return await result and may_swallow

        return leave()

    def _perform(self, operation: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
        if not may_be_asked_of_a_test(operation, arguments):
            raise AttributeError("this is the test's own")
        return perform(operation, arguments, keywords)

    def _note_turn(self, is_theirs: bool) -> None:
        _pwrite(TURN, b"1" if is_theirs else b"0", 0)

    def _write_news(self) -> Any:
        news = [self._is_new_test, self.codec.twins.forget_unneeded() if self._may_forget else []]
        self._is_new_test = self._may_forget = False
        return news

    def _read_news(self, news: Any) -> None:
        for stream, text in zip((sys.stdout, sys.stderr), news, strict=True):
            if text:
                stream.write(text)
