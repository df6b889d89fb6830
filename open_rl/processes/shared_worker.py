"""A shared worker's own end: it serves several loans at once, on one event loop.

Each loan should run as it would alone. Where that cannot be kept up, the worker hangs up, and the pool's borrowers
start again in workers of their own.
"""

import asyncio
import contextlib
import contextvars
import copy
import os
import select
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

import psutil

from open_rl.processes.channel import AsyncChannel, Channel, hang_up
from open_rl.processes.isolation import Isolation
from open_rl.processes.messages import Request, SharedCode
from open_rl.processes.shared_loop import SharedLoop
from open_rl.processes.worker import answer, close, kill_own_group, run_without_a_loop

_LOOK_MILLISECONDS = 100
_MOST_BLOCKED_LOOKS = 10
_CANCELLING_SECONDS = 1


@dataclass
class _Loan:
    code: SharedCode
    context: contextvars.Context
    answering: asyncio.Task | None = None


class SharedWorker:
    """Serves several loans at once. Each gets a shallow copy of the code, for its own state."""

    def __init__(self, code: SharedCode, channel: Channel) -> None:
        self._code = code
        self._channel = AsyncChannel(channel.socket)
        self._loans: dict[int, _Loan] = {}
        """The loans that nobody has begun to close, by number."""
        self._closing: set[asyncio.Task] = set()
        self._closes_under_way = 0
        self._pid = os.getpid()
        self._isolation = Isolation(code.containers, on_breach=self._give_up)
        self._loop = SharedLoop(self._isolation.check_containers)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._watch, daemon=True).start()
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_until_complete(self._serve())
        finally:  # Such as after a `SystemExit` in a task of the user's.
            self._give_up()
            self._close_without_the_loop()
            kill_own_group()

    async def _serve(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._start(await self._channel.receive())
        for number in list(self._loans):
            self._end(number)
        await asyncio.gather(*self._closing)

    def _start(self, request: Request) -> None:
        if request.method is None:
            self._end(request.loan)
            return
        if request.loan not in self._loans:
            self._loans[request.loan] = _Loan(copy.copy(self._code), self._isolation.new_context())
        loan = self._loans[request.loan]
        loan.answering = asyncio.create_task(self._answer(loan, request), context=loan.context)

    async def _answer(self, loan: _Loan, request: Request) -> None:
        reply = await answer(loan.code, request)
        self._isolation.check_generators()
        self._isolation.check_containers()
        self._channel.send(reply)

    def _end(self, number: int) -> None:
        if loan := self._loans.get(number):
            closing = asyncio.create_task(self._close(number, loan), context=loan.context)
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _close(self, number: int, loan: _Loan) -> None:
        if loan.answering and loan.answering.cancel():
            await asyncio.wait([loan.answering], timeout=_CANCELLING_SECONDS)
        if self._loans.pop(number, None):
            self._closes_under_way += 1
            await close(loan.code)
            self._closes_under_way -= 1

    def _give_up(self) -> None:
        if os.getpid() == self._pid:  # A fork of the user's may do as it likes.
            hang_up(self._channel.socket)

    def _watch(self) -> None:
        """Gives up if blocking calls hold the loop for a second, or for most of the time. Then sees to the closing."""
        hung_up = select.poll()
        hung_up.register(self._channel.socket, select.POLLHUP)
        blocked_looks = 0
        while not hung_up.poll(_LOOK_MILLISECONDS):
            if len(self._loans) > 1 and self._is_blocked():
                blocked_looks += 1
            else:
                blocked_looks = max(0, blocked_looks - 1)
            if blocked_looks >= _MOST_BLOCKED_LOOKS:
                self._give_up()

        while self._loop.held_seconds < _CANCELLING_SECONDS:  # While the loop turns, it closes the loans itself.
            time.sleep(_LOOK_MILLISECONDS / 1000)
        self._close_without_the_loop()
        if not self._closes_under_way:  # One of those may be what holds the loop. It has until the host's deadline.
            kill_own_group()

    def _is_blocked(self) -> bool:
        """Whether code holds the loop while it sleeps. Computing does not count: it needs a core in any process."""
        return self._loop.held_seconds > 0 and psutil.Process().status() == psutil.STATUS_SLEEPING

    def _close_without_the_loop(self) -> None:
        for number in list(self._loans):
            if loan := self._loans.pop(number, None):
                run_without_a_loop(close(loan.code))
