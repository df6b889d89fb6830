"""Plays an episode with the user's own agent, which asks for each turn at a chat-completions endpoint on loopback."""

import asyncio
import logging
import secrets
import time
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from open_rl.data.messages import Message
from open_rl.data.prompts import Prompt
from open_rl.environments.history import History
from open_rl.environments.openai_wire import ChatRequest, RequestReader, as_events, reply_to
from open_rl.environments.policy import Policy
from open_rl.environments.results import EpisodeFailed, EpisodeResult
from open_rl.environments.workers import EpisodeWorkers
from open_rl.errors import InputError
from open_rl.processes.pool import WorkerFailed
from open_rl.processes.suspects import Suspect
from open_rl.types import OUT_OF_BUDGET, Sample, Sampling

log = logging.getLogger(__name__)

_LARGEST_REQUEST = 2**26
_A_WEEK = 7 * 24 * 3600


class _Refused(Exception):
    """A request that gets status 400."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class AgentEpisode:
    """Turns one agent's requests into an episode's turns."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.lock = asyncio.Lock()
        """Requests take turns, so that an episode waits for one sample at a time."""
        self.idle_since = time.monotonic()
        self.served_at = self.idle_since
        """Refused requests do not count, or an agent that tries again and again would never time out."""
        self.error: Exception | None = None
        """What went wrong on our side while a request was served."""
        self.is_spent = False
        """Whether a request has been refused since a budget is used up."""
        self.requests = RequestReader()
        self._history = History(policy.prompter.chat)
        self._last: tuple[bytes, dict[str, Any]] | None = None

    async def answer(self, body: bytes, request: ChatRequest, given: list[Message], is_retry: bool) -> dict[str, Any]:
        # A client that has given up waiting asks again. It gets the same turn, so none is trained that it never saw.
        if is_retry and self._last and self._last[0] == body:
            return self._last[1]
        policy = self.policy
        messages = self._history.as_sampled(given, request.model)
        try:
            turn = await policy.take_turn(
                messages,
                request.tools or [],
                request.max_completion_tokens or request.max_tokens,
                request.stop_strings,
                reads_calls=request.tool_choice != "none",
                role=request.model,
            )
        except InputError as error:
            raise _Refused(str(error)) from None
        if turn is None:
            self.is_spent = True
            budget = "max_steps" if policy.record.counts["max_steps"] else "response_length"
            raise _Refused(f"The episode has used its {budget}.", "context_length_exceeded")

        policy.count_calls(turn.parsed)
        reply = reply_to(request, policy.turns.latest, turn.parsed, len(policy.turns))
        (shown,) = ChatRequest(messages=[reply["choices"][0]["message"]]).messages
        self._history.add_turn(given, messages, shown.for_template(), turn.sampled, policy.record)
        self._last = body, reply
        return reply


class Agent:
    """The environment of `agent_fn`. Its one endpoint serves all episodes, and knows each by its key."""

    def __init__(self, workers: EpisodeWorkers, timeout: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self._episodes: dict[str, AgentEpisode] = {}
        self._url: asyncio.Future[str] | None = None
        self._serving: asyncio.Task | None = None
        self._has_warned = False

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        if self._url is None:
            self._url = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._serve(self._url))
        url = await asyncio.shield(self._url)
        key = f"open-rl-{secrets.token_urlsafe(24)}"
        own = self._episodes[key] = AgentEpisode(policy)
        try:
            result = await self._run_agent(own, prompt, url, key)
        except EpisodeFailed as error:
            if own.is_spent and error.cause == "timeout" and not own.error:
                raise _out_of_budget(error) from None
            raise own.error or error from None
        finally:
            del self._episodes[key]
            async with own.lock:  # A request that the agent has left behind ends first.
                pass
        if own.error:
            raise own.error
        if not len(policy.turns):
            raise EpisodeFailed(
                "no_turn", "the agent made no request to the base_url that it was given", is_settled=True
            )
        return policy.finish(result)

    async def _run_agent(self, own: AgentEpisode, prompt: Prompt, url: str, key: str) -> EpisodeResult:
        policy = own.policy
        async with self._workers.lend_to_agent(policy.is_replay) as worker:
            arguments = prompt.example.row, url, key, policy.seed_of("agent")
            running = asyncio.create_task(worker.ask("run_agent", *arguments, seconds=None))
            clock = worker.clock(self._timeout)
            served_at = own.served_at
            try:
                while not (await asyncio.wait([running], timeout=clock.interval))[0]:
                    if own.served_at != served_at:
                        served_at = own.served_at
                        clock.restart()
                    elif not own.lock.locked():
                        clock.tick()
                    if clock.has_run_out:
                        detail = f"the agent made no valid request for {self._timeout:g} s"
                        raise WorkerFailed("timeout", detail, clock.suspect)
                policy.record.tool_seconds += time.monotonic() - own.idle_since
                return running.result()
            except WorkerFailed as failure:
                if not (own.is_spent and failure.cause == "exception"):
                    raise
                # It has let our refusal through. No neighbour is at fault, so a shared worker must not hear of it.
                refused = _out_of_budget(failure)
            finally:
                running.cancel()
        raise refused

    async def _serve(self, url: asyncio.Future[str]) -> None:
        application = web.Application(client_max_size=_LARGEST_REQUEST)
        application.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", _models)])
        # Only the agent ends a connection. If we closed an idle one, that could cross with its next request.
        runner = web.AppRunner(
            application, access_log=None, shutdown_timeout=0.1, handle_signals=False, keepalive_timeout=_A_WEEK
        )
        try:
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            url.set_result(f"http://127.0.0.1:{runner.addresses[0][1]}/v1")
            await asyncio.Event().wait()
        except OSError as error:
            url.set_exception(error)
        finally:
            await runner.cleanup()

    async def _complete(self, http: web.Request) -> web.Response:
        key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if (own := self._episodes.get(key)) is None:
            return _error(401, "This key belongs to no running episode. Use the api_key that agent_fn is given.")
        body = await http.read()
        async with own.lock:
            own.policy.record.tool_seconds += time.monotonic() - own.idle_since
            try:
                if key not in self._episodes:
                    raise _Refused("The episode has ended.")
                request, given = own.requests.read(body)
                self._warn_of_sampling(request, own.policy.sampling)
                is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
                reply = await own.answer(body, request, given, is_retry)
                own.served_at = time.monotonic()
            except ValidationError as error:
                first = error.errors()[0]
                return _error(400, f"{'.'.join(map(str, first['loc'][:3])) or 'The request'}: {first['msg']}.")
            except _Refused as error:
                return _error(400, str(error), error.code)
            except Exception as error:  # Such as the loss of every engine. `play` raises it.
                own.error = error
                return _error(400, str(error))
            finally:
                own.idle_since = time.monotonic()
        if request.stream:
            return web.Response(body=b"".join(as_events(reply, request)), content_type="text/event-stream")
        return web.json_response(reply)

    def _warn_of_sampling(self, request: ChatRequest, sampling: Sampling) -> None:
        differs = request.temperature not in (None, sampling.temperature) or request.top_p not in (None, sampling.top_p)
        if differs and not self._has_warned:
            self._has_warned = True
            log.warning("The agent asks for its own temperature or top_p. The run's are used, since it trains on them.")


def _out_of_budget(error: Exception) -> EpisodeFailed:
    return EpisodeFailed(OUT_OF_BUDGET, str(error), Suspect.MODEL, is_settled=True)


async def _models(http: web.Request) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "open_rl"}]}
    )


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "invalid_request_error", "code": code}}, status=status
    )
