"""A turn as an agent gets it, in no dialect yet."""

import json
from typing import Any, NamedTuple

from open_rl.data.messages import Message


class ReplyCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_as_json(self) -> str:
        return json.dumps(self.arguments)


class Usage(NamedTuple):
    prompt_tokens: int
    reply_tokens: int
    thinking_tokens: int
    """How many of the reply's are thinking."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens


class Reply(NamedTuple):
    """A turn, taken apart. It holds no time and nothing random, which could keep a run from repeating."""

    id: str
    thinking: str
    text: str
    """A malformed call stays in here, for the agent to deal with."""
    calls: list[ReplyCall]
    is_cut_off: bool
    stop_string: str | None
    """The request's stop string that has ended the reply, if one has."""
    usage: Usage

    def as_chat_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.text or (None if self.calls else "")}
        if self.thinking:
            # Servers differ in the field's name, and so do the clients that look for it.
            message |= {"reasoning_content": self.thinking, "reasoning": self.thinking}
        if self.calls:
            message["tool_calls"] = [chat_call(call.id, call.name, call.arguments_as_json) for call in self.calls]
        return message


def chat_call(call_id: str | None, name: str | None, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
