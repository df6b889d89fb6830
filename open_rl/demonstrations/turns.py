"""Reads messages in the forms that data sets have them, and gives them all OpenAI's present one."""

from typing import Any

from open_rl.data.cells import column_key, structured
from open_rl.data.messages import OTHER_ROLE_NAMES, USUAL_ROLES, Message, read_messages
from open_rl.data.sections import leading_thought
from open_rl.demonstrations.calls import checked_calls, with_results_in_order
from open_rl.demonstrations.forms import IS_TRAINED
from open_rl.environments.schemas import Schema
from open_rl.errors import InputError

THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Many templates leave out a message whose role they do not know.
_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
    "human": "user",
    **OTHER_ROLE_NAMES,
}
_WEIGHTS = ("weight", "loss_weight")
_SAYS_NOT_TO_TRAIN = {"train": False, "training": False, "trainable": False, "loss": False, "masked": True}


def read_turns(cell: Any, place: str, schemas: list[Schema]) -> list[Message]:
    """Returns a cell's messages in OpenAI's form. The cell holds a list of them, or one."""
    given = cell if isinstance(cell, list) else [cell]
    is_from_arrow = all(isinstance(turn, dict) and "tool_calls" in turn for turn in given)
    turns = read_messages([_in_the_usual_form(turn, place) for turn in given], place)
    for turn in turns:
        turn["role"] = _ROLES.get(turn["role"], turn["role"])
        if turn["role"] not in USUAL_ROLES:
            raise InputError(
                f"{place} has a message of the role {turn['role']!r:.40}, and it is not known whether to train on "
                "that. Name it system, user, assistant or tool."
            )
    turns = with_results_in_order(turns)
    for turn in turns:
        if turn["role"] == "assistant":
            calls = checked_calls(turn, place, schemas, is_from_arrow)
            turn.pop("tool_calls", None)
            if calls:
                turn["tool_calls"] = calls
    return turns


def questions_in(messages: list[Message]) -> list[str]:
    """Returns the system's and the user's texts. Rows that share them are held out together."""
    return [turn["content"].strip() for turn in messages if turn["role"] in ("system", "user")]


def marked_as_trained(turns: list[Message]) -> list[Message]:
    """Marks the assistant's turns, but for those of `weight` 0, which is how OpenAI's format leaves one out."""
    return [
        turn | {IS_TRAINED: True} if turn["role"] == "assistant" and turn.get("weight") != 0 else turn for turn in turns
    ]


def marked_after_the_greeting(turns: list[Message]) -> list[Message]:
    """What the assistant says before the user's first turn answers no prompt, so it is only context."""
    start = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), 0)
    return turns[:start] + marked_as_trained(turns[start:])


def _in_the_usual_form(turn: Any, place: str) -> Any:
    if not isinstance(turn, dict):
        return turn
    fields = {column_key(name): value for name, value in turn.items() if value is not None}
    turn = _with_parts_apart(_with_tool_calls(turn, fields))
    return turn if _has_weight(fields, place) else turn | {"weight": 0}


def _has_weight(fields: dict[str, Any], place: str) -> bool:
    """Whether the turn is to be trained on. Each trainer has its own name for the field that leaves one out."""
    weights = [fields[name] for name in _WEIGHTS if name in fields]
    for weight in weights:
        if weight not in (0, 1):
            raise InputError(f"{place} has a message of weight {weight!r:.40}. Give 0 or 1.")
    return all(weights) and not any(fields.get(name) is value for name, value in _SAYS_NOT_TO_TRAIN.items())


def _with_tool_calls(turn: Message, fields: dict[str, Any]) -> Message:
    """Moves a call from OpenAI's older `function_call`, or from a ShareGPT turn of that name, to `tool_calls`."""
    if fields.get("from") == "function_call":
        value = fields.get("value")
        thought = leading_thought(value) if isinstance(value, str) else None
        calls = structured(thought.answer if thought else value)
        if isinstance(calls, dict | list):
            thinking = {"reasoning_content": thought.thinking} if thought else {}
            return {"role": "assistant", "content": "", "tool_calls": calls, **thinking}
    if "function_call" in fields:
        rest = {name: value for name, value in turn.items() if column_key(name) != "function_call"}
        return rest | {"tool_calls": [fields["function_call"]]}
    return turn


def _with_parts_apart(turn: Message) -> Message:
    """Moves the thinking and the calls among a content's parts to their own fields. Other parts stay."""
    if not isinstance(turn.get("content"), list):
        return turn
    turn = dict(turn)
    parts = []
    for part in turn["content"]:
        given = part if isinstance(part, dict) else {}
        kind = given.get("type")
        text = next((given[name] for name in ("text", "value", "thinking") if isinstance(given.get(name), str)), None)
        if text is not None and kind in THINKING_FIELDS:
            turn["reasoning_content"] = (turn.get("reasoning_content") or "") + text
        elif text is not None and kind == "tool_call":
            turn["tool_calls"] = [*(turn.get("tool_calls") or []), text]
        elif text is not None and kind == "text":
            parts.append({"type": "text", "text": text})
        else:
            parts.append(part)
    return turn | {"content": parts}
