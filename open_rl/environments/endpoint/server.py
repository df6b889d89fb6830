"""One HTTP server on loopback for all of a task's episodes. It knows each by its key."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import from_json

from open_rl.data.messages import Message
from open_rl.environments.endpoint.chat_completions import CHAT_COMPLETIONS
from open_rl.environments.endpoint.dialect import Dialect, Fields
from open_rl.environments.endpoint.episode import AgentEpisode, Refused
from open_rl.environments.endpoint.messages import MESSAGES
from open_rl.environments.endpoint.reply import Reply
from open_rl.environments.endpoint.request import ChatRequest
from open_rl.environments.endpoint.responses import RESPONSES
from open_rl.pictures.picture import BadPicture
from open_rl.types import Sampling

log = logging.getLogger(__name__)

_LARGEST_REQUEST = 2**26
_A_WEEK = 7 * 24 * 3600
_UNKNOWN_KEY = "This key belongs to no running episode. Use the api_key that agent_fn is given."


class _Asked(NamedTuple):
    """A request that has been read and checked."""

    request: ChatRequest
    messages: list[Message]
    """As a template takes them."""
    chat_fields: Fields
    digest: bytes

    def sort_key(self) -> str:
        """Leaves out the fields that we ignore, since clients put random ids there."""
        options = self.request.model_dump(exclude={"messages", *(self.request.model_extra or {})})
        return json.dumps([self.messages, options])


class Endpoint:
    """The server that agents call. It starts with the first episode, on its event loop, and ends with that loop."""

    def __init__(self) -> None:
        self._episodes: dict[str, AgentEpisode] = {}
        self._url: asyncio.Future[str] | None = None
        self._serving: asyncio.Task | None = None
        self._has_warned = False

    @contextlib.asynccontextmanager
    async def serving(self, episode: AgentEpisode) -> AsyncIterator[tuple[str, str]]:
        """Yields the base URL and the key with which an agent plays this episode."""
        if self._url is None:
            self._url = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._serve(self._url))
        url = await asyncio.shield(self._url)
        key = f"open-rl-{secrets.token_urlsafe(24)}"
        self._episodes[key] = episode
        try:
            yield url, key
        finally:
            del self._episodes[key]
            episode.end()
            await episode.line.until_empty()  # A request that the agent has left behind ends first.

    async def _serve(self, url: asyncio.Future[str]) -> None:
        application = web.Application(client_max_size=_LARGEST_REQUEST)
        routes = {
            "/chat/completions": functools.partial(self._complete, CHAT_COMPLETIONS),
            "/responses": functools.partial(self._complete, RESPONSES),
            "/responses/input_tokens": functools.partial(self._count_tokens, RESPONSES),
            "/messages": functools.partial(self._complete, MESSAGES),
            "/messages/count_tokens": functools.partial(self._count_tokens, MESSAGES),
        }
        for prefix in ("/v1", "/v1/v1"):  # Anthropic's clients add /v1 to the base URL, and OpenAI's do not.
            application.add_routes(web.post(prefix + path, handler) for path, handler in routes.items())
            application.add_routes([web.get(f"{prefix}/models", _models)])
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

    def _episode_of(self, http: web.Request) -> AgentEpisode | None:
        """Finds a request's episode by its key. A client may send both headers, one with a key from its environment."""
        bearer = http.headers.get("Authorization", "").removeprefix("Bearer ")
        return self._episodes.get(bearer) or self._episodes.get(http.headers.get("x-api-key", ""))

    async def _count_tokens(self, dialect: Dialect, http: web.Request) -> web.Response:
        if (episode := self._episode_of(http)) is None:
            return _error(dialect, _UNKNOWN_KEY, status=401)
        try:
            asked = _read(await http.read(), dialect, episode)
            count = episode.count_tokens(asked.request, asked.messages)
        except Refused as error:
            return _error(dialect, str(error))
        named = {"object": "response.input_tokens"} if dialect is RESPONSES else {}
        return web.json_response({**named, "input_tokens": count})

    async def _complete(self, dialect: Dialect, http: web.Request) -> web.Response:
        if (episode := self._episode_of(http)) is None:
            return _error(dialect, _UNKNOWN_KEY, status=401)
        try:
            with episode.line.arrival():
                asked = _read(await http.read(), dialect, episode)
        except Refused as error:
            return _error(dialect, str(error))
        self._warn_of_sampling(asked.request, episode.policy.sampling)
        if not episode.line.is_busy:
            episode.policy.record.tool_seconds += time.monotonic() - episode.idle_since

        # A retry waits for the turn that it repeats.
        most_tokens = None if _is_retry(http) else episode.most_tokens_of(asked.request)
        async with episode.line.turn(asked.sort_key, most_tokens):
            response = await _respond(asked, http, dialect, episode)
            episode.idle_since = time.monotonic()
            with contextlib.suppress(ConnectionError):  # The client has given up waiting.
                await response.prepare(http)
                await response.write_eof()
        return response

    def _warn_of_sampling(self, request: ChatRequest, sampling: Sampling) -> None:
        differs = request.temperature not in (None, sampling.temperature) or request.top_p not in (None, sampling.top_p)
        if differs and not self._has_warned:
            self._has_warned = True
            log.warning("The agent asks for its own temperature or top_p. The run's are used, since it trains on them.")


def _read(body: bytes, dialect: Dialect, episode: AgentEpisode) -> _Asked:
    try:
        fields = from_json(body)
        if not isinstance(fields, dict):
            raise ValueError("it must be a JSON object")
        fields = dialect.as_chat_fields(fields, episode.conversations)
        request, messages = episode.requests.read(fields)
        if next((each["role"] for each in messages if each["role"] != "system"), None) == "tool":
            raise ValueError("it begins with a tool's result. Send the whole conversation, with the call")
    except ValidationError as error:
        # Of the forms that a field may have, the one that was meant has got the furthest.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        place = ".".join(str(step) for step in fault["loc"] if _is_a_field_or_index(step))
        raise Refused(f"{place or 'The request'}: {fault['msg']}.") from None
    except BadPicture as error:
        raise Refused(f"The request's picture {error}.") from None
    except ValueError as error:
        raise Refused(f"The request: {error}.") from None
    return _Asked(request, messages, fields, hashlib.sha256(body).digest())


def _is_a_field_or_index(step: str | int) -> bool:
    """pydantic also names the member of a union that it has tried, such as `list[_Text]`."""
    return isinstance(step, int) or (step.isidentifier() and step != "str" and not step.startswith("_"))


async def _respond(asked: _Asked, http: web.Request, dialect: Dialect, episode: AgentEpisode) -> web.Response:
    try:
        reply = await _reply_to(asked, http, episode)
    except Refused as error:
        return _error(dialect, str(error), error.code)
    except Exception as error:  # Such as the loss of every engine. The episode raises it.
        episode.error = error
        return _error(dialect, str(error))
    episode.served_at = time.monotonic()
    if dialect is not CHAT_COMPLETIONS:
        episode.remember(asked.chat_fields, reply)
    if asked.request.stream:
        return web.Response(body=b"".join(dialect.streamed(reply, asked.request)), content_type="text/event-stream")
    return web.json_response(dialect.whole(reply, asked.request))


async def _reply_to(asked: _Asked, http: web.Request, episode: AgentEpisode) -> Reply:
    """Samples the reply, or repeats it for a retry. No turn is sampled, and trained on, that the agent cannot see."""
    if episode.has_ended:
        raise Refused("The episode has ended.")
    if not _is_retry(http):
        episode.replies.pop(asked.digest, None)
    if http.transport is None or http.transport.is_closing():
        raise Refused("The client has given up waiting.")
    if asked.digest not in episode.replies:
        episode.replies[asked.digest] = await episode.answer(asked.request, asked.messages)
    return episode.replies[asked.digest]


def _is_retry(http: web.Request) -> bool:
    return http.headers.get("x-stainless-retry-count", "0") != "0"


async def _models(http: web.Request) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "open_rl"}]}
    )


def _error(dialect: Dialect, message: str, code: str | None = None, status: int = 400) -> web.Response:
    return web.json_response(dialect.error(status, message, code), status=status)
