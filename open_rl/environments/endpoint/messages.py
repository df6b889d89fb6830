"""Anthropic's Messages API. A message is a list of blocks, and tools' results are blocks of the user's."""

import itertools
import json
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from open_rl.environments.endpoint.dialect import (
    Conversations,
    Dialect,
    Fields,
    chat_content,
    chat_picture,
    chat_tool,
    chat_tool_choice,
    conversation_of,
    named_event,
    refuse_fields,
)
from open_rl.environments.endpoint.reply import Reply, chat_call
from open_rl.environments.endpoint.request import ChatRequest


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Source(BaseModel):
    type: Literal["base64", "url"]
    data: str = ""
    url: str | None = None


class _Block(BaseModel):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Fields = {}
    tool_use_id: str | None = None
    content: "list[_Block] | str | None" = None
    source: _Source | None = None


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: list[_Block] | str

    @property
    def blocks(self) -> list[_Block]:
        return [_Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    """The others are Anthropic's own, whose schemas we do not have."""
    name: str
    description: str | None = None
    input_schema: Fields


class _ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(BaseModel):
    format: Fields | None = None


class _Thread(BaseModel):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Request(BaseModel):
    """Its other fields mean what they do in chat completions."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    system: list[_Text] | str | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    thinking: Fields | None = None
    thread: _Thread | None = None
    output_config: _OutputConfig | None = None
    output_format: Fields | None = None
    """The older place of `output_config.format`."""


def _as_chat_fields(fields: Fields, earlier: Conversations) -> Fields:
    request = _Request.model_validate(fields)
    refuse_fields(fields, ("compaction", "container", "mcp_servers"))
    instructions = _text_of(request.system)
    tools = [chat_tool(tool.name, tool.description, tool.input_schema) for tool in request.tools or []]
    messages: list[Fields] = []
    if request.thread and request.thread.type == "continue":  # The client then sends only what is new.
        so_far = conversation_of(earlier, request.thread.previous_message_id, "thread.previous_message_id")
        instructions, tools = so_far["instructions"], so_far["tools"]
        messages += so_far["messages"]
    for role, members in itertools.groupby(request.messages, key=lambda message: message.role):
        blocks = [block for message in members for block in message.blocks]  # In this API they are one turn.
        messages += [_as_models_turn(blocks)] if role == "assistant" else _as_others_turns(role, blocks)

    choice = request.tool_choice or _ToolChoice()
    choices = {"auto": "auto", "none": "none", "any": "required", "tool": chat_tool_choice(choice.name)}
    answer_format = (request.output_config and request.output_config.format) or request.output_format
    return {
        **(request.model_extra or {}),
        "messages": messages,
        "instructions": instructions,
        "continue_final_message": request.messages[-1].role == "assistant",
        "tools": tools,
        "tool_choice": choices[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "stop": request.stop_sequences,
        "response_format": {"type": "json_schema", "json_schema": answer_format} if answer_format else None,
        "reasoning_effort": "none" if (request.thinking or {}).get("type") == "disabled" else None,
    }


def _as_models_turn(blocks: list[_Block]) -> Fields:
    return {
        "role": "assistant",
        "content": "".join(block.text for block in blocks),
        "reasoning_content": "".join(block.thinking for block in blocks),
        "tool_calls": [chat_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
    }


def _as_others_turns(role: str, blocks: list[_Block]) -> list[Fields]:
    turns = []
    for block in blocks:
        if block.type == "tool_result":
            turns.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _content_of(block.content)})
    if shown := [block for block in blocks if block.type in ("text", "image")]:
        turns.append({"role": role, "content": _content_of(shown)})
    return turns


def _content_of(content: list[_Block] | str | None) -> str | list[Fields]:
    if not isinstance(content, list):
        return content or ""
    pieces: list[str | Fields] = []
    for block in content:
        if block.type == "image":
            source = block.source or _Source(type="base64")
            pieces.append(chat_picture(source.url or f"data:;base64,{source.data}"))
        else:
            pieces.append(block.text)
    return chat_content(pieces, between_texts="\n\n")


def _text_of(content: list[_Text] | str | None) -> str:
    return "\n\n".join(block.text for block in content) if isinstance(content, list) else content or ""


def _stop_reason(reply: Reply) -> str:
    if reply.is_cut_off:
        return "max_tokens"
    if reply.calls:
        return "tool_use"
    return "stop_sequence" if reply.stop_string else "end_turn"


def _whole(reply: Reply, request: ChatRequest) -> Fields:
    blocks: list[Fields] = []
    if reply.thinking:
        # We never check the signature, but clients drop thinking that has none.
        blocks.append({"type": "thinking", "thinking": reply.thinking, "signature": reply.id})
    if reply.text or not reply.calls:
        blocks.append({"type": "text", "text": reply.text})
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": _stop_reason(reply),
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.usage.prompt_tokens, "output_tokens": reply.usage.reply_tokens},
    }


def _streamed(reply: Reply, request: ChatRequest) -> Iterator[bytes]:
    whole = _whole(reply, request)
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    begun = {**whole, **dict.fromkeys(ending), "content": [], "usage": {**whole["usage"], "output_tokens": 0}}
    yield named_event({"type": "message_start", "message": begun})
    for index, block in enumerate(whole["content"]):
        empty, deltas = _in_pieces(block)
        yield named_event({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
        for delta in deltas:
            yield named_event({"type": "content_block_delta", "index": index, "delta": delta})
        yield named_event({"type": "content_block_stop", "index": index})
    yield named_event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
    yield named_event({"type": "message_stop"})


def _in_pieces(block: Fields) -> tuple[Fields, list[Fields]]:
    """Returns the fields that a block starts without, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def _error(status: int, message: str, code: str | None) -> Fields:
    kind = "authentication_error" if status == 401 else "invalid_request_error"
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


MESSAGES = Dialect(_as_chat_fields, _whole, _streamed, _error)
