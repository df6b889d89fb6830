"""The built-in `generic_mcp`: the tools of an MCP server, through the official client."""

import asyncio
import contextlib
import json
import math
import re
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from open_rl.environments.results import ToolResult
from open_rl.environments.schemas import Schema
from open_rl.errors import InputError, first_line
from open_rl.pictures.picture import without_marks
from open_rl.processes.suspects import Suspect
from open_rl.secrecy import scrubbed
from open_rl.settings import Settings, setting

_STARTING_SECONDS = 120
_MOST_SPARE_PROCESSES = 8


@dataclass(frozen=True)
class MCPSettings(Settings):
    """What `tool_configs` may give `generic_mcp`. The names are open-instruct's."""

    transport: str | None = setting(
        None,
        "How to reach the server. Unset, it is stdio with a command, and else http.",
        choices=("http", "sse", "stdio"),
    )
    server_url: str | None = setting(None, "The server's address, for http and sse.")
    headers: dict[str, str] = setting({}, "Sent with each request to server_url. Their values are secrets.")
    command: str | None = setting(None, "The program that starts the server, for stdio.")
    args: list[str] = setting([], "The command's arguments.")
    env: dict[str, str] = setting({}, "Environment variables for the command.")
    tool_name: str | None = setting(None, "Offer only this one of its tools.")
    timeout: float | None = setting(None, "Seconds for one call. Unset, it is tool_timeout.", above=0)
    max_retries: int = setting(3, "Further tries when the connection is lost, or the server fails.", minimum=0)
    retry_backoff: float = setting(
        0.5, "Seconds before the first retry; each later one waits twice as long.", minimum=0
    )

    def check(self) -> None:
        needs_command = self.transport == "stdio" or (self.transport is None and self.command is not None)
        needed, other = (self.command, self.server_url) if needs_command else (self.server_url, self.command)
        if not needed or other:
            raise InputError(
                'generic_mcp needs one server in tool_configs: {"server_url": "http://HOST/mcp"}, '
                'or {"command": "python", "args": ["server.py"]}.'
            )
        for name, given in [("headers", self.headers), ("env", self.env)]:
            if not (isinstance(given, dict) and all(isinstance(text, str) for text in [*given, *given.values()])):
                raise InputError(f'generic_mcp takes {name} as a mapping from names to text, such as {{"Name": "7"}}.')
        if self.headers and self.command:
            raise InputError("generic_mcp sends headers only to a server_url. Give a command its secrets in env.")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[!-9;-~]+", name) and re.fullmatch(r"([!-~]+( +[!-~]+)*)?", value)):
                raise InputError(
                    f"generic_mcp cannot send the header {name!r:.80}. Remove its line breaks, the spaces around it "
                    "and what is not ASCII."
                )


class _Connection:
    """One session with the server. For a command, that is a process of its own."""

    def __init__(self, settings: MCPSettings) -> None:
        self._settings = settings
        self._client: asyncio.Future = asyncio.get_running_loop().create_future()
        self.holder = asyncio.create_task(self._hold())
        self._users = 0
        self._is_retired = False

    @property
    def takes_calls(self) -> bool:
        return not (self._is_retired or self.holder.done())

    def retire(self) -> None:
        """Has it disconnect once the calls that are under way have ended."""
        self._is_retired = True
        if not self._users:
            self.disconnect()

    def disconnect(self) -> None:
        # A second cancellation would break into the client's ending of a process that hangs, and leave that running.
        if not self.holder.cancelling():
            self.holder.cancel()

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        self._users += 1
        try:
            # A call that gives up must not take the others' connection with it.
            yield await asyncio.wait_for(asyncio.shield(self._client), _STARTING_SECONDS)
        finally:
            self._users -= 1
            if self._is_retired:
                self.retire()

    async def _hold(self) -> None:
        """Keeps the client connected until this task is cancelled. Only the task that entered it may leave it."""
        from mcp import Client

        try:
            async with Client(_transport(self._settings)) as connected:
                self._client.set_result(connected)
                await asyncio.Event().wait()
        except Exception as error:
            with contextlib.suppress(asyncio.InvalidStateError):  # Then the calls under way hear of it.
                self._client.set_exception(error)


class MCPServer:
    """The tools of one MCP server. All episodes share a connection, which is made anew if it is lost or hangs."""

    timeout: float | None = math.inf
    """It times each call itself, so that waiting for a connection does not count."""

    def __init__(self, settings: MCPSettings, call_name: str | None, tool_timeout: float) -> None:
        try:
            import mcp  # noqa: F401
        except ImportError:
            raise InputError("generic_mcp needs the mcp package. Install open-rl's mcp extra.") from None
        self.pauses = [settings.retry_backoff * 2**number for number in range(settings.max_retries)]
        self._seconds = settings.timeout or tool_timeout
        self._settings = settings
        self._call_name = call_name if settings.tool_name and call_name != "generic_mcp" else None
        self._shared: _Connection | None = None
        self._open: set[_Connection] = set()
        self._lost: set[str] = set()
        """The calls, as JSON, whose last try lost the connection."""
        self._one_at_a_time = asyncio.Lock()
        self._timed_out: set[str] = set()
        """The calls that have run out of time, and have not worked since."""
        # Behind an address is one server, which two such calls would share after all.
        self._spare_connections = asyncio.Semaphore(_MOST_SPARE_PROCESSES if settings.command else 1)

    def start(self) -> None:
        """It has connected for its schemas already."""

    def close(self) -> None:
        """`disconnect` has left nothing."""

    async def disconnect(self) -> None:
        while self._open:
            for connection in self._open:
                connection.disconnect()
            await asyncio.wait([connection.holder for connection in self._open])

    async def schemas(self) -> list[Schema]:
        settings = self._settings
        tools = []
        try:
            async with asyncio.timeout(_STARTING_SECONDS), self._shared_connection().client() as client:
                page = await client.list_tools()
                tools += page.tools
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            server = settings.server_url or settings.command
            advice = "Mend tool_configs." if settings.command else "Mend its server_url or headers in tool_configs."
            raise InputError(
                scrubbed(f"The MCP server {server} does not answer ({_reason(error)}). {advice}")
            ) from None
        chosen = [tool for tool in tools if settings.tool_name in (None, tool.name)]
        if not chosen:
            names = ", ".join(tool.name for tool in tools) or "none"
            raise InputError(f"The MCP server has no tool {settings.tool_name or 'at all'}. Its tools: {names}.")
        functions = [
            {
                "name": self._call_name or tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema,
            }
            for tool in chosen
        ]
        return [{"type": "function", "function": function} for function in functions]

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        key = json.dumps([name, arguments], default=str)
        if key in self._timed_out:
            result = await self._call_alone(name, arguments)
        else:
            # A call that ends the server takes all others with it. So those that were lost are made again one by one.
            async with self._one_at_a_time if key in self._lost else contextlib.nullcontext():
                result = await self._call(self._shared_connection(), name, arguments)
        self._lost.discard(key)
        if result.failure is None:
            self._timed_out.discard(key)
        elif result.failure == "timeout":
            self._timed_out.add(key)
        elif result.suspect is Suspect.EITHER:
            self._lost.add(key)
        return result

    async def _call_alone(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Repeats a call that timed out on a connection of its own, to see if it hangs or only waited for another."""
        async with self._spare_connections:
            connection = self._connect()
            try:
                return await self._call(connection, name, arguments)
            finally:
                connection.retire()

    async def _call(self, connection: _Connection, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            async with connection.client() as client:
                return await self._ask(connection, client, name, arguments)
        except Exception as error:  # It has not connected, so the model's call has had no part in this.
            return _gone(connection, error, Suspect.MACHINERY)

    async def _ask(self, connection: _Connection, client: Any, name: str, arguments: dict[str, Any]) -> ToolResult:
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
        from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, REQUEST_TIMEOUT

        try:
            async with asyncio.timeout(self._seconds):
                reply = await client.call_tool(self._settings.tool_name or name, arguments)
        except TimeoutError:
            connection.retire()  # The call may still hold the server's loop, a thread or a lock.
            return ToolResult.failed("timeout", f"no result within {self._seconds:g} s", Suspect.PROBABLY_MODEL)
        except SessionNotFoundError as error:
            return _gone(connection, error, Suspect.MACHINERY)
        except ConnectionClosedError as error:
            return _gone(connection, error, Suspect.EITHER)
        except MCPError as error:
            # The client reports any HTTP status, be it 429 or 503, as an internal error.
            if error.code in (INTERNAL_ERROR, REQUEST_TIMEOUT):
                return ToolResult.failed("service", _reason(error), Suspect.EITHER)
            result = ToolResult.failed("exception", _reason(error))
            result.is_over_arguments = error.code == INVALID_PARAMS
            return result
        except Exception as error:
            return _gone(connection, error, Suspect.EITHER)
        result = ToolResult.of_blocks([block.model_dump() for block in reply.content])
        if not reply.is_error:
            return result
        text = without_marks(result.text, result.pictures)
        result = ToolResult.failed("exception", text)
        result.is_over_arguments = "validation error" in text.lower()  # As the official servers word it.
        return result

    def _shared_connection(self) -> _Connection:
        if self._shared is None or not self._shared.takes_calls:
            self._shared = self._connect()
        return self._shared

    def _connect(self) -> _Connection:
        connection = _Connection(self._settings)
        self._open.add(connection)
        connection.holder.add_done_callback(lambda _: self._open.remove(connection))
        return connection


def _gone(connection: _Connection, error: Exception, suspect: Suspect) -> ToolResult:
    connection.retire()
    return ToolResult.failed("service", f"the tool's server is gone ({_reason(error)})", suspect)


@contextlib.asynccontextmanager
async def _transport(settings: MCPSettings) -> AsyncIterator[Any]:
    import httpx2
    from mcp.client.sse import sse_client
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    async with contextlib.AsyncExitStack() as stack:
        transport: Any
        if settings.command:
            command = StdioServerParameters(command=settings.command, args=settings.args, env=settings.env or None)
            transport = stdio_client(command, errlog=sys.__stderr__ or sys.stderr)
        elif settings.transport == "sse":
            transport = sse_client(str(settings.server_url), headers=settings.headers)
        else:
            # With the usual 100 connections, a call could run out of time while it waits for one.
            http = httpx2.AsyncClient(
                headers=settings.headers,
                timeout=httpx2.Timeout(_STARTING_SECONDS, read=None),
                limits=httpx2.Limits(max_connections=None),
            )
            await stack.enter_async_context(http)
            transport = streamable_http_client(str(settings.server_url), http_client=http)
        yield await stack.enter_async_context(transport)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
