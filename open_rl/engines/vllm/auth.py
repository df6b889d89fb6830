"""Runs inside vLLM's HTTP server. vLLM's own API key leaves its control routes open."""

import hmac
import os
from typing import Any

TOKEN_VARIABLE = "OPEN_RL_ENGINE_TOKEN"


class RequireToken:
    """ASGI middleware that guards every route."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This engine needs its run's token."})
