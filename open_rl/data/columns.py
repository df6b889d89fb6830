"""Recognises a row's columns: open-instruct's, verl's, TRL's, GSM8K's, MATH's and IFEval's."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

from open_rl.data.boxed import last_boxed
from open_rl.data.settings import DataSettings
from open_rl.errors import InputError

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
ANSWER_COLUMNS = ("ground_truth", "reward_model", "answer", "solution")
VERIFIER_COLUMNS = ("verifier", "dataset", "data_source")
_GSM8K_ENDING = re.compile(r"####[ \t]*([^\sa-zA-Z#][^\n#]{0,40})\s*\Z")
_WRITTEN_TEXTS = re.compile(r"""\[["'][^{]""")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class WrittenFloat(float):
    """A number that remembers its spelling, so that an answer `0.50` stays `0.50`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


@dataclass
class Example:
    """A row as it is understood."""

    messages: list[dict[str, str]]
    ground_truth: Any
    """Text, or a list of texts for several verifiers. An object stays one, for a reward function."""
    verifier: str | list[str] | None
    """What the row names."""
    usual_verifier: str | None
    """What rows of its layout are checked with, if neither it nor the settings name one."""
    is_chat: bool
    """Whether the source held messages rather than plain text."""
    columns: dict[str, Any]
    """The row's other columns, for reward functions."""


def column_key(name: Any) -> str:
    """Headers are typed by people: `Ground Truth` is `ground_truth`."""
    return "_".join(str(name).replace("-", " ").split()).casefold()


def read_example(row: dict[str, Any], place: str, settings: DataSettings) -> Example:
    names = {column_key(name): name for name in row}

    def find(named: str | None, usual: tuple[str, ...]) -> tuple[str | None, Any]:
        for key in [column_key(named)] if named else usual:
            if key in names and len(names) < len(row) and sum(column_key(name) == key for name in row) > 1:
                raise InputError(f"{place} has two columns that both spell {key}. Rename one.")
            if key in names and not _is_blank(row[names[key]]):
                return key, row[names[key]]
        return None, None

    prompt_key, prompt = find(settings.sft_messages_key, PROMPT_COLUMNS)
    # Where an answer column is blank, a worked solution beside it is no stand-in.
    has_answer_column = any(key in names for key in ANSWER_COLUMNS[:-1])
    answer_key, answer = find(settings.ground_truths_key, ANSWER_COLUMNS[:-1] if has_answer_column else ANSWER_COLUMNS)
    verifier = _text(find(settings.verifier_key, VERIFIER_COLUMNS)[1])
    usual = "math" if prompt_key == "problem" else None
    if isinstance(verifier, str) and verifier.startswith("["):
        verifier = _structured(verifier)
    if answer_key == "reward_model":
        answer = _structured(answer)
        answer = answer.get("ground_truth") if isinstance(answer, dict) else answer
    elif isinstance(answer, str) and (isinstance(verifier, list) or _WRITTEN_TEXTS.match(answer)):
        answer = _structured(answer)
    elif answer_key in ("answer", "solution") and isinstance(answer, str):
        if answer_key == "solution" and (boxed := last_boxed(answer)) is not None:
            answer = boxed
            usual = "math"
        elif final := _GSM8K_ENDING.search(answer):
            answer = final[1]
            usual = "gsm8k"
        elif answer_key == "solution" and usual == "math" and len(answer.split()) > 8:
            answer = None  # A worked solution with no box.
    elif answer is None and "instruction_id_list" in names:
        kinds, arguments = (_structured(row.get(names.get(key, key))) for key in ("instruction_id_list", "kwargs"))
        answer = repr([{"instruction_id": kinds, "kwargs": arguments}]) if kinds else None
        usual = "ifeval"
    if not all(isinstance(name, str) for name in (verifier if isinstance(verifier, list) else [verifier or ""])):
        raise InputError(f"{place} must name its verifier with text, but has {verifier!r:.80}.")
    if isinstance(prompt, str) and _WRITTEN_MESSAGES.match(prompt):
        prompt = _structured(prompt)
        if isinstance(prompt, str):
            raise InputError(f"{place}: the prompt starts like a list of messages, but is none. Mend its JSON.")
    is_chat = isinstance(prompt, list | dict)
    columns = {str(name).strip(): value for name, value in row.items() if column_key(name) != prompt_key}
    if "extra_info" in columns:
        columns["extra_info"] = _structured(columns["extra_info"])
    return Example(_messages(prompt, place), _text(answer), verifier, usual, is_chat, columns)


def _is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def _structured(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _text(value: Any) -> Any:
    if _is_blank(value):
        return None
    if isinstance(value, list):
        return [_text(item) for item in value]
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    return value if isinstance(value, dict) else json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _messages(prompt: Any, place: str) -> list[dict[str, str]]:
    if not isinstance(prompt, list | dict):
        return (
            []
            if prompt is None
            else [{"role": "user", "content": prompt if isinstance(prompt, str) else _text(prompt)}]
        )
    messages = []
    for turn in prompt if isinstance(prompt, list) else [prompt]:
        fields = {column_key(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
        role = fields.get("role")
        content = fields.get("content")
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or "content" not in fields or isinstance(content, list | dict):
            raise InputError(f"{place}: every message needs text under role and content, but one is {turn!r:.80}.")
        messages.append(
            {"role": role.strip().lower(), "content": content if isinstance(content, str) else _text(content) or ""}
        )
    # A last assistant turn is the reference answer, which the model must not see.
    messages = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    return messages if any(turn["role"] != "system" and turn["content"].strip() for turn in messages) else []
