"""Decides in which order an episode's requests are served, when its agent sends several side by side.

The embedded engine samples one turn of each episode in a round, and a run repeats only if each round has the same
turns. The order of arrival is chance. So the next request is chosen once the agent has sent all that it can, and by
what the requests say.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Waiting:
    sort_key: Callable[[], str]
    is_called: asyncio.Event = field(default_factory=asyncio.Event)
    is_done: asyncio.Event = field(default_factory=asyncio.Event)


class Line:
    """Lets one episode's requests take turns."""

    def __init__(self) -> None:
        self.until_all_are_sent: Callable[[], Awaitable[None]] | None = None
        """Without this, nothing is waited for, and the order may differ from one run to the next."""
        self._waiting: list[_Waiting] = []
        self._arriving = 0
        self._calls: set[asyncio.Task] = set()
        self._one_at_a_time = asyncio.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    @contextlib.contextmanager
    def arrival(self) -> Iterator[None]:
        """Stands around the reading of a request that is about to join."""
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    @contextlib.asynccontextmanager
    async def turn(self, sort_key: Callable[[], str]) -> AsyncIterator[None]:
        """Send the reply within this block, so that what the agent asks in return is known before the next choice."""
        own = _Waiting(sort_key)
        self._waiting.append(own)
        call = asyncio.create_task(self._call_one())
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            await own.is_called.wait()
            yield
        finally:
            own.is_done.set()

    async def until_empty(self) -> None:
        while self._calls:
            await asyncio.wait(self._calls)

    async def _call_one(self) -> None:
        async with self._one_at_a_time:
            while self.until_all_are_sent:
                await self.until_all_are_sent()
                if not self._arriving:
                    break
            chosen = self._waiting[0]
            if len(self._waiting) > 1:  # A key is as long as the conversation.
                chosen = min(self._waiting, key=lambda waiting: waiting.sort_key())
            self._waiting.remove(chosen)
            chosen.is_called.set()
            await chosen.is_done.wait()
