"""Reads a prompt as messages: plain text, OpenAI's turns, or ShareGPT's."""

import re
from typing import Any

from open_rl.data.cells import as_text, column_key, structured
from open_rl.data.media import is_media_part
from open_rl.errors import InputError

Message = dict[str, Any]
"""Text under `role` and `content`, and whatever else the row has for the template, such as `tool_calls`."""

USUAL_ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {"developer": "system", "function": "tool", "environment": "tool", "ipython": "tool"}

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_WRITTEN_SHAREGPT = re.compile(r"""\s*\[\s*\{\s*["']from["']\s*:\s*["'](system|human|user)["']""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def parse_prompt(prompt: Any, place: str) -> Any:
    """Returns the cell, with messages that a table holds as text made a list again."""
    if isinstance(prompt, str) and (_WRITTEN_MESSAGES.match(prompt) or _WRITTEN_SHAREGPT.match(prompt)):
        prompt = structured(prompt)
        if isinstance(prompt, str):
            raise InputError(f"{place}: the prompt starts like a list of messages, but is none. Mend its JSON.")
    return prompt


def read_messages(prompt: Any, place: str) -> list[Message]:
    if prompt is None:
        return []
    if not isinstance(prompt, list | dict):
        return [{"role": "user", "content": prompt if isinstance(prompt, str) else as_text(prompt)}]
    return [_read_turn(turn, place) for turn in (prompt if isinstance(prompt, list) else [prompt])]


def _read_turn(turn: Any, place: str) -> Message:
    # Arrow gives every turn every key that any turn has, as None.
    given = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    fields = {column_key(name): value for name, value in given.items()}
    is_sharegpt = "role" not in fields and "from" in fields
    own_keys = ("from", "value") if is_sharegpt else ("role", "content")
    role = fields.get(own_keys[0])
    content = fields.get(own_keys[1])
    extras = {name: value for name, value in given.items() if column_key(name) not in (*own_keys, "role", "content")}
    if isinstance(content, list):  # `guesses.py` refuses such a row, unless its text is said to be enough.
        content = [part for part in content if not is_media_part(part)]
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    has_content = isinstance(role, str) and (own_keys[1] in map(column_key, turn) or "tool_calls" in extras)
    if not isinstance(role, str) or not has_content or isinstance(content, list | dict):
        raise InputError(f"{place}: every message needs text under role and content, but one is {turn!r:.80}.")
    role = role.strip().lower()
    if "tool_calls" in extras:
        extras["tool_calls"] = structured(extras["tool_calls"])
    return {
        "role": _SHAREGPT_ROLES.get(role, role) if is_sharegpt else role,
        "content": content if isinstance(content, str) else as_text(content) or "",
        **extras,
    }


def has_question(messages: list[Message]) -> bool:
    return any(turn["role"] != "system" and turn["content"].strip() for turn in messages)
