"""An MCP server on the official package: over stdio, or with a transport and a port as its arguments."""

import os
import sys
import time

from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("toy", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    if a == 13:
        os._exit(1)
    return a + b


@server.tool()
def die() -> str:
    """Ends the server."""
    os._exit(1)


@server.tool()
async def nap(seconds: float) -> str:
    """Blocks the whole server."""
    time.sleep(seconds)
    return "awake"


@server.tool()
def header(key: str, context: Context) -> str:
    """Returns a header of the request."""
    return context.request_context.request.headers[key]


if sys.argv[1:]:
    server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
