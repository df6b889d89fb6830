"""Where rewards run: in worker processes, of which more start under load, or else in a thread."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Protocol

import psutil

from open_rl.data.columns import Example
from open_rl.errors import RunError, first_line
from open_rl.processes.messages import HostOptions
from open_rl.processes.pool import CannotBeSent, WorkerFailed, WorkerPool
from open_rl.rewards.answer import Answer
from open_rl.rewards.loaded import FunctionInfo, RewardName, RewardRecipe
from open_rl.rewards.outcome import Outcome

log = logging.getLogger(__name__)

_MOST_WORKERS = 64
_SECONDS_BEFORE_GROWING = 0.05
_WAITING_SHARE = 0.2  # A reward that computes for less of its time than this mostly waits, and needs no core.


class RewardWorkers(Protocol):
    functions: list[FunctionInfo]

    async def score(
        self, reward: RewardName, example: Example, answers: list[Answer], is_second_try: bool
    ) -> list[Outcome]:
        """Calls the reward once. A failure of the call is the outcome of every answer."""

    def close(self) -> None: ...


def start_workers(recipe: RewardRecipe, timeout: float | None, most_workers: int | None) -> RewardWorkers:
    """Starts the workers for a recipe's rewards.

    `timeout` is for one sample. With `most_workers` None their number follows the load, and 0 asks for a thread.
    """
    if most_workers != 0:
        try:
            return InProcesses(recipe, timeout, most_workers)
        except CannotBeSent as error:
            log.warning(
                "The reward cannot be sent to worker processes (%s), so it runs in a thread, with no time limit.",
                first_line(error),
            )
    return InAThread(recipe)


class InProcesses:
    """Runs rewards in worker processes. It starts with one, and doubles them while calls queue."""

    def __init__(self, recipe: RewardRecipe, timeout: float | None, most_workers: int | None) -> None:
        self._pool = WorkerPool(recipe, recipe.functions, HostOptions())
        self.functions: list[FunctionInfo] = self._pool.description
        self._timeout = timeout
        self._most_workers = most_workers
        self._size = 1
        self._loop: asyncio.AbstractEventLoop | None = None
        self._free = asyncio.Semaphore(self._size)
        self._queued = 0
        self._growing: asyncio.Task | None = None
        self._cpu_share: float | None = None
        """The largest share of a call's time that was spent computing."""
        self._slowest_sample = 0.0

    def close(self) -> None:
        self._pool.close()

    async def score(
        self, reward: RewardName, example: Example, answers: list[Answer], is_second_try: bool
    ) -> list[Outcome]:
        try:
            async with self._free_worker(), self._pool.lend() as worker:
                seconds = self._seconds_for(len(answers), is_second_try)
                started = time.monotonic()
                outcomes, cpu_seconds = await worker.ask(
                    "score_in_own_process", reward, example, answers, seconds=seconds
                )
        except WorkerFailed as error:
            return [_as_outcome(error)] * len(answers)
        elapsed = time.monotonic() - started
        self._slowest_sample = max(self._slowest_sample, elapsed / len(answers))
        if elapsed > 0.02:  # A shorter call is mostly our own overhead.
            self._cpu_share = max(self._cpu_share or 0.0, cpu_seconds / elapsed)
        return outcomes

    def _seconds_for(self, samples: int, is_second_try: bool) -> float | None:
        """Returns the time limit for a batch.

        So that a hang shows soon, a first try gets only one sample's limit, unless samples are known to be slow.
        """
        if self._timeout is None:
            return None
        full = samples * self._timeout
        if is_second_try:
            return full
        return min(full, max(self._timeout, 3 * samples * self._slowest_sample))

    @contextlib.asynccontextmanager
    async def _free_worker(self) -> AsyncIterator[None]:
        """Waits until a worker is free."""
        if self._loop is not asyncio.get_running_loop():  # A semaphore serves only one loop.
            self._loop = asyncio.get_running_loop()
            self._free = asyncio.Semaphore(self._size)
        if self._free.locked() and (self._growing is None or self._growing.done()):
            self._growing = asyncio.create_task(self._grow())
        self._queued += 1
        try:
            await self._free.acquire()
        finally:
            self._queued -= 1
        try:
            yield
        finally:
            self._free.release()

    async def _grow(self) -> None:
        await asyncio.sleep(_SECONDS_BEFORE_GROWING)
        while self._queued:
            count = min(self._queued, self._size, self._room_for_workers())
            await asyncio.gather(*(self._add_worker() for _ in range(count)))
            await asyncio.sleep(_SECONDS_BEFORE_GROWING)

    async def _add_worker(self) -> None:
        try:
            await self._pool.add_worker()
        except WorkerFailed as error:
            self._most_workers = self._size
            log.warning("A further reward worker did not start: %s", error)
        except RunError:  # The next call that needs a new worker raises it.
            self._most_workers = self._size
        else:
            self._size += 1
            self._free.release()

    def _room_for_workers(self) -> int:
        """Returns how many more may start: up to the cores if rewards compute, and beyond if they wait."""
        if self._most_workers:
            return self._most_workers - self._size
        waits = self._cpu_share is not None and self._cpu_share < _WAITING_SHARE
        most = _MOST_WORKERS if waits else min(_MOST_WORKERS, max(2, os.cpu_count() or 1))
        if self._size >= most:
            return 0
        try:
            largest = max(psutil.Process(pid).memory_info().rss for pid in self._pool.pids)
        except (psutil.Error, ValueError):  # One is being replaced.
            return 0
        spare_memory = psutil.virtual_memory().available // 4
        return min(most - self._size, spare_memory // max(largest, 1))


def _as_outcome(error: WorkerFailed) -> Outcome:
    detail = str(error)
    if error.cause == "timeout":
        detail += " (reward_timeout)"
    if error.status is not None:
        detail += f", with status {error.status}"
    return Outcome(failure=error.cause, detail=detail, suspect=error.suspect)


class InAThread:
    """Runs rewards in one thread of the trainer. Unlike an executor's, it cannot hold up the exit if one hangs."""

    def __init__(self, recipe: RewardRecipe) -> None:
        self._calls: queue.SimpleQueue[tuple[Future, tuple] | None] = queue.SimpleQueue()
        loaded: Future[list[FunctionInfo]] = Future()
        threading.Thread(target=self._serve, args=(recipe, loaded), name="reward", daemon=True).start()
        self.functions = loaded.result()

    def close(self) -> None:
        self._calls.put(None)

    async def score(
        self, reward: RewardName, example: Example, answers: list[Answer], is_second_try: bool
    ) -> list[Outcome]:
        outcomes: Future[list[Outcome]] = Future()
        self._calls.put((outcomes, (reward, example, answers)))
        return await asyncio.wrap_future(outcomes)

    def _serve(self, recipe: RewardRecipe, loaded: Future[list[FunctionInfo]]) -> None:
        try:
            rewards = recipe.load()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(rewards.describe())
        while call := self._calls.get():
            outcomes, arguments = call
            if outcomes.set_running_or_notify_cancel():
                outcomes.set_result(rewards.score(*arguments))
        rewards.close()
