"""What each client holds, and the requests that it is waiting for. All of this lives on the server's event loop.

The SDK sends a request again when it is unsure that it arrived. A request's id therefore follows from its model and its
number, and one that is known is not started again.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from open_rl.errors import InputError, RunError
from open_rl.server.settings import MAX_WAITING_BYTES

log = logging.getLogger(__name__)

Reply = dict[str, Any] | bytes
"""JSON, or a protobuf message."""

_GAP_SECONDS = 5.0  # A request that the client failed to send leaves a gap in the numbers.
_KEPT_SECONDS = 120  # A reply may be lost on its way, and then it is asked for again.


class NotFound(InputError):
    """A request names something that the server does not have."""


class Busy(Exception):
    """The client should send the request again later."""


def session_id_of(any_id: str) -> str:
    """Returns the session's part of the id of a model, a sampler or a request."""
    return any_id.partition(":")[0]


class Turns:
    """Lets one model's requests run one at a time, in the order of their numbers."""

    def __init__(self) -> None:
        self._next = 1
        self._waiting: set[int] = set()
        self._is_taken = False
        self._changed = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def taking(self, number: int) -> AsyncIterator[None]:
        """Waits for the turn of request `number`, and holds it."""
        if number < self._next:
            raise InputError(f"Request {number} has been run already, or came after a later one had. It is not run.")

        def is_first_in_line() -> bool:
            return not self._is_taken and number == min(self._waiting)

        self._waiting.add(number)
        async with self._changed:
            await self._changed.wait_for(is_first_in_line)
            # If earlier numbers are missing, they get a while to arrive, and any that do go first.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GAP_SECONDS):
                    await self._changed.wait_for(lambda: number == self._next)
            await self._changed.wait_for(is_first_in_line)
            self._waiting.remove(number)
            self._next = number + 1
            self._is_taken = True
        try:
            yield
        finally:
            self._is_taken = False
            async with self._changed:
                self._changed.notify_all()


@dataclass
class Pending:
    """A request, from its arrival until its reply has been fetched."""

    task: asyncio.Task[Reply]
    fetched_at: float | None = None


@dataclass
class Session:
    """One `ServiceClient`. The ids of its models, samplers and requests all begin with its own."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_seen: float = field(default_factory=time.monotonic)
    requests: dict[str, Pending] = field(default_factory=dict)
    waiting_bytes: int = 0

    def submit(self, request_id: str, size: int, work: Callable[[], Awaitable[Reply]]) -> None:
        """Starts a request, unless it is known already. `size` is about the bytes that it and its reply take."""
        if request_id in self.requests:
            return
        if self.waiting_bytes and self.waiting_bytes + size > MAX_WAITING_BYTES:
            raise Busy

        def release(_: asyncio.Task) -> None:
            self.waiting_bytes -= size

        self.waiting_bytes += size
        self.requests[request_id] = Pending(asyncio.create_task(_reply_or_failure(work)))
        self.requests[request_id].task.add_done_callback(release)

    async def reply_to(self, request_id: str, seconds: float) -> Reply | None:
        """Returns a request's reply, or None if that is not ready within `seconds`."""
        if request_id not in self.requests:
            raise NotFound(f"There is no request {request_id!r:.100}. A reply is kept {_KEPT_SECONDS} s once fetched.")
        pending = self.requests[request_id]
        await asyncio.wait([pending.task], timeout=seconds)
        if not pending.task.done():
            return None
        pending.fetched_at = time.monotonic()
        if pending.task.cancelled():
            return {"error": "The request was cancelled.", "category": "user"}
        return pending.task.result()

    def cancel(self, request_id: str) -> None:
        if pending := self.requests.get(request_id):
            pending.task.cancel()
            pending.fetched_at = time.monotonic()

    def forget_fetched(self) -> None:
        """Drops the replies that were fetched more than `_KEPT_SECONDS` ago."""
        oldest = time.monotonic() - _KEPT_SECONDS
        self.requests = {
            name: each for name, each in self.requests.items() if each.fetched_at is None or each.fetched_at >= oldest
        }


async def _reply_or_failure(work: Callable[[], Awaitable[Reply]]) -> Reply:
    try:
        return await work()
    except InputError as error:
        log.warning("A request was refused: %s", error)  # A client need not wait for its result.
        return {"error": str(error), "category": "user"}
    except Exception as error:
        log.error("A request has failed: %s", error, exc_info=not isinstance(error, RunError))
        return {"error": f"{type(error).__name__}: {error}", "category": "server"}
