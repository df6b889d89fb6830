"""What each API that we serve must bring, and what they have in common."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from open_rl.environments.endpoint.reply import Reply
from open_rl.environments.endpoint.request import ChatRequest

Fields = dict[str, Any]
Conversations = Mapping[str, list[Fields]]
"""By a reply's id, the chat messages up to and including it."""


class Dialect(NamedTuple):
    """Translates one API to and from the fields of chat completions."""

    as_chat_fields: Callable[[Fields, Conversations], Fields]
    """Raises `ValueError` for what cannot be served."""
    whole: Callable[[Reply, ChatRequest], Fields]
    streamed: Callable[[Reply, ChatRequest], Iterator[bytes]]
    """An engine returns a turn whole, so each of its parts comes in one piece."""
    error: Callable[[int, str, str | None], Fields]
    """Takes the status, the message and the code."""


def named_event(event: Fields) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def chat_tool(name: str, description: str | None, parameters: Fields | None) -> Fields:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def chat_tool_choice(name: str | None) -> Fields:
    return {"type": "function", "function": {"name": name}}
