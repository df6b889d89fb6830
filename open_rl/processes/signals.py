"""The signals that ask a run to save and stop."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

_before: list[dict[signal.Signals, Any]] = []
"""The handlers that each open `handling_stop_signals` has replaced."""


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Ctrl-C, SIGTERM, and the SIGHUP of a terminal that closes, unless `nohup` has that ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    _before.append({number: signal.signal(number, handler) for number in numbers})
    try:
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    for number, handler in _before.pop().items() if _before else ():
        signal.signal(number, handler)


def _forget_handlers() -> None:
    """A child that user code forks must die of SIGTERM: `multiprocessing.Pool` waits for that."""
    while _before:
        _restore_handlers()


os.register_at_fork(after_in_child=_forget_handlers)
