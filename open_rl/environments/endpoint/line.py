"""Decides when each of an episode's requests is served, if its agent sends several side by side.

The embedded engine samples one turn of each episode in a round, and a run repeats only if each round has the same
turns. The order of arrival is chance. So the next request is chosen once the agent has sent all that it can, and by
what the requests say. With any other engine they are served as they come, and together if the budget allows.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Ticket:
    sort_key: Callable[[], str]
    most_tokens: int | None
    is_called: asyncio.Event = field(default_factory=asyncio.Event)
    is_done: asyncio.Event = field(default_factory=asyncio.Event)


class Line:
    """Lets one episode's requests take turns."""

    def __init__(self, may_overlap: Callable[[list[int]], bool]) -> None:
        """`may_overlap` says whether replies with the given token limits may be sampled at the same time."""
        self.until_all_are_sent: Callable[[], Awaitable[None]] | None = None
        """Waits until the agent has sent all that it can. With None, requests are served as they arrive."""
        self._may_overlap = may_overlap
        self._waiting: list[_Ticket] = []
        self._under_way: list[_Ticket] = []
        self._arriving = 0
        self._calls: set[asyncio.Task] = set()
        self._choosing = asyncio.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._under_way)

    @contextlib.contextmanager
    def arrival(self) -> Iterator[None]:
        """Wraps the reading of a request, so that no other is chosen until this one has joined."""
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    @contextlib.asynccontextmanager
    async def turn(self, sort_key: Callable[[], str], most_tokens: int | None) -> AsyncIterator[None]:
        """Waits until it is this request's turn. With `most_tokens` None, the request is served alone.

        Send the reply within this block, so that what the agent asks in return is known before the next choice.
        """
        own = _Ticket(sort_key, most_tokens)
        self._waiting.append(own)
        call = asyncio.create_task(self._call_one())
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            await own.is_called.wait()
            yield
        finally:
            own.is_done.set()
            if own in self._under_way:
                self._under_way.remove(own)

    async def until_empty(self) -> None:
        while self._calls:
            await asyncio.wait(self._calls)

    async def _call_one(self) -> None:
        """Lets one waiting request be served. Each request starts one such call, which may choose another request."""
        async with self._choosing:
            while self._under_way and not self._may_join(self._waiting[0]):
                await self._under_way[0].is_done.wait()
            chosen = await self._choose()
            self._waiting.remove(chosen)
            if not chosen.is_done.is_set():  # It is done already if its handler was cancelled.
                self._under_way.append(chosen)
            chosen.is_called.set()
        await chosen.is_done.wait()

    def _may_join(self, ticket: _Ticket) -> bool:
        tickets = [*self._under_way, ticket]
        limits = [each.most_tokens for each in tickets if each.most_tokens]
        return len(limits) == len(tickets) and self._may_overlap(limits)

    async def _choose(self) -> _Ticket:
        while self.until_all_are_sent:
            await self.until_all_are_sent()
            if self._arriving:
                continue
            if len(self._waiting) > 1:  # A key is as long as the conversation.
                return min(self._waiting, key=lambda ticket: ticket.sort_key())
            break
        return self._waiting[0]
