"""Spreads requests over the servers, and looks after those: notices a dead or stuck one, and starts it again.

A server is `starting`, `needs weights`, `live`, `lost`, or `gone` for good. States change only on the event loop.
"""

import asyncio
import logging
import resource
import time
from collections.abc import Callable
from concurrent.futures import Future

from open_rl.errors import InputError, RunError
from open_rl.rollout.engine import Completion, Request, Sampling
from open_rl.rollout.settings import EngineSettings
from open_rl.rollout.vllm.server import Needs, Server, ServerLost, ServerRefusal
from open_rl.support.event_loop import EventLoop

log = logging.getLogger(__name__)

_MAX_LOAD = 512
_POLL_SECONDS = 0.25


def _spare_files() -> int:
    """Each request holds a connection, and a usual soft limit of 1,024 files is less than one eval needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted - 256


class ServerPool:
    def __init__(self, servers: list[Server], needs: Needs, settings: EngineSettings) -> None:
        self.servers, self._needs, self._settings = servers, needs, settings
        self.failure: InputError | RunError | None = None
        self.unfinished: set[Future] = set()
        self._max_load = min(_MAX_LOAD, max(1, _spare_files() // 2 // len(servers)))
        self._changed = asyncio.Event()
        self._loop = EventLoop("engines")
        self.run, self.close = self._loop.run, self._loop.close
        for server in servers:
            server.session = self._loop.session
        self._minders = [self.run(self._mind(server)) for server in servers]

    def having(self, *states: str) -> list[Server]:
        return [server for server in self.servers if server.state in states]

    def submit(self, requests: list[Request], sampling: Sampling, finish: Callable[[Completion], Completion]) -> None:
        """The requests share a prompt, so they go to one server, whose prefix cache computes it once."""
        future = self.run(self._sample(requests, sampling, finish))
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)

    async def generate(self, server: Server, request: Request, sampling: Sampling) -> Completion:
        """One sample from this very server, ahead of the requests that wait there."""
        server.load += 1
        try:
            return await server.generate(request, sampling, is_urgent=True)
        finally:
            server.load -= 1

    def mark_live(self, server: Server) -> None:
        self.run(self._mark_live(server)).result()

    def give_up(self, server: Server, problem: str) -> None:
        async def on_the_loop() -> None:
            self._give_up(server, problem)

        self.run(on_the_loop()).result()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _mark_live(self, server: Server) -> None:
        if server.state == "needs weights":
            server.state = "live"
            self._announce()

    async def _sample(self, requests: list[Request], sampling: Sampling, finish: Callable) -> None:
        async def sample_on(server: Server, request: Request) -> None:
            try:
                request.result.set_result(finish(await server.generate(request, sampling)))
                server.last_progress = time.monotonic()
            except ServerLost as lost:
                self._give_up(server, str(lost))
            except Exception as error:
                request.result.set_exception(error)
            finally:
                server.load -= 1

        while requests := [request for request in requests if not request.result.done()]:
            server = min(self.having("live"), key=lambda live: live.load, default=None)
            if self.failure:
                for request in requests:
                    request.result.set_exception(self.failure)
            elif server is not None and server.load < self._max_load:
                server.load += len(requests)
                await asyncio.gather(*(sample_on(server, request) for request in requests))
                self._announce()
            else:
                await self._changed.wait()

    def _give_up(self, server: Server, problem: str) -> None:
        if server.state in ("live", "needs weights"):
            server.state, server.problem = "lost", problem
            log.warning("%s is lost: %s. Its requests are sent again.", server.name, problem)
            for call in list(server.calls):
                call.cancel()

    async def _mind(self, server: Server) -> None:
        try:
            while await self._comes_up(server):
                server.state, server.version, server.probed_at = "needs weights", None, None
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
        self._announce()

    async def _comes_up(self, server: Server) -> bool:
        """A server that is not ours is waited for only while others carry the run."""
        deadline = time.monotonic() + self._settings.vllm_startup_timeout
        while server.host or not server.restarts or self.having("live", "needs weights"):
            if await server.is_healthy():
                try:
                    await server.inspect(self._needs)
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
        computed, asked = 0.0, 0.0
        while server.state != "lost":
            now = time.monotonic()
            if server.host and server.host.has_ended:
                self._give_up(server, "its process ended")
            elif not server.load or server.is_syncing:
                server.last_progress = now
            elif now - max(asked, server.last_progress) > server.timeout / 4:
                try:
                    asked, (before, computed) = now, (computed, await server.tokens_computed())
                    if computed != before:
                        server.last_progress = time.monotonic()
                    elif now - server.last_progress > server.timeout:
                        raise ServerLost(f"it computed nothing for {server.timeout:.0f} s (vllm_timeout)")
                except (ServerLost, ServerRefusal) as lost:
                    self._give_up(server, str(lost))
            await asyncio.sleep(_POLL_SECONDS)
