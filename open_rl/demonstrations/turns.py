"""Reads messages in the forms that data sets have them, and gives them all OpenAI's present one."""

from typing import Any

from open_rl.data.cells import column_key, structured, with_plain_floats
from open_rl.data.messages import Message, read_messages
from open_rl.data.tool_text import calls_of, function_of
from open_rl.demonstrations.forms import IS_TRAINED
from open_rl.errors import InputError

THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["function", "function_response", "tool_response"], "tool"),
    "human": "user",
}
_OTHER_ROLES = ("system", "developer", "user", "tool", "environment", "ipython")


def read_turns(cell: Any, place: str, schemas: list[dict[str, Any]]) -> list[Message]:
    """Takes a list of messages, or one."""
    given = [_with_tool_calls(turn, place) for turn in (cell if isinstance(cell, list) else [cell])]
    turns = []
    for turn in read_messages(given, place):
        turn["role"] = _ROLES.get(turn["role"], turn["role"])
        if turn["role"] not in ("assistant", *_OTHER_ROLES):
            raise InputError(
                f"{place} has a message of the role {turn['role']!r:.40}, and it is not known whether to train on "
                "that. Name it system, user, assistant or tool."
            )
        if turn["role"] == "assistant":
            calls = [_checked_call(call, place, schemas) for call in calls_of(turn)]
            turn.pop("tool_calls", None)
            turn |= {"tool_calls": calls} if calls else {}
        turns.append(turn)
    return turns


def marked_as_trained(turns: list[Message]) -> list[Message]:
    """Marks the assistant's turns, but for those of `weight` 0, which is how OpenAI's format leaves one out."""
    return [
        turn | {IS_TRAINED: True} if turn["role"] == "assistant" and turn.get("weight") != 0 else turn for turn in turns
    ]


def as_schemas(tools: list[Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": _without_nulls(with_plain_floats(function_of(tool)))} for tool in tools]


def _without_nulls(value: Any) -> Any:
    """Arrow gives every schema every key that any has, as None."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _with_tool_calls(turn: Any, place: str) -> Any:
    """Moves a call from OpenAI's older `function_call`, or from a ShareGPT turn of that name, to `tool_calls`."""
    if not isinstance(turn, dict):
        return turn
    fields = {column_key(name): value for name, value in turn.items() if value is not None}
    if fields.get("weight", 1) not in (0, 1):
        raise InputError(f"{place} has a message of weight {fields['weight']!r:.40}. Give 0 or 1.")
    if fields.get("from") == "function_call":
        calls = structured(fields.get("value"))
        if isinstance(calls, dict | list):
            return {"role": "assistant", "content": "", "tool_calls": calls}
    if "function_call" in fields:
        rest = {name: value for name, value in turn.items() if column_key(name) != "function_call"}
        return rest | {"tool_calls": [fields["function_call"]]}
    return turn


def _checked_call(call: Any, place: str, schemas: list[dict[str, Any]]) -> dict[str, Any]:
    arguments = structured(call.get("arguments") or call.get("parameters") or {}) if isinstance(call, dict) else None
    if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
        raise InputError(f"{place}: a call needs a name, and its arguments as an object, but one is {call!r:.80}.")
    # Arrow also gives every call every argument that any has. One that the tool does not take cannot be meant.
    for schema in schemas:
        if schema["function"].get("name") == call["name"]:
            taken = (schema["function"].get("parameters") or {}).get("properties") or {}
            arguments = {name: value for name, value in arguments.items() if value is not None or name in taken}
    return {"type": "function", "function": {"name": call["name"], "arguments": with_plain_floats(arguments)}}
