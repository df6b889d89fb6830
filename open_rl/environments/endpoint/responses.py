"""OpenAI's Responses API. It lists a turn's thinking, its text and each of its calls as items of their own."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from open_rl.environments.endpoint.chat_completions import CHAT_COMPLETIONS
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


class _Part(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str


_Parts = list[Annotated[_Part | _Image, Field(discriminator="type")]]


class _Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts | str | None = None
    summary: _Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: _Parts | str | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Fields | None = None


class _NamedTool(BaseModel):
    type: Literal["function"]
    name: str


class _Text(BaseModel):
    format: Fields | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _Request(BaseModel):
    """Its other fields mean what they do in chat completions."""

    model_config = ConfigDict(extra="allow")

    input: list[_Item] | str = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    max_output_tokens: int | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None


def _as_chat_fields(fields: Fields, earlier: Conversations) -> Fields:
    request = _Request.model_validate(fields)
    refuse_fields(fields, ("conversation", "prompt", "background"))
    messages: list[Fields] = []
    if request.previous_response_id:
        messages += conversation_of(earlier, request.previous_response_id, "previous_response_id")["messages"]
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    messages += _as_messages(items)

    choice = request.tool_choice
    answer_format = request.text.format if request.text else None
    if answer_format and answer_format.get("type") == "json_schema":
        answer_format = {"type": "json_schema", "json_schema": answer_format}
    return {
        **(request.model_extra or {}),
        "messages": messages,
        "instructions": request.instructions,
        "tools": [chat_tool(tool.name, tool.description, tool.parameters) for tool in request.tools or []],
        "tool_choice": chat_tool_choice(choice.name) if isinstance(choice, _NamedTool) else choice,
        "max_tokens": request.max_output_tokens,
        "response_format": answer_format,
        "reasoning_effort": request.reasoning.effort if request.reasoning else None,
    }


def _as_messages(items: list[_Item]) -> list[Fields]:
    """The items of one turn become one message again, or a template would show them as several turns."""
    messages: list[Fields] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content_of(item.output)})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _content_of(item.content)})
        else:
            if not (messages and _goes_on_with(messages[-1], item)):
                messages.append({"role": "assistant"})
            _add_to_turn(messages[-1], item)
    return messages


def _goes_on_with(message: Fields, item: _Item) -> bool:
    """A turn begins with its thinking, and has one text."""
    has_second_text = item.type == "message" and "content" in message
    return message["role"] == "assistant" and item.type != "reasoning" and not has_second_text


def _add_to_turn(turn: Fields, item: _Item) -> None:
    if item.type == "reasoning":
        turn["reasoning_content"] = _content_of(item.content or item.summary)
    elif item.type == "function_call":
        turn.setdefault("tool_calls", []).append(chat_call(item.call_id, item.name, item.arguments))
    else:
        turn["content"] = _content_of(item.content)


def _content_of(content: _Parts | str | None) -> str | list[Fields]:
    if not isinstance(content, list):
        return content or ""
    return chat_content([chat_picture(part.image_url) if isinstance(part, _Image) else part.text for part in content])


def _output_of(reply: Reply) -> list[Fields]:
    items: list[Fields] = []
    if reply.thinking:
        # Some clients keep only the summary, and others only the content.
        thinking = {
            "summary": [{"type": "summary_text", "text": reply.thinking}],
            "content": [{"type": "reasoning_text", "text": reply.thinking}],
        }
        items.append({"type": "reasoning", "id": f"rs_{reply.id}", **thinking})
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        items.append({"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": [part]})
    for call in reply.calls:
        function = {"call_id": call.id, "name": call.name, "arguments": call.arguments_as_json}
        items.append({"type": "function_call", "id": f"fc_{call.id}", **function})
    return [{**item, "status": "completed"} for item in items]


def _whole(reply: Reply, request: ChatRequest) -> Fields:
    choice = request.tool_choice or "auto"
    return {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": 0,
        "model": request.model,
        "status": "incomplete" if reply.is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_off else None,
        "error": None,
        "output": _output_of(reply),
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.function.name},
        "tools": [{"type": "function", **tool["function"]} for tool in request.tools or []],
        "usage": {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.usage.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.usage.thinking_tokens},
            "total_tokens": reply.usage.total_tokens,
        },
    }


def _streamed(reply: Reply, request: ChatRequest) -> Iterator[bytes]:
    whole = _whole(reply, request)
    begun: Fields = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[tuple[str, Fields]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += [(name, {"output_index": index, **fields}) for name, fields in _events_of(item)]
    events.append((whole["status"], {"response": whole}))
    for number, (name, fields) in enumerate(events):
        yield named_event({"type": f"response.{name}", "sequence_number": number, **fields})


def _events_of(item: Fields) -> Iterator[tuple[str, Fields]]:
    """An item is added empty, filled, and done."""
    empty = {"summary": [], "content": [], "arguments": ""}
    yield (
        "output_item.added",
        {"item": {name: empty.get(name, item[name]) for name in item} | {"status": "in_progress"}},
    )
    own = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {**own, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**own, "name": item["name"], "arguments": item["arguments"]}
    elif item["type"] == "reasoning":
        # Only the summary is streamed, since a client that shows both would show the thinking twice.
        place = {**own, "summary_index": 0}
        yield from _events_of_part(item["summary"][0], "reasoning_summary_part", "reasoning_summary_text", place)
    else:
        place = {**own, "content_index": 0, "logprobs": []}
        yield from _events_of_part(item["content"][0], "content_part", "output_text", place)
    yield "output_item.done", {"item": item}


def _events_of_part(part: Fields, part_name: str, text_name: str, place: Fields) -> Iterator[tuple[str, Fields]]:
    yield f"{part_name}.added", {**place, "part": {**part, "text": ""}}
    yield f"{text_name}.delta", {**place, "delta": part["text"]}
    yield f"{text_name}.done", {**place, "text": part["text"]}
    yield f"{part_name}.done", {**place, "part": part}


RESPONSES = Dialect(_as_chat_fields, _whole, _streamed, CHAT_COMPLETIONS.error)
