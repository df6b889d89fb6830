"""Plays an episode with the user's own agent, which asks for each turn at a chat-completions endpoint on loopback."""

import asyncio
import json
import logging
import secrets
import time
from collections import defaultdict
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from open_rl.data.messages import Message
from open_rl.environments.episode import Episode
from open_rl.environments.openai_wire import ChatRequest, as_events, reply_to
from open_rl.environments.results import EpisodeFailed
from open_rl.environments.workers import Workers
from open_rl.errors import InputError

log = logging.getLogger(__name__)

_LARGEST_REQUEST = 2**26
_POLL_SECONDS = 0.25


class _Refused(Exception):
    """A request that gets status 400."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class AgentEpisode:
    """Turns one agent's requests into an episode's turns."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.lock = asyncio.Lock()
        """Requests take turns, so that an episode waits for one sample at a time."""
        self.idle_since = time.monotonic()
        self.served_at = self.idle_since
        """Refused requests do not count, or an agent that tries again and again would never time out."""
        self.error: Exception | None = None
        """What went wrong on our side while a request was served."""
        self.is_spent = False
        """Whether a request has been refused since a budget is used up."""
        self._replies: defaultdict[str, list[Message]] = defaultdict(list)
        """The messages as they were sampled, by what the agent has been given for them."""
        self._seen: list[str] = []
        self._last: tuple[bytes, dict[str, Any]] | None = None

    async def answer(self, body: bytes, request: ChatRequest, is_retry: bool) -> dict[str, Any]:
        # A client that has given up waiting asks again. It gets the same turn, so none is trained that it never saw.
        if is_retry and self._last and self._last[0] == body:
            return self._last[1]
        episode = self.episode
        if len(episode.turns) == episode.limits.steps:
            episode.record.counts["max_steps"] = 1
            self.is_spent = True
            raise _Refused("The episode has used its max_steps.", "context_length_exceeded")
        given = [message.for_template() for message in request.messages]
        schemas = request.tools or []
        messages = self._as_sampled(given)
        try:
            prompt = episode.transcript.prompt_for(messages, schemas)
        except InputError as error:
            raise _Refused(str(error)) from None
        most_tokens = request.max_completion_tokens or request.max_tokens
        sampled = await episode.take_turn(prompt, most_tokens, request.stop_strings)
        if sampled is None:
            self.is_spent = True
            raise _Refused("The episode has used its response_length.", "context_length_exceeded")

        self._record_new(given)
        parsed = episode.read_turn(messages, [] if request.tool_choice == "none" else schemas)
        episode.record.counts["calls"] += len(parsed.calls)
        episode.record.counts["failures_malformed"] += sum(bool(call.problem) for call in parsed.calls)
        reply = reply_to(request, episode.turns[-1], parsed, len(episode.turns))
        (returned,) = ChatRequest(messages=[reply["choices"][0]["message"]]).messages
        key = _key_of(returned.for_template())
        self._replies[key].append(sampled)
        self._seen = [*map(_key_of, given), key]
        self._last = body, reply
        return reply

    def _as_sampled(self, given: list[Message]) -> list[Message]:
        """Puts what was really sampled in place of each reply that the agent sends back. All else is plain text."""
        keys = [_key_of(message) for message in given]
        messages = []
        for index, (key, message) in enumerate(zip(keys, given, strict=True)):
            # Of several equal replies, the last ones are meant.
            place = len(self._replies.get(key, ())) - keys[index:].count(key)
            if message["role"] == "assistant" and key in self._replies:
                messages.append(self._replies[key][max(0, place)])
            else:
                messages.append({**message, "content": self.episode.chat.as_plain_text(message["content"])})
        return messages

    def _record_new(self, given: list[Message]) -> None:
        """Notes the messages that the agent has added since its last request."""
        record = self.episode.record
        if not self._seen:
            record.opening = "\n\n".join(message["content"] for message in given)
            return
        known = 0
        while known < min(len(given), len(self._seen)) and _key_of(given[known]) == self._seen[known]:
            known += 1
        record.messages += given[known:]


def _key_of(message: Message) -> str:
    return json.dumps(
        [message["role"], message["content"].strip(), message.get("tool_calls")], sort_keys=True, default=str
    )


class AgentEndpoint:
    """Serves all episodes, and knows each by its key. It lives on the producer's loop."""

    def __init__(self, workers: Workers, timeout: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self._episodes: dict[str, AgentEpisode] = {}
        self._url: asyncio.Future[str] | None = None
        self._serving: asyncio.Task | None = None
        self._has_warned = False

    async def play(self, episode: Episode) -> None:
        if self._url is None:
            self._url = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._serve(self._url))
        url = await asyncio.shield(self._url)
        key = f"open-rl-{secrets.token_urlsafe(24)}"
        own = self._episodes[key] = AgentEpisode(episode)
        try:
            episode.record.reward = await self._run_agent(own, url, key)
        except EpisodeFailed as error:
            if not (own.is_spent and error.cause in ("exception", "timeout")):
                raise own.error or error from None
            episode.record.reward = 0.0  # Left unscored, running out of tokens would escape its penalty.
        finally:
            del self._episodes[key]
            async with own.lock:  # A request that the agent has left behind ends first.
                pass
        if own.error:
            raise own.error
        if not episode.turns:
            raise EpisodeFailed("no_turn", "the agent made no request to the base_url that it was given")

    async def _run_agent(self, own: AgentEpisode, url: str, key: str) -> float | None:
        episode = own.episode
        with self._workers.lend() as worker:
            arguments = episode.example.row, url, key, episode.seed_of("agent")
            running = asyncio.create_task(worker.ask("run_agent", *arguments, seconds=None))
            try:
                while not (await asyncio.wait([running], timeout=min(_POLL_SECONDS, self._timeout)))[0]:
                    if not own.lock.locked() and time.monotonic() - own.served_at > self._timeout:
                        raise EpisodeFailed(
                            "timeout", f"the agent made no valid request for {self._timeout:g} s (tool_timeout)"
                        )
                episode.record.tool_seconds += time.monotonic() - own.idle_since
                return running.result()
            finally:
                running.cancel()
                await asyncio.wait([running])  # It must have let go of the worker's socket before that is closed.

    async def _serve(self, url: asyncio.Future[str]) -> None:
        application = web.Application(client_max_size=_LARGEST_REQUEST)
        application.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", _models)])
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handle_signals=False)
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
            own.episode.record.tool_seconds += time.monotonic() - own.idle_since
            try:
                if key not in self._episodes:
                    raise _Refused("The episode has ended.")
                request = ChatRequest.model_validate_json(body)
                self._warn_of_sampling(request, own.episode)
                reply = await own.answer(body, request, http.headers.get("x-stainless-retry-count", "0") != "0")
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

    def _warn_of_sampling(self, request: ChatRequest, episode: Episode) -> None:
        sampling = episode.sampling
        differs = request.temperature not in (None, sampling.temperature) or request.top_p not in (None, sampling.top_p)
        if differs and not self._has_warned:
            self._has_warned = True
            log.warning("The agent asks for its own temperature or top_p. The run's are used, since it trains on them.")


async def _models(http: web.Request) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "open_rl"}]}
    )


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "invalid_request_error", "code": code}}, status=status
    )
