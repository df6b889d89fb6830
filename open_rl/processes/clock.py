"""A time limit for another process, against which waiting for a core does not count."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from open_rl.processes.suspects import Suspect

_TICKS_PER_LIMIT = 20
_SHORTEST_INTERVAL = 0.005
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Clock:
    """Counts the time that a process and its children spend computing or asleep.

    Its owner calls `tick` every `interval` seconds. If any of their threads wants a core at that moment, the interval
    costs only the processor time that they got in it. Otherwise they are asleep, and it costs its full length. So
    code that spins or sleeps for ever runs out of time, and a busy machine only makes that take longer.
    """

    def __init__(self, pid: int, limit: float) -> None:
        self._pid = pid
        self._limit = limit
        self.interval = max(limit / _TICKS_PER_LIMIT, _SHORTEST_INTERVAL)
        self.restart()

    def restart(self) -> None:
        """Sets the counted time to 0. It reads nothing from the system, since most calls end before a first tick."""
        self.cpu_seconds = 0.0
        """How much of the counted time was spent computing."""
        self._counted = 0.0
        self._last_look: tuple[float, float] | None = None

    @property
    def has_run_out(self) -> bool:
        return self._counted >= self._limit

    @property
    def suspect(self) -> Suspect:
        """Whom its running out points at. A process that has mostly slept may have been waiting for a service."""
        return Suspect.MODEL if self.cpu_seconds >= self._limit / 2 else Suspect.PROBABLY_MODEL

    def tick(self) -> None:
        now = time.monotonic()
        cpu_total, wants_a_core = _look_at(self._pid)
        computed = 0.0
        if self._last_look:
            then, cpu_then = self._last_look
            computed = min(max(cpu_total - cpu_then, 0.0), now - then)  # Several cores at once count as one.
        self._last_look = now, cpu_total
        self.cpu_seconds += computed
        # Not `now - then`: if this tick is late, it is we who were held up, perhaps with the answer waiting for us.
        self._counted += computed if wants_a_core else self.interval


def _look_at(pid: int) -> tuple[float, bool]:
    """Returns the processor time of a process and its descendants, and whether any of their threads can run."""
    cpu_seconds = 0.0
    wants_a_core = False
    for process, threads in family_of(pid):
        with contextlib.suppress(psutil.Error):
            cpu_seconds += sum(process.cpu_times()[:4])  # With that of its children that have ended.
        wants_a_core = wants_a_core or any(map(_can_run, threads))
    return cpu_seconds, wants_a_core


def family_of(pid: int) -> list[tuple[psutil.Process, list[int]]]:
    """Returns a process and its descendants, each with the ids of its threads."""
    family = []
    pids = [pid]
    for member in pids:  # The list grows as children are found.
        with contextlib.suppress(psutil.Error, OSError):  # It has just ended.
            process = psutil.Process(member)
            threads = [int(name) for name in os.listdir(f"/proc/{member}/task")] if psutil.LINUX else [member]
            family.append((process, threads))
            pids += _children(process, threads)
    return family


def _can_run(thread: int) -> bool:
    try:
        return psutil.Process(thread).status() == psutil.STATUS_RUNNING
    except psutil.Error:
        return False


def _children(process: psutil.Process, threads: list[int]) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return [child.pid for child in process.children()]  # This reads every process of the machine.
    children = []
    for thread in threads:
        children += Path(f"/proc/{process.pid}/task/{thread}/children").read_text().split()
    return [int(child) for child in children]
