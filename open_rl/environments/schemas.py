"""Describes tools to the model, and casts the model's arguments to the types that they declare."""

import ast
import inspect
import json
import logging
from typing import Any

from transformers.utils import DocstringParsingException, get_json_schema

from open_rl.environments.user_code import Signature
from open_rl.errors import InputError, first_line

log = logging.getLogger(__name__)

Schema = dict[str, Any]
"""OpenAI's form: {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}."""


def schema_of(signature: Signature) -> Schema:
    """Returns what transformers, and so TRL, makes of the function's hints and its Google-style docstring."""

    def stand_in() -> None: ...

    stand_in.__name__ = signature.name
    stand_in.__doc__ = signature.doc
    stand_in.__annotations__ = {each.name: each.annotation for each in signature.parameters}
    stand_in.__annotations__ |= {"return": signature.returns} if signature.returns else {}
    vars(stand_in)["__signature__"] = inspect.Signature(signature.parameters)
    try:
        try:
            return get_json_schema(stand_in)
        except DocstringParsingException:
            log.warning(
                "The tool %s lacks a docstring that describes each argument under Args:, so the model sees only their "
                "names and types.",
                signature.name,
            )
            summary = (signature.doc or signature.name).partition("Args:")[0]
            lines = "".join(f"    {each.name}: {each.name}\n" for each in signature.parameters)
            stand_in.__doc__ = f"{summary}\n\nArgs:\n{lines}" if lines else summary
            return get_json_schema(stand_in)
    except Exception as error:
        raise InputError(
            f"The tool {signature.name} cannot be described: {first_line(error)} Mend its hints."
        ) from None


def name_of(schema: Schema) -> str:
    return schema["function"]["name"]


def properties_of(schema: Schema) -> dict[str, Any]:
    return (schema["function"].get("parameters") or {}).get("properties") or {}


def required_of(schema: Schema) -> list[str]:
    return (schema["function"].get("parameters") or {}).get("required") or []


def leading_key(object_schema: Any) -> str | None:
    """Returns the first property of a JSON object's schema, if every such object has it."""
    match object_schema:
        case {"properties": dict(properties), "required": list(required)} if properties:
            first = next(iter(properties))
            return first if first in required else None
    return None


def fits(arguments: dict[str, Any], schema: Schema) -> bool:
    """Whether these are all the arguments that the tool needs, and only ones that it has."""
    return set(required_of(schema)) <= arguments.keys() <= properties_of(schema).keys()


def cast_arguments(arguments: dict[str, Any], schema: Schema, are_text: bool = False) -> dict[str, Any]:
    """Returns the arguments in the types that the schema declares. What cannot be cast is left for the tool to refuse.

    Tags and XML hold only text, and models quote numbers. `are_text` says that the form of the call has no other way
    to write None than as text.
    """
    properties = properties_of(schema)
    return {name: _cast(value, properties.get(name, {}), are_text) for name, value in arguments.items()}


def _cast(value: Any, declared: Any, is_text: bool = False) -> Any:
    kinds = _kinds_of(declared)
    if kinds - {"null"} == {"string"} and type(value) in (int, float):
        return str(value)
    if "integer" in kinds and type(value) is float and value.is_integer():
        return int(value)
    if "array" in kinds and isinstance(value, list):
        return [_cast(item, declared.get("items")) for item in value]
    if not isinstance(value, str) or not kinds:
        return value
    if "string" in kinds:
        return None if is_text and "null" in kinds and value.strip() in ("None", "null") else value
    literal = _literal(value.strip().lower() if kinds - {"null"} == {"boolean"} else value.strip())
    return value if isinstance(literal, str) else _cast(literal, declared)


def _kinds_of(declared: Any) -> set[str]:
    """Returns the JSON types that a property allows. Nothing means any."""
    if not isinstance(declared, dict):
        return set()
    own = declared.get("type") or []
    kinds = {str(kind) for kind in (own if isinstance(own, list) else [own])}
    for option in (*declared.get("anyOf", ()), *declared.get("oneOf", ())):
        kinds |= _kinds_of(option)
    return kinds | {"null"} if kinds and declared.get("nullable") else kinds


def _literal(text: str) -> Any:
    """Reads JSON, or a value as Python prints it, which is how some templates write arguments. Nothing is run."""
    if text in ("None", "none"):
        return None
    for read in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(read(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
