"""What an agent may ask, in the fields of OpenAI's chat completions. Every dialect is translated into those."""

import itertools
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from open_rl.data.cells import structured
from open_rl.data.messages import Message
from open_rl.environments.schemas import Schema, leading_key, name_of
from open_rl.pictures.picture import Picture
from open_rl.pictures.reader import PictureReader

# Fields that would change the distribution that is trained on, or need more than one plain sample.
_MUST_BE_UNSET = (
    *("logit_bias", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "functions"),
    # These are vLLM's own, which clients send as `extra_body`.
    *("repetition_penalty", "min_p", "top_k", "min_tokens", "bad_words", "allowed_token_ids", "structured_outputs"),
    *("guided_choice", "guided_json", "guided_regex", "guided_grammar", "stop_token_ids"),
)
_SETTINGS_INSTEAD = {"chat_template": "chat_template_name", "chat_template_kwargs": "chat_template_kwargs"}
_NEUTRAL = {"repetition_penalty": 1, "top_k": -1}


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Address(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Address | str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Image, Field(discriminator="type")]] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def for_template(self, pictures: PictureReader) -> Message:
        content = self.content or ""
        if isinstance(content, list):
            content = pictures.text_of([part.model_dump() for part in content])
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        if thinking := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = thinking
        if self.tool_calls:
            functions = [
                {"name": call.function.name, "arguments": structured(call.function.arguments)}
                for call in self.tool_calls
            ]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message


class _NamedTool(BaseModel):
    type: Literal["function"]
    function: _Function


class _AnswerFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    @property
    def _schema(self) -> dict[str, Any]:
        schema = (self.json_schema or {}).get("schema")
        return schema if isinstance(schema, dict) else {}

    @property
    def start(self) -> str:
        """What every answer of this format begins with, if anything."""
        if self.type == "text":
            return ""
        # Without a type of its own, a schema such as `anyOf` may allow anything.
        kind = self._schema.get("type") if self._schema else "object"
        if kind == "object" and (key := leading_key(self._schema)):  # Without it, small models copy the schema.
            return f"{{{json.dumps(key, ensure_ascii=False)}:"
        return {"object": "{", "array": "["}.get(str(kind), "")

    @property
    def instructions(self) -> str | None:
        if not self._schema:
            return None
        schema = json.dumps(self._schema, ensure_ascii=False)
        return f"Give your final answer as JSON, and nothing else. It must follow this schema:\n{schema}"


class ChatRequest(BaseModel):
    """One request. Building it raises pydantic's `ValidationError` for what cannot be served."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    instructions: str | None = None
    """The system prompt of the dialects that keep it apart from the messages."""
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _AnswerFormat | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    temperature: float | None = None
    top_p: float | None = None

    @model_validator(mode="after")
    def _refuse_what_is_not_served(self) -> "ChatRequest":
        for name in _MUST_BE_UNSET:
            value = (self.model_extra or {}).get(name)
            if value and value != _NEUTRAL.get(name):
                raise ValueError(f"{name} is not supported, since the samples are trained on as they are. Remove it")
        for name, setting in _SETTINGS_INSTEAD.items():
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} cannot be part of a request. Give the run the setting {setting} instead")
        functions = [tool.get("function") for tool in self.tools or []]
        if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            raise ValueError('each tool must be {"type": "function", "function": {"name": ...}}')
        if self.must_call and not self.tools:
            raise ValueError("tool_choice asks for a call, but there are no tools")
        if isinstance(self.tool_choice, _NamedTool) and self.only_tool is None:
            raise ValueError(f"tool_choice names {self.tool_choice.function.name}, which is not among the tools")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def only_tool(self) -> Schema | None:
        """The tool that a call must go to, if there is no choice."""
        tools = self.tools or []
        if isinstance(self.tool_choice, _NamedTool):
            return next((tool for tool in tools if name_of(tool) == self.tool_choice.function.name), None)
        return tools[0] if len(tools) == 1 else None

    @property
    def wants_one_call(self) -> bool:
        return self.parallel_tool_calls is False or isinstance(self.tool_choice, _NamedTool)


class RequestReader:
    """Reads one agent's requests. Each repeats the whole conversation, of which only the new messages are checked."""

    def __init__(self, pictures: dict[str, Picture]) -> None:
        """It adds to `pictures` those that the agent sends. They must be in the request, and never in a file."""
        self._pictures = PictureReader(pictures, folder=None)
        self._raw: list[Any] = []
        """The last request's messages, as they came."""
        self._messages: list[Message] = []

    def read(self, fields: dict[str, Any]) -> tuple[ChatRequest, list[Message]]:
        """Returns the request, and all its messages as a template takes them. Raises `ValueError`."""
        known = self._count_known(fields.get("messages"))
        try:
            request = ChatRequest.model_validate(
                {**fields, "messages": fields["messages"][known:]} if known else fields
            )
        except ValidationError:
            ChatRequest.model_validate(fields)  # This error counts the messages from their start.
            raise
        self._messages = self._messages[:known] + _for_template(request.messages, self._pictures)
        self._raw = fields["messages"]
        return request, _after_instructions(request.instructions, self._messages)

    def _count_known(self, raw: Any) -> int:
        known = len(self._raw)
        if not (isinstance(raw, list) and len(raw) > known and raw[:known] == self._raw):
            return 0
        # Results are paired with their calls, so the two must be read together.
        begins_with_a_result = isinstance(raw[known], dict) and raw[known].get("role") == "tool"
        return 0 if begins_with_a_result else known


def for_template(chat_message: dict[str, Any]) -> Message:
    return _Message.model_validate(chat_message).for_template(PictureReader(folder=None))


def _after_instructions(instructions: str | None, messages: list[Message]) -> list[Message]:
    """Puts the instructions first. They join any system turn that is there, since some templates take only one."""
    if not instructions:
        return messages
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{instructions}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _for_template(messages: list[_Message], pictures: PictureReader) -> list[Message]:
    """Returns the messages as a template takes them.

    Templates show results without their ids, so results are put in the order of their calls, and named after them.
    """
    read: list[Message] = []
    calls: list[_ToolCall] = []
    for is_result, members in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        turns = list(members)
        if is_result:
            read += _in_the_order_of(calls, turns, pictures)
        else:
            calls = turns[-1].tool_calls or []
            read += [turn.for_template(pictures) for turn in turns]
    return read


def _in_the_order_of(calls: list[_ToolCall], results: list[_Message], pictures: PictureReader) -> list[Message]:
    places = {call.id: place for place, call in enumerate(calls) if call.id}
    if len(places) < len(calls) or not all(result.tool_call_id in places for result in results):
        return [result.for_template(pictures) for result in results]
    ordered = sorted(results, key=lambda result: places[result.tool_call_id or ""])
    return [
        {**each.for_template(pictures), "name": calls[places[each.tool_call_id or ""]].function.name}
        for each in ordered
    ]
