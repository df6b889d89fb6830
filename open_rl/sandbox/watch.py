"""Keeps confined processes to their limits.

A process is charged its CPU time, and the time for which it sleeps while nothing of its job wants a core. So a program
that spins or blocks for ever runs out of time, and a busy machine only makes that take longer.
"""

import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

from open_rl.sandbox import limits as bounds
from open_rl.sandbox.limits import Ending, Limits
from open_rl.sandbox.scratch import has_too_many_entries, remove_folder

POLL_SECONDS = 0.01
_STUCK_SECONDS = 600  # Of neither computing nor sleeping, as when somebody has stopped a process.
_ASLEEP_OR_ENDED = (b"S", b"Z", b"X")


class ConfinedProcess:
    """A confined process, as its watcher sees it."""

    def __init__(self, pid: int, limits: Limits) -> None:
        self._pid = pid
        self._limits = limits
        self._exceeded: str | None = None
        try:
            self.pidfd = os.pidfd_open(pid)  # It becomes readable when the process has ended.
        except OSError:
            self.kill()  # Nothing may run unwatched.
            os.waitpid(pid, 0)
            raise
        self.slept = 0.0
        self.ending: Ending | None = None

    def cpu_seconds(self) -> float:
        """Reads the clock that clock_getcpuclockid(3) would name. /proc has this only to a hundredth of a second."""
        return time.clock_gettime((~self._pid << 3) | 2)

    def is_asleep(self) -> bool:
        """Whether all its threads sleep. One that waits for a core or for the disk does not."""
        try:
            threads = [Path(f"/proc/{self._pid}/task/{thread}/stat").read_bytes() for thread in self._threads()]
        except (FileNotFoundError, ProcessLookupError):  # A thread has just ended.
            return False
        return all(stat.rpartition(b")")[2].split()[0] in _ASLEEP_OR_ENDED for stat in threads)

    def enforce_limits(self, is_folder_full: bool) -> None:
        if self._exceeded:
            return
        with contextlib.suppress(PermissionError, ProcessLookupError):  # It has just ended.
            if self.cpu_seconds() + self.slept > self._limits.seconds:
                self._exceeded = "time"
            elif len(self._threads()) > bounds.THREADS:
                self._exceeded = "threads"
            elif is_folder_full or written_bytes(self._pid) > bounds.WRITTEN_BYTES:
                self._exceeded = "disk"
        if self._exceeded:
            self.kill()

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def reap(self) -> None:
        _, status, usage = os.wait4(self._pid, 0)
        os.close(self.pidfd)
        seconds = usage.ru_utime + usage.ru_stime + self.slept
        # Its verdict must not depend on whether we happened to look just before it ended.
        exceeded = self._exceeded or ("time" if seconds > self._limits.seconds else None)
        self.ending = Ending(os.waitstatus_to_exitcode(status), seconds, exceeded)

    def _threads(self) -> list[str]:
        return os.listdir(f"/proc/{self._pid}/task")


class Job:
    """A script, or a solution followed by its tests, and the scratch folder that they share."""

    def __init__(self, report: socket.socket) -> None:
        self.report = report
        """Gets the processes' endings, or the text of an error. The client hangs up on it to have them killed."""
        self.processes: list[ConfinedProcess] = []
        self.scratch: str | None = None
        self.turn: int | None = None
        """Our descriptor of the file that the tests' process has as `limits.TURN`."""
        self._looked_at = self._progressed_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._was_asleep = False

    @property
    def running(self) -> list[ConfinedProcess]:
        return [process for process in self.processes if process.ending is None]

    def watch(self) -> None:
        """Charges the processes their time, and kills any that is beyond a limit."""
        now = time.monotonic()
        if now - self._looked_at < POLL_SECONDS:
            return
        self._count_sleep(now)
        self._looked_at = now
        if now - self._progressed_at > _STUCK_SECONDS:
            raise TimeoutError(f"a program has not been let run for {_STUCK_SECONDS} seconds")
        is_folder_full = self.scratch is not None and has_too_many_entries(self.scratch)
        for process in self.running:
            process.enforce_limits(is_folder_full)

    def finish(self, error: str | None = None) -> None:
        """Kills what still runs, removes the scratch folder, and reports the endings or `error` to the client."""
        for process in self.running:
            process.kill()
            process.reap()
        if self.turn is not None:
            os.close(self.turn)
        if self.scratch:
            remove_folder(self.scratch)
        with self.report, contextlib.suppress(OSError):  # The client may have hung up.
            self.report.send(json.dumps(error or [process.ending for process in self.processes]).encode())

    def _count_sleep(self, now: float) -> None:
        running = self.running
        cpu_before = sum(process.cpu_seconds() for process in running)
        is_asleep = all(process.is_asleep() for process in running)
        cpu_seconds = sum(process.cpu_seconds() for process in running)
        # Two that take turns can each be caught asleep, but then one of them has computed while we looked.
        is_asleep = is_asleep and cpu_seconds == cpu_before
        has_computed = cpu_seconds != self._cpu_seconds
        if is_asleep:
            has_slept_throughout = self._was_asleep and not has_computed
            self._sleeper().slept += now - self._looked_at if has_slept_throughout else POLL_SECONDS
        if is_asleep or has_computed:
            self._progressed_at = now
        self._cpu_seconds = cpu_seconds
        self._was_asleep = is_asleep

    def _sleeper(self) -> ConfinedProcess:
        """Returns the process that the other one waits for."""
        tests_wait = self.turn is not None and os.pread(self.turn, 1, 0) == b"1"
        return self.running[0] if tests_wait else self.running[-1]


def written_bytes(pid: int) -> int:
    """Returns `wchar`, the bytes that the process has passed to `write` and its like."""
    return int(Path(f"/proc/{pid}/io").read_bytes().split()[3])
