"""The event loop of a shared worker."""

import asyncio
import contextvars
import math
import selectors
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_LONGEST_ROUND = 0.02
_MOST_THREADS = 1024  # The usual few would make one loan's `to_thread` wait for another's.


class _TimingSelector(selectors.DefaultSelector):  # type: ignore[misc, valid-type]
    """Notes when the loop stops waiting, and so begins a round of callbacks."""

    round_began = math.inf
    skipped_seconds = 0.0

    def select(self, timeout: float | None = None) -> Any:
        self.skipped_seconds += max(0.0, time.monotonic() - self.round_began - _LONGEST_ROUND)
        self.round_began = math.inf
        try:
            return super().select(timeout)
        finally:
            self.round_began = time.monotonic()


class SharedLoop(asyncio.SelectorEventLoop):
    """A loop whose clock stands still while code holds it, so that one loan cannot make another's time-outs expire."""

    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called before each step of a task."""
        self._timing = _TimingSelector()
        self._check = check
        super().__init__(self._timing)
        self.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))

    @property
    def held_seconds(self) -> float:
        """How long the present round of callbacks has taken, or 0 while the loop waits."""
        return max(0.0, time.monotonic() - self._timing.round_began)

    def time(self) -> float:
        return min(time.monotonic(), self._timing.round_began + _LONGEST_ROUND) - self._timing.skipped_seconds

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Passes the caller's context on to the loop's own threads, so that a function there belongs to its loan."""
        if executor is None:
            return super().run_in_executor(None, contextvars.copy_context().run, func, *args)
        return super().run_in_executor(executor, func, *args)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_soon(self._check_and_call, callback, args, context=context)

    def _check_and_call(self, callback: Callable, args: tuple) -> None:
        self._check()
        callback(*args)
