"""Spreads requests over the servers, and looks after those: notices a dead or stuck one, and starts it again.

A server is `starting`, `needs weights`, `live`, `lost`, or `gone` for good. States change only on the event loop.
"""

import asyncio
import heapq
import itertools
import logging
import math
import time
from collections import OrderedDict
from typing import NamedTuple

import aiohttp
from transformers import PreTrainedTokenizerBase

from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.connections import open_session
from open_rl.engines.vllm.reader import ReplyReader
from open_rl.engines.vllm.served_adapter import ServedAdapter
from open_rl.engines.vllm.server import Requirements, Server, ServerRefusal
from open_rl.engines.vllm.wire import Context, ServerLost
from open_rl.errors import InputError, RunError
from open_rl.processes.event_loop import EventLoop
from open_rl.processes.network import spare_files
from open_rl.types import Completion, Sampling

log = logging.getLogger(__name__)

_MAX_LOAD = 512
_POLL_SECONDS = 0.25
_REMEMBERED_GROUPS = 2**16
_SERVERS_PER_READER = 8


class _Queued(NamedTuple):
    """A request that waits for a server."""

    group: int
    ticket: int
    server: asyncio.Future[Server]


class ServerPool:
    """Routes a run's requests to its servers, on an event loop of its own. Start its coroutines with `run`."""

    def __init__(
        self,
        servers: list[Server],
        required: Requirements,
        settings: EngineSettings,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self.servers = servers
        self.failure: InputError | RunError | None = None
        self.adapter: ServedAdapter | None = None
        """The adapter for requests that name none. A request takes the one that is set when it gets a server."""
        self.required = required
        self._settings = settings
        self._max_load = min(_MAX_LOAD, max(1, spare_files() // 2 // len(servers)))
        self._tickets = itertools.count()
        self._queue: list[_Queued] = []
        """A heap, so that an episode's later turns, and a lost server's requests, go ahead of younger groups."""
        self._homes: OrderedDict[int, Server] = OrderedDict()
        """Where the latest groups are sampled."""
        self._loop = EventLoop("engines")
        self.run = self._loop.run
        self._session = self.run(_open_session()).result()
        self.readers = [ReplyReader() for _ in range(math.ceil(len(servers) / _SERVERS_PER_READER))]
        for reader in self.readers:
            self.run(reader.connect(tokenizer)).result()
        for server, reader in zip(servers, itertools.cycle(self.readers)):
            server.session = self._session
            server.reader = reader
        self._supervising = [self.run(self._supervise(server)) for server in servers]

    def close(self) -> None:
        self._loop.close(last=self._session.close())
        for reader in self.readers:
            reader.child.kill()

    def having(self, *states: str) -> list[Server]:
        return [server for server in self.servers if server.state in states]

    async def sample(
        self, tokens: Context, sampling: Sampling, seed: int, group: int, adapter: ServedAdapter | None = None
    ) -> Completion:
        """Returns one sample from whichever server has room, and asks another if that one is lost."""
        ticket = next(self._tickets)
        while True:
            server = await self._take_server(group, ticket)
            try:
                if server.state == "live":  # It may have been lost since it was chosen.
                    completion = await _generate(server, adapter or self.adapter, tokens, sampling, seed)
                    server.last_progress = time.monotonic()
                    return completion
            except ServerLost as lost:
                self._give_up(server, str(lost))
            finally:
                self._release(server)

    async def sample_on(self, server: Server, tokens: Context, sampling: Sampling, seed: int) -> Completion:
        """Returns one sample from this very server, ahead of the requests that wait there."""
        server.load += 1
        try:
            return await _generate(server, self.adapter, tokens, sampling, seed, is_urgent=True)
        finally:
            self._release(server)

    def mark_live(self, servers: list[Server]) -> None:
        async def on_the_loop() -> None:
            for server in servers:
                if server.state == "needs weights":
                    server.state = "live"
            self._place_queued()

        self.run(on_the_loop()).result()

    def give_up(self, server: Server, problem: str) -> None:
        async def on_the_loop() -> None:
            self._give_up(server, problem)

        self.run(on_the_loop()).result()

    async def _take_server(self, group: int, ticket: int) -> Server:
        """Waits in the queue for a server. The request counts in its load until `_release`."""
        chosen: asyncio.Future[Server] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, _Queued(group, ticket, chosen))
        self._place_queued()
        try:
            return await chosen
        except asyncio.CancelledError:
            # The request may have been given a server, and been cancelled before it woke.
            if chosen.done() and not chosen.cancelled() and chosen.exception() is None:
                self._release(chosen.result())
            raise

    def _release(self, server: Server) -> None:
        server.load -= 1
        self._place_queued()

    def _place_queued(self) -> None:
        """Gives the oldest requests a server while there is room. It wakes no others, however many are waiting."""
        while self._queue:
            oldest = self._queue[0]
            if oldest.server.cancelled():
                pass
            elif self.failure:
                oldest.server.set_exception(self.failure)
            elif server := self._server_for(oldest.group):
                server.load += 1
                self._homes[oldest.group] = server
                if len(self._homes) > _REMEMBERED_GROUPS:
                    self._homes.popitem(last=False)
                oldest.server.set_result(server)
            else:
                return
            heapq.heappop(self._queue)

    def _server_for(self, group: int) -> Server | None:
        """Chooses a server. All turns of a group follow its first request, so that one prefix cache serves them."""
        if (home := self._homes.get(group)) and home.state == "live":
            return home
        with_room = [server for server in self.having("live") if server.load < self._max_load]
        return min(with_room, key=lambda server: server.load, default=None)

    def _give_up(self, server: Server, problem: str) -> None:
        if server.state in ("live", "needs weights"):
            server.state = "lost"
            server.problem = problem
            log.warning("%s is lost: %s. Its requests are sent again.", server.name, problem)
            for call in list(server.calls):
                call.cancel()

    async def _supervise(self, server: Server) -> None:
        """Brings a server up, watches it, and starts it again, until it is gone for good."""
        try:
            while await self._comes_up(server):
                server.version = server.probed_at = None
                server.state = "needs weights"
                await self._watch(server)
                if server.restarts == self._settings.vllm_max_restarts:
                    break
                server.restarts += 1
                server.state = "starting"
                if server.host:
                    log.info("Starting %s again.", server.name)
                    server.url = await asyncio.to_thread(server.host.start)
            if server.host:
                await asyncio.to_thread(server.host.stop)
        except Exception as error:
            server.problem = str(error)
            if server.restarts:
                log.warning("%s did not come back: %s", server.name, error)
            else:  # Raised where the first start is waited for.
                self.failure = (
                    error if isinstance(error, InputError | RunError) else RunError(f"{server.name}: {error!r}")
                )
        server.state = "gone"
        if not self.failure and len(self.having("gone")) == len(self.servers):
            self.failure = RunError("\n".join(["No engine is left.", *(each.last_words() for each in self.servers)]))
        self._place_queued()

    async def _comes_up(self, server: Server) -> bool:
        """Waits for the server, and returns whether it is up. A user's is awaited only while others carry the run."""
        deadline = time.monotonic() + self._settings.vllm_startup_timeout
        while server.host or not server.restarts or self.having("live", "needs weights"):
            if await server.is_healthy():
                try:
                    await server.inspect(self.required)
                    if server.host:
                        await server.warm_up(self._settings.vllm_startup_timeout)
                    return True
                except ServerLost as lost:
                    server.problem = str(lost)
            if server.host and (server.host.has_ended or time.monotonic() > deadline):
                server.problem = (
                    "it ended while starting" if server.host.has_ended else "it was not up within vllm_startup_timeout"
                )
                return False
            if not server.host and not server.restarts:
                raise InputError(
                    f"No vLLM server answers at {server.url}. Start it, or mend vllm_server_urls or vllm_timeout."
                )
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _watch(self, server: Server) -> None:
        """Returns when the server is lost."""
        computed = asked_at = 0.0
        while server.state != "lost":
            now = time.monotonic()
            if server.host and server.host.has_ended:
                self._give_up(server, "its process ended")
            elif not server.load or server.is_syncing:
                server.last_progress = now
            elif now - max(asked_at, server.last_progress) > server.timeout / 4:
                try:
                    asked_at = now
                    before = computed
                    computed = await server.tokens_computed()
                    if computed != before:
                        server.last_progress = time.monotonic()
                    elif now - server.last_progress > server.timeout:
                        raise ServerLost(f"it computed nothing for {server.timeout:.0f} s (vllm_timeout)")
                except (ServerLost, ServerRefusal) as lost:
                    self._give_up(server, str(lost))
            await asyncio.sleep(_POLL_SECONDS)
            if not server.load and not server.is_syncing:
                server.idle_seconds += time.monotonic() - now


async def _generate(
    server: Server,
    adapter: ServedAdapter | None,
    tokens: Context,
    sampling: Sampling,
    seed: int,
    is_urgent: bool = False,
) -> Completion:
    if adapter:
        return await adapter.generate(server, tokens, sampling, seed, is_urgent)
    return await server.generate(tokens, sampling, seed, is_urgent)


async def _open_session() -> aiohttp.ClientSession:
    """A session must be made on the loop that uses it."""
    return open_session()
