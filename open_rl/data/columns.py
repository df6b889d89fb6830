"""Recognises a row's columns: open-instruct's, verl's and GSM8K's."""

from dataclasses import dataclass
from typing import Any

from open_rl.data.settings import DataSettings
from open_rl.data.sources import WrittenFloat
from open_rl.errors import InputError

_PROMPT_COLUMNS = ("messages", "prompt", "question")
_ANSWER_COLUMNS = ("ground_truth", "reward_model", "answer")
_VERIFIER_COLUMNS = ("dataset", "data_source")


@dataclass
class Example:
    """A row as it is understood."""

    messages: list[dict[str, str]]
    ground_truth: str | list[str] | None
    verifier: str | list[str] | None
    is_chat: bool
    """Whether the source held messages rather than plain text."""
    columns: dict[str, Any]
    """The row's other columns, for reward functions."""


def understand(row: dict[str, Any], place: str, settings: DataSettings) -> Example:
    prompt_column = _find(row, settings.sft_messages_key, _PROMPT_COLUMNS, place)
    if prompt_column is None:
        raise InputError(f"{place} has no prompt among its columns {', '.join(row)}. Name it with sft_messages_key.")
    answer_column = _find(row, settings.ground_truths_key, _ANSWER_COLUMNS, place)
    verifier_column = _find(row, None, _VERIFIER_COLUMNS, place)
    answer = row[answer_column] if answer_column else None
    verifier = _text(row[verifier_column], place) if verifier_column else None
    if answer_column == "reward_model" and isinstance(answer, dict):
        answer = answer.get("ground_truth")
    elif answer_column == "answer" and isinstance(answer, str) and "####" in answer:
        answer, verifier = answer.rpartition("####")[2].strip(), verifier or "gsm8k"
    prompt = row[prompt_column]
    columns = {name: value for name, value in row.items() if name != prompt_column}
    return Example(_messages(prompt, place), _text(answer, place), verifier, isinstance(prompt, list), columns)


def _find(row: dict[str, Any], named: str | None, usual: tuple[str, ...], place: str) -> str | None:
    if named is not None and named not in row:
        raise InputError(f"{place} has no column {named}. Name one of its columns: {', '.join(row)}.")
    return named or next((column for column in usual if column in row), None)


def _text(value: Any, place: str) -> Any:
    if isinstance(value, list):
        return [_text(item, place) for item in value] or None
    if isinstance(value, dict):
        raise InputError(f"{place} holds an object where text is expected. Name the column with ground_truths_key.")
    if value is None:
        return None
    return (value.text if isinstance(value, WrittenFloat) else str(value)).strip() or None


def _messages(prompt: Any, place: str) -> list[dict[str, str]]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": str(prompt)}] if _text(prompt, place) else []
    for turn in prompt:
        if not (isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))):
            raise InputError(f"{place}: every message needs text under role and content, but one is {turn!r:.80}.")
    messages = [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
    # A last assistant turn is the reference answer, which the model must not see.
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
