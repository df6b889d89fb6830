"""Does the server's computing, one job at a time, on the main thread of every rank."""

import asyncio
import contextlib
import functools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from olmo_core.distributed.utils import broadcast_object, get_world_size

from open_rl.errors import InputError
from open_rl.processes.halt import Halt
from open_rl.server.models import Models

T = TypeVar("T")

_POLL_SECONDS = 0.2
_LONGEST_SILENCE = 600  # The other ranks wait in a collective, which has a time limit.


class Worker:
    """The first rank's queue of jobs. They are done in the order in which they come."""

    def __init__(self, models: Models) -> None:
        self.models = models
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future]] = queue.SimpleQueue()
        self._last_broadcast = time.monotonic()
        self._is_mid_call = False

    async def run(self, job: Callable[[], T]) -> T:
        """Runs a job on the first rank alone."""
        result: Future[T] = Future()
        self._jobs.put((job, result))
        return await asyncio.wrap_future(result)

    async def call(self, method: Callable[..., T], *arguments: Any, **on_first_rank: Any) -> T:
        """Has every rank call a method of `Models`."""
        return await self.run(functools.partial(self._on_all_ranks, method, *arguments, **on_first_rank))

    def lead(self, halt: Halt) -> None:
        """Does the jobs until there is a reason to halt, and then lets the other ranks go."""
        pool = self.models.engine.pool if self.models.engine else None
        while halt.cause is None:
            needs_keep_alive = time.monotonic() > self._last_broadcast + _LONGEST_SILENCE
            if pool and pool.failure:
                halt.request(pool.failure)
            elif (pool and pool.having("needs weights")) or needs_keep_alive:
                self._on_all_ranks(Models.send_base_to_engines)
            with contextlib.suppress(queue.Empty):
                self._do(*self._jobs.get(timeout=_POLL_SECONDS))
        broadcast_object(None)

    def _do(self, job: Callable[[], Any], result: Future) -> None:
        if not result.set_running_or_notify_cancel():
            return
        try:
            result.set_result(job())
        except Exception as error:
            result.set_exception(error)
            # Bad input fails on all ranks alike. After anything else, they may be in different collectives.
            if get_world_size() > 1 and self._is_mid_call and not isinstance(error, InputError):
                raise
        finally:
            self._is_mid_call = False

    def _on_all_ranks(self, method: Callable[..., T], *arguments: Any, **on_first_rank: Any) -> T:
        self._last_broadcast = time.monotonic()
        self._is_mid_call = True
        broadcast_object((method, arguments))
        result = method(self.models, *arguments, **on_first_rank)
        self._is_mid_call = False
        return result


def follow(models: Models) -> None:
    """Makes each call that the first rank broadcasts, until it sends None. The other ranks run this."""
    while call := broadcast_object(None):
        method, arguments = call
        with contextlib.suppress(InputError):  # The first rank tells the client.
            method(models, *arguments)
