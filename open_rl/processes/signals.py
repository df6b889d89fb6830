"""The signals that ask a run to save and stop."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

_replaced_handlers: list[dict[signal.Signals, Any]] = []
"""The handlers that each open `handling_stop_signals` has replaced."""


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Installs `handler` for Ctrl-C, SIGTERM, and the SIGHUP of a terminal that closes, unless `nohup` ignores that."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    _replaced_handlers.append({number: signal.signal(number, handler) for number in numbers})
    try:
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    if not _replaced_handlers:  # A fork has restored them all already.
        return
    for number, handler in _replaced_handlers.pop().items():
        signal.signal(number, handler)


def _forget_handlers() -> None:
    """Restores the first handlers in a fork, which must die of SIGTERM: `multiprocessing.Pool` waits for that."""
    while _replaced_handlers:
        _restore_handlers()


os.register_at_fork(after_in_child=_forget_handlers)
