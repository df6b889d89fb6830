"""Ends a run in order: on a signal or a failure, waits are cut short, the state is saved, and then it raises."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from olmo_core.distributed.utils import all_gather_object

from open_rl.errors import Failure, InputError, Stopped


class Interrupted(Exception):
    """Unwinds a wait for samples because the run is halting."""


class Halt:
    def __init__(self) -> None:
        self.cause: Failure | None = None
        self.agreed = False
        """Whether every rank knows of the halt. Only then may they leave the loop."""
        self.has_state_to_save = False

    def request(self, cause: Failure) -> None:
        self.cause = self.cause or cause

    def agree(self) -> bool:
        """Whether any rank wants to halt. Every rank must call this at the same point."""
        if causes := [cause for cause in all_gather_object(self.cause) if cause is not None]:
            self.cause, self.agreed = causes[0], True
        return self.agreed

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.has_state_to_save:
            raise Stopped(number)
        self.request(Stopped(number))

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise InputError("Call fit() on the main thread: OLMo-core's Trainer installs signal handlers.")
        previous = {number: signal.signal(number, self.on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
