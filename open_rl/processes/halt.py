"""Ends a run in order: on a signal or a failure, waits are cut short, the state is saved, and then it raises."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from olmo_core.distributed.utils import all_gather_object

from open_rl.errors import Failure, InputError, Stopped
from open_rl.processes.signals import handling_stop_signals


class Interrupted(Exception):
    """Unwinds a wait for samples, or a step between two of its updates, because the run is halting."""


class Halt:
    """Holds the reason to stop, until every rank has agreed on it."""

    def __init__(self) -> None:
        self.cause: Failure | None = None
        self.agreed = False
        """Whether every rank knows of the halt. Only then may they leave the loop."""
        self.has_state_to_save = False
        self.is_abandoned = False
        """Whether the user has asked for an end without saving."""
        self._is_interruptible = False
        self._interrupts = 0

    def request(self, cause: Failure) -> None:
        self.cause = self.cause or cause

    def agree(self) -> bool:
        """Whether any rank wants to halt. Every rank must call this at the same point."""
        if causes := [cause for cause in all_gather_object(self.cause) if cause is not None]:
            self.cause = causes[0]
            self.agreed = True
        return self.agreed

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Requests a halt, or raises at once if there is nothing to save.

        A second Ctrl-C breaks into a user's callback, and the run still saves. A third breaks into anything.
        """
        is_ctrl_c = number == signal.SIGINT
        if is_ctrl_c:
            self._interrupts += 1
        is_insistent = is_ctrl_c and self._interrupts >= (2 if self._is_interruptible else 3)
        if is_insistent and not self._is_interruptible:
            self.is_abandoned = True
        if is_insistent or not self.has_state_to_save:
            raise Stopped(number)
        self.request(Stopped(number))
        if is_ctrl_c and self._interrupts == 2:
            with contextlib.suppress(OSError):  # Not `print`, which this handler may have interrupted.
                os.write(2, b"\nThe run is about to save. One more Ctrl-C ends it without that.\n")

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks the user's code, into which a second Ctrl-C may break."""
        before = self._is_interruptible
        self._is_interruptible = True
        try:
            yield
        finally:
            self._is_interruptible = before

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise InputError("Call fit() on the main thread: OLMo-core's Trainer installs signal handlers.")
        with handling_stop_signals(self.on_signal):
            yield
