"""Turns OpenEnv's observations into text, and the model's text into its actions."""

import contextlib
import json
from typing import Any

Action = dict[str, Any]


def show_observation(observation: dict[str, Any]) -> str:
    """Returns an observation's fields as JSON, or its bare text if that is its only field.

    `metadata` is for the trainer, and may give the answer away. It is shown only where a server says all through it.
    """
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    shown = {name: value for name, value in (fields or observation.get("metadata") or {}).items() if value is not None}
    match list(shown.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(shown, ensure_ascii=False)


def instruction_for(schema: dict[str, Any]) -> str:
    """Tells the model how to write an action of this JSON schema."""
    fields = _fields_of(schema)
    if name := _whole_reply_field(schema):
        return f"Your whole reply is sent as `{name}`. {fields[name].get('description', '')}".rstrip()
    shown = {key: schema[key] for key in ("description", "required", "$defs", "anyOf", "oneOf") if key in schema}
    return f"Reply with one action, as a JSON object of this schema: {json.dumps({'properties': fields, **shown})}"


def read_action(text: str, schema: dict[str, Any]) -> Action:
    """Takes the last JSON object in the text. If an action needs only one field, that field's value will do."""
    text = text.strip()
    if name := _whole_reply_field(schema):
        # Such a text, say a program, may well have JSON in it.
        whole = _as_json(text)
        return whole if isinstance(whole, dict) and whole.keys() == {name} else {name: text}
    if objects := _objects_in(text):
        return objects[-1]
    name = _sole_field(schema)
    if name is None:
        raise ValueError("the reply has no JSON object, so it is no action")
    return {name: text if _is_free_text(_fields_of(schema)[name]) else _as_json(text)}


def _fields_of(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns an action's fields, but for `metadata`, which is not the model's to fill in."""
    return {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}


def _whole_reply_field(schema: dict[str, Any]) -> str | None:
    """Returns the name of the action's only field, if that is free text. The whole reply is then its value."""
    fields = _fields_of(schema)
    name = _sole_field(schema)
    return name if name and len(fields) == 1 and _is_free_text(fields[name]) else None


def _sole_field(schema: dict[str, Any]) -> str | None:
    """Returns the name of the one field that an action needs, if it needs only one."""
    names = schema.get("required") or list(_fields_of(schema))
    return names[0] if len(names) == 1 else None


def _is_free_text(field: dict[str, Any]) -> bool:
    return field.get("type") == "string" and "enum" not in field


def _as_json(text: str) -> Any:
    """Text that is no JSON stays text, such as the name of a direction."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _objects_in(text: str) -> list[Action]:
    """Returns the outermost JSON objects."""
    objects = []
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with contextlib.suppress(ValueError, RecursionError):
            found, end = json.JSONDecoder().raw_decode(text, start)
            objects.append(found)
        start = text.find("{", end)
    return objects
