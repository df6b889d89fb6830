"""An OpenEnv server as an environment. We speak its protocol, so the library need not be installed beside us.

An episode is one WebSocket session. A server whose actions are MCP calls offers its tools. With any other, each of the
model's turns is one action.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from open_rl.environments.openenv_text import Action, instruction_for, read_action, show_observation
from open_rl.environments.results import ToolResult, as_reward
from open_rl.environments.settings import TASK_INDEX
from open_rl.errors import InputError, first_line
from open_rl.pictures.picture import without_marks
from open_rl.processes.event_loop import EventLoop
from open_rl.processes.suspects import Suspect
from open_rl.secrecy import scrubbed

if TYPE_CHECKING:
    import aiohttp  # Every worker imports this module, and only these episodes need that one.

_STARTING_SECONDS = 120
_CLOSING_SECONDS = 8
_ACTIONS_OF_MCP = ("Action", "CallToolAction", "ListToolsAction")


class ServerRefused(Exception):
    """The server has answered a message with an error."""


class ServerFull(ConnectionError):
    """The server takes no further session."""


class ConnectionClosed(Exception):
    """The server has died, or the model's action has ended the session. `suspects.py` knows this class by name."""


class _Session:
    """One WebSocket, and so one instance of the server's environment."""

    def __init__(self, socket: "aiohttp.ClientWebSocketResponse") -> None:
        self._socket = socket
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        # Only a reader answers the server's pings. Without one, it hangs up while the model takes its time.
        self._reader = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        message = {"type": kind} if data is None else {"type": kind, "data": data}
        with contextlib.suppress(ConnectionError):  # A server that has hung up may have said why.
            await self._socket.send_str(json.dumps(message, default=str))
        text = await self._replies.get()
        if text is None:
            raise ConnectionClosed("the OpenEnv server has closed the session")
        reply = json.loads(text)
        if reply["type"] != "error":
            return reply["data"]
        error = reply["data"]
        if error.get("code") == "CAPACITY_REACHED":
            raise ServerFull(error["message"])
        if error.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise ConnectionClosed(error["message"])
        raise ServerRefused(f"{error['message']} {json.dumps(error['errors']) if error.get('errors') else ''}".strip())

    async def close(self) -> None:
        """Waits until the server hangs up, since only then has it room for the next session."""
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": "close"})
        await asyncio.wait([self._reader], timeout=_CLOSING_SECONDS)
        self._reader.cancel()

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if isinstance(message.data, str):
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


@contextlib.asynccontextmanager
async def _session_at(url: str) -> AsyncIterator[_Session]:
    import aiohttp

    async with aiohttp.ClientSession() as http, http.ws_connect(f"{url}/ws", max_msg_size=0) as socket:
        session = _Session(socket)
        try:
            yield session
        finally:
            await session.close()


async def _action_schema(url: str) -> dict[str, Any]:
    import aiohttp

    async with aiohttp.ClientSession(raise_for_status=True) as http, http.get(f"{url}/schema") as reply:
        return (await reply.json())["action"]


class OpenEnvServers:
    """Builds the environments of `openenv:URL,URL,...`. The episodes' places go round the servers."""

    def __init__(self, addresses: str, reset_arguments: dict[str, Any], most_episodes: int) -> None:
        if "seed" in reset_arguments:
            raise InputError("With a seed in environment_kwargs, all tasks would be one. Give the rows a seed column.")
        import aiohttp  # noqa: F401  Once, before the workers are forked.

        self._urls = [_as_http(address) for address in addresses.split(",")]
        self._reset_arguments = reset_arguments
        self._most_episodes = most_episodes

    def build(self, place: int | None) -> "OpenEnv":
        return OpenEnv(self._urls[(place or 0) % len(self._urls)], self._reset_arguments)

    def describe(self) -> tuple[list[dict[str, Any]], int]:
        """Returns the schemas of its tools, if it has any, and how many episodes can be under way at one time."""
        wanted = math.ceil(self._most_episodes / len(self._urls))
        offers = []
        for url in self._urls:
            try:
                offers.append(asyncio.run(_survey(url, wanted)))
            except ServerFull:
                raise InputError(
                    scrubbed(f"The OpenEnv server {url} has no free session. Close its other clients, or start ")
                    + "one for each task."
                ) from None
            except Exception as error:
                raise InputError(
                    scrubbed(f"No OpenEnv server answers at {url} ({first_line(error)}). Start it, or mend ")
                    + "environment_factory."
                ) from None
        actions, tools, sessions = zip(*offers, strict=True)
        if any(each != actions[0] for each in actions) or any(each != tools[0] for each in tools):
            raise InputError("The OpenEnv servers offer different actions. Give each environment a task of its own.")
        return tools[0], min(sessions) * len(self._urls)


async def _survey(url: str, wanted: int) -> tuple[dict[str, Any], list[dict[str, Any]], int]:
    """Returns a server's action schema, its tools, and how many of the wanted sessions it gives."""
    action = await asyncio.wait_for(_action_schema(url), _STARTING_SECONDS)
    sessions: list[_Session] = []
    async with contextlib.AsyncExitStack() as stack:
        # The protocol tells of a server's limit only when that is reached.
        while len(sessions) < wanted:
            try:
                async with asyncio.timeout(_STARTING_SECONDS):
                    session = await stack.enter_async_context(_session_at(url))
                    with contextlib.suppress(ServerRefused):  # Some have no state before their first reset.
                        await session.ask("state")
            except ServerFull:
                if not sessions:
                    raise
                break
            sessions.append(session)
        tools = []
        if action.get("title") in _ACTIONS_OF_MCP:
            listing = await asyncio.wait_for(sessions[0].ask("step", {"type": "list_tools"}), _STARTING_SECONDS)
            tools = [_schema_of(tool) for tool in listing["observation"]["tools"]]
    return action, tools, len(sessions)


def _schema_of(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _as_http(address: str) -> str:
    scheme, _, rest = address.strip().partition("://")
    if scheme not in ("http", "https", "ws", "wss"):
        raise InputError(
            "environment_factory takes a running server's address, as in openenv:http://127.0.0.1:8000, "
            f"but got {address!r:.80}."
        )
    return f"{scheme.replace('ws', 'http')}://{rest.rstrip('/').removesuffix('/ws')}"


class OpenEnv:
    """One episode. Its session lives in a thread, which goes on while the worker waits for the model."""

    def __init__(self, url: str, reset_arguments: dict[str, Any]) -> None:
        self._url = url
        self._reset_arguments = reset_arguments
        self._loop = EventLoop("openenv")
        self._stack = contextlib.AsyncExitStack()
        self._session: _Session
        self._action_schema: dict[str, Any]

    def reset(self, seed: int | None = None, **row: Any) -> str:
        self._action_schema = self._loop.run(_action_schema(self._url)).result()
        self._session = self._loop.run(self._stack.enter_async_context(_session_at(self._url))).result()
        columns = {name: value for name, value in row.items() if name != TASK_INDEX and value is not None}
        reply = self._ask("reset", {**self._reset_arguments, **columns, "seed": seed})
        opening = show_observation(reply["observation"])
        if reply.get("done"):
            raise ServerRefused(f"the episode has ended in its reset: {opening}")
        if self._action_schema.get("title") in _ACTIONS_OF_MCP:
            return opening
        return f"{opening}\n\n{instruction_for(self._action_schema)}".lstrip()

    def step(self, text: str) -> tuple[str, float | None, bool]:
        """Sends the model's turn as one action. An action that the server refuses makes the episode wrong.

        If the model could try again for nothing, then never moving would be its best way to avoid a step's cost.
        """
        reply = self._ask("step", read_action(text, self._action_schema))
        return show_observation(reply["observation"]), reply.get("reward"), bool(reply.get("done"))

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        reply = self._ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        result = _result_of_call(reply["observation"])
        result.reward = as_reward(reply.get("reward"))
        result.done = bool(reply.get("done"))
        return result

    def close(self) -> None:
        self._loop.run(self._stack.aclose()).result()
        self._loop.close()

    def _ask(self, kind: str, data: Action) -> dict[str, Any]:
        return self._loop.run(self._session.ask(kind, data)).result()


def _result_of_call(observation: dict[str, Any]) -> ToolResult:
    if error := observation.get("error"):
        if error["error_type"] in ("transport_error", "timeout"):
            return ToolResult.failed("service", error["message"], Suspect.EITHER)
        result = ToolResult.failed("exception", error["message"])
        result.is_over_arguments = error["error_type"] == "invalid_args" or "validation error" in error["message"]
        return result
    if "result" not in observation:
        return ToolResult(show_observation(observation))
    value = observation["result"]
    if not (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return ToolResult(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    result = ToolResult.of_blocks(value["content"])
    if value.get("is_error") or value.get("isError"):
        return ToolResult.failed("exception", without_marks(result.text, result.pictures))
    return result
