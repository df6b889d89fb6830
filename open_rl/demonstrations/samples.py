"""Reads the lines of a run's traces and evals, of which those that were rewarded are demonstrations."""

from typing import Any

import numpy as np

from open_rl.data.messages import Message
from open_rl.data.row import Row
from open_rl.data.sections import ENDINGS, OPENINGS, with_its_opening
from open_rl.demonstrations.forms import IS_TRAINED, Conversation, Reading, StoredSample, sequences_of
from open_rl.demonstrations.turns import questions_in, read_turns
from open_rl.errors import InputError
from open_rl.pictures.picture import MARK, Picture
from open_rl.types import as_tokens

_USUAL_MIN_REWARD = 1.0
"""For a role, and for a line that does not say whether it is correct."""


def is_a_stored_sample(cells: Row) -> bool:
    return all(key in cells for key in ("prompt_tokens", "completion_tokens", "reward", "finish_reason"))


def too_low(reward: Any, min_reward: float) -> str:
    """Returns what is wrong with a row's reward, if anything."""
    try:
        return "" if float(reward) >= min_reward else f"with a reward below min_reward {min_reward:g}"
    except (TypeError, ValueError):
        return "with no reward"


def read_stored_sample(cells: Row, min_reward: float | None, pictures: dict[str, Picture]) -> Reading:
    try:
        return _read(cells, min_reward, pictures)
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise InputError(
            f"{cells.place} has a sample's columns, but not their form ({error!r:.80}). Remove prompt_tokens."
        ) from None


def _read(cells: Row, min_reward: float | None, pictures: dict[str, Picture]) -> Reading:
    messages = read_turns(cells.get("messages"), cells.place, []) if cells.get("messages") else []
    prompt_text = messages[-1]["content"].strip() if messages else cells.get("prompt")
    asked = questions_in(messages) or prompt_text
    lowest = _USUAL_MIN_REWARD if min_reward is None else min_reward
    roles = cells.get("roles") or {}
    good_roles = [role for role, reward in roles.items() if not too_low(reward, lowest)]

    if good_roles:
        problem = ""
    elif min_reward is None and "correct" in cells and not roles:
        problem = "" if cells.get("correct") else "that are not correct"
    else:
        problem = too_low(cells.get("reward"), lowest)
    if cells.get("finish_reason") == "length":
        problem = problem or "that were cut off"
    turns = _turns(cells, good_roles if roles else None)
    if problem or not turns:
        return Reading((), asked, problem or "that have no tokens")

    as_messages = _as_conversation(cells, messages) if messages and not roles else None
    seen = MARK.findall(str([prompt_text, messages, cells.get("opening"), cells.get("conversation")]))
    if seen:  # The stored tokens do not say which picture they stand for, so the messages are rendered anew.
        if as_messages is None or not pictures.keys() >= set(seen):
            return Reading((), asked, "whose pictures cannot be placed (only evals name them, and none of a tool's)")
        as_messages.pictures = pictures
        return Reading((as_messages,), asked)
    sample = StoredSample(sequences_of(turns), as_tokens(cells.get("prompt_tokens")), str(prompt_text), as_messages)
    return Reading((sample,), asked)


def _turns(cells: Row, roles: list[str] | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the whole prompt and the completion of each turn, or of each that one of these roles took."""
    plain = {"prompt_tokens": cells.get("prompt_tokens"), "completion_tokens": cells.get("completion_tokens")}
    turns = []
    history: list[int] = []
    for turn in cells.get("turns") or [plain]:
        prompt = (
            turn["prompt_tokens"] if "prompt_tokens" in turn else history[: turn["kept_tokens"]] + turn["new_tokens"]
        )
        history = prompt + turn["completion_tokens"]
        if prompt and turn["completion_tokens"] and (roles is None or turn["role"] in roles):
            turns.append((as_tokens(prompt), as_tokens(turn["completion_tokens"])))
    return turns


def _as_conversation(cells: Row, prompt: list[Message]) -> Conversation:
    last = prompt[-1] | {"content": prompt[-1]["content"] + (cells.get("opening") or "")}
    answer = [{"role": "assistant", "content": cells.get("completion"), "sampled": True}]
    messages = [*prompt[:-1], last]
    for turn in read_turns(cells.get("conversation") or answer, cells.place, []):
        if turn.pop("sampled", None) is not None:
            text = turn["content"]
            began_in_thinking = any(tag in text for tag in ENDINGS) and not any(tag in text for tag in OPENINGS)
            turn |= {"content": with_its_opening(text, began_in_thinking), IS_TRAINED: True}
        messages.append(turn)
    return Conversation(messages)
