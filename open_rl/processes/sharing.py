"""Lends one worker to several episodes at once, for code that is `async`. `shared_worker.py` is the other end.

A failure in a shared worker may be a neighbour's doing, so none is believed. It raises `SharedWorkerFailed`, and the
borrower starts again in a worker of its own, where a failure is its own too.
"""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

from open_rl.processes.pool import LentWorker, WorkerFailed, WorkerPool, WorkerProcess

log = logging.getLogger(__name__)

_LOANS_PER_WORKER = 16
_MOST_CORES = 32  # A worker starts for each core before any gets a second loan, since the code may compute.
_MOST_EXCESS_FAILURES = 4 * _LOANS_PER_WORKER


class SharedWorkerFailed(Exception):
    """Something has gone wrong in a shared worker, and it is not known through whose fault."""

    def __init__(self, failure: WorkerFailed) -> None:
        super().__init__(str(failure))
        self.failure = failure


@dataclass(eq=False)
class _SharedWorker:
    starting: asyncio.Task[WorkerProcess]
    loans: int = 0

    @property
    def process(self) -> WorkerProcess | None:
        """None unless it has started."""
        if self.starting.done() and not self.starting.cancelled() and not self.starting.exception():
            return self.starting.result()
        return None

    @property
    def takes_loans(self) -> bool:
        if not self.starting.done():
            return True
        return self.process is not None and not (self.process.is_spoiled or self.process.has_ended)


class SharedWorkers:
    """The shared workers of one pool. One in which anything has failed takes no new loan, and ends with its last."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._workers: list[_SharedWorker] = []
        self._cores = min(os.cpu_count() or 1, _MOST_CORES)
        self._loans = itertools.count()
        self._excess_failures = 0
        """By how many the failed loans have lately outnumbered the others."""
        self.is_worthwhile = True
        """False once most loans fail, since each of those is then run twice."""

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[LentWorker]:
        worker = self._choose()
        worker.loans += 1
        loan = next(self._loans)
        try:
            yield LentWorker(await asyncio.shield(worker.starting), loan)
        except BaseException as error:
            if worker.process:
                worker.process.is_spoiled = True
            if isinstance(error, WorkerFailed):
                self._count_failure()
                raise SharedWorkerFailed(error) from None
            raise
        else:
            self._excess_failures = max(0, self._excess_failures - 1)
        finally:
            worker.loans -= 1
            if worker.process:
                worker.process.end_loan(loan)
            self._end_unwanted()

    def _choose(self) -> _SharedWorker:
        """Returns an idle worker, or the emptiest once each core has one. Otherwise it starts a new one."""
        candidates = [worker for worker in self._workers if worker.takes_loans]
        if candidates:
            emptiest = min(candidates, key=lambda worker: worker.loans)
            has_every_core = len(candidates) >= self._cores
            if emptiest.loans == 0 or (has_every_core and emptiest.loans < _LOANS_PER_WORKER):
                return emptiest
        self._workers.append(_SharedWorker(asyncio.create_task(self._pool.start_worker(is_shared=True))))
        return self._workers[-1]

    def _end_unwanted(self) -> None:
        for worker in list(self._workers):
            if worker.loans == 0 and not (worker.takes_loans and self.is_worthwhile):
                self._workers.remove(worker)
                worker.starting.cancel()
                if worker.process:
                    self._pool.end_worker(worker.process)

    def _count_failure(self) -> None:
        self._excess_failures += 1
        if self._excess_failures >= _MOST_EXCESS_FAILURES and self.is_worthwhile:
            self.is_worthwhile = False
            log.warning(
                "Episodes keep failing in the workers that they share, so from now on each gets a process of its own, "
                "which takes more memory. Your async code may block, fail often, or change the working folder, the "
                "environment's variables, or a list or dict of its module or class."
            )
