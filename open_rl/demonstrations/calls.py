"""Gives a row's tools, calls and results the form that they have in an episode."""

import itertools
from typing import Any

from open_rl.data.cells import structured, with_plain_floats
from open_rl.data.messages import Message
from open_rl.data.tool_text import calls_of, function_of
from open_rl.environments.schemas import Schema, properties_of, required_of
from open_rl.errors import InputError


def as_schemas(tools: list[Any]) -> list[Schema]:
    return [{"type": "function", "function": _without_nulls(with_plain_floats(function_of(tool)))} for tool in tools]


def _without_nulls(value: Any) -> Any:
    """Drops the keys that hold None. Arrow gives every mapping every key that any has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def checked_calls(turn: Message, place: str, schemas: list[Schema], is_from_arrow: bool) -> list[dict[str, Any]]:
    """Returns the turn's calls, without their ids and without the arguments that Arrow has filled in."""
    calls = []
    for call in calls_of(turn):
        given = (call.get("arguments") or call.get("parameters") or {}) if isinstance(call, dict) else None
        arguments = structured(given)
        if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
            raise InputError(f"{place}: a call needs a name, and its arguments as an object, but one is {call!r:.80}.")
        schema = _schema_of(call["name"], schemas)
        if is_from_arrow and isinstance(given, dict):
            required = required_of(schema) if schema else []
            arguments = _without_nulls(arguments) | {
                name: None for name in required if name in given and given[name] is None
            }
        elif schema:  # Wherever it is from, a null that the tool does not take cannot be meant.
            taken = properties_of(schema)
            arguments = {name: value for name, value in arguments.items() if value is not None or name in taken}
        function = {"name": call["name"], "arguments": with_plain_floats(arguments)}
        calls.append({"type": "function", "function": function})
    return calls


def _schema_of(name: str, schemas: list[Schema]) -> Schema | None:
    return next((schema for schema in schemas if schema["function"].get("name") == name), None)


def with_results_in_order(turns: list[Message]) -> list[Message]:
    """Sorts results by `tool_call_id` into their calls' order, since in an episode only the order pairs them."""
    ordered: list[Message] = []
    for is_result, members in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
        group = list(members)
        if is_result:
            calls = ordered[-1].get("tool_calls") if ordered else None
            ids = [call.get("id") for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
            if all(turn.get("tool_call_id") in ids for turn in group):
                group.sort(key=lambda turn: ids.index(turn.get("tool_call_id")))
            for turn in group:
                turn.pop("tool_call_id", None)
        ordered += group
    return ordered


def fits_plain_tags(call: dict[str, Any], schemas: list[Schema]) -> bool:
    """Whether the call has no argument but its tool's first, which is all that `<NAME>text</NAME>` can pass."""
    schema = _schema_of(call["name"], schemas)
    if schema is None:
        return len(call["arguments"]) <= 1
    first = [*required_of(schema), *properties_of(schema)][:1]
    return list(call["arguments"]) in ([], first)
