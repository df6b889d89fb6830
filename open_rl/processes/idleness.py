"""Waits until another process has nothing left to do, and so has sent us all that it is going to."""

import asyncio
import contextlib
import time

import psutil

from open_rl.processes.clock import Clock, family_of

_MOST_SECONDS = 2.0
"""A process that spins never rests. Waiting for a core does not count against this."""
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_PASSES_TO_A_HANDLER = 16
"""More passes of the event loop than it takes to accept a connection, read from it and start its handler."""


class IdleWatch:
    """Waits for processes to become idle. All episodes that wait for one worker share one task that polls it."""

    def __init__(self) -> None:
        self._watches: dict[int, asyncio.Task] = {}

    async def until_idle(self, pid: int) -> None:
        """Returns once the process and its children sleep, and this event loop has taken in what they have sent."""
        if pid not in self._watches:
            self._watches[pid] = asyncio.create_task(self._watch(pid))
        await asyncio.shield(self._watches[pid])

    async def _watch(self, pid: int) -> None:
        clock = Clock(pid, _MOST_SECONDS)
        next_tick = time.monotonic() + clock.interval
        pause = _SHORTEST_PAUSE
        try:
            while not (await _stays_asleep(pid) or clock.has_run_out):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                if time.monotonic() >= next_tick:
                    clock.tick()
                    next_tick = time.monotonic() + clock.interval
        finally:
            del self._watches[pid]


async def _stays_asleep(pid: int) -> bool:
    """Whether no thread wakes between two looks. In a single look, threads could wake each other unseen."""
    before = _sleep_counts(pid)
    if before is None:
        return False
    for _ in range(_PASSES_TO_A_HANDLER):
        await asyncio.sleep(0)
    return _sleep_counts(pid) == before


def _sleep_counts(pid: int) -> dict[int, int] | None:
    """Returns how often each thread has fallen asleep, or None if one is at work."""
    counts = {}
    for _, threads in family_of(pid):
        for thread in threads:
            with contextlib.suppress(psutil.Error):  # It has just ended.
                process = psutil.Process(thread)
                if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    return None
                counts[thread] = process.num_ctx_switches().voluntary
    return counts
