"""What each API that we serve must bring, and what they have in common."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from open_rl.environments.endpoint.reply import Reply
from open_rl.environments.endpoint.request import ChatRequest

Fields = dict[str, Any]
Conversations = Mapping[str, Fields]
"""By a reply's id, the chat fields of its request, with the reply as their last message."""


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


def refuse_fields(fields: Fields, names: tuple[str, ...]) -> None:
    """Refuses a request that sets any of these fields, which refer to what a provider keeps or runs itself."""
    for name in names:
        if fields.get(name):
            raise ValueError(f"{name} is not supported. Remove it")


def conversation_of(earlier: Conversations, reply_id: str, field_name: str) -> Fields:
    """Returns the conversation that an earlier reply ended. The id has its dialect's prefix, such as resp_."""
    conversation = earlier.get(reply_id.partition("_")[2])
    if conversation is None:
        raise ValueError(f"{field_name} names no reply of this episode")
    return conversation


def chat_tool(name: str, description: str | None, parameters: Fields | None) -> Fields:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def chat_tool_choice(name: str | None) -> Fields:
    return {"type": "function", "function": {"name": name}}


def chat_content(pieces: list[str | Fields], between_texts: str = "") -> str | list[Fields]:
    """Takes texts, and pictures as `chat_picture` returns them. Without any picture, the content is one text."""
    parts: list[Fields] = []
    for are_texts, members in itertools.groupby(pieces, key=lambda piece: isinstance(piece, str)):
        own: list[Any] = list(members)
        parts += [{"type": "text", "text": between_texts.join(own)}] if are_texts else own
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def chat_picture(url: str) -> Fields:
    return {"type": "image_url", "image_url": {"url": url}}
