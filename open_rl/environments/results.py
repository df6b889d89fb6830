"""What a tool or an environment answers, and how a user's return value becomes that."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from open_rl.pictures.picture import BadPicture, Picture, split_at_marks, without_marks
from open_rl.pictures.reader import PictureReader, are_parts, is_an_image
from open_rl.processes.suspects import Suspect


class Step(NamedTuple):
    """What a tool may return in place of plain text, to give a reward or to end the episode."""

    observation: Any
    reward: float | None = None
    done: bool = False


@dataclass
class ToolResult:
    """The answer to one call, or to one turn of a text environment."""

    text: str
    reward: float | None = None
    done: bool = False
    failure: str | None = None
    """malformed, unknown, exception, timeout, crash, service or sandbox. The text then says what has happened."""
    is_cut: bool = False
    suspect: Suspect | None = None
    """Whom the failure points at. The model is told only of its own."""
    pictures: dict[str, Picture] = field(default_factory=dict)
    """The pictures that the text has marks for."""
    retry_after: float = 0.0
    is_over_arguments: bool = False
    """Whether the error is of a kind that wrong arguments cause, as a `ValueError` is."""

    def __post_init__(self) -> None:
        if self.failure and self.suspect is None:
            self.suspect = Suspect.MACHINERY if self.failure == "sandbox" else Suspect.MODEL

    @classmethod
    def failed(cls, cause: str, message: str, suspect: Suspect | None = None) -> "ToolResult":
        return cls(f"Error: {message}", failure=cause, suspect=suspect)

    @classmethod
    def of_tool(cls, value: Any) -> "ToolResult":
        """Reads a `Step`, verl's (text, reward, metrics), or any other value as its text."""
        if isinstance(value, Step):
            return cls.of_observation(value.observation, as_reward(value.reward), bool(value.done))
        match value:
            case tuple([str(text), Real() | None as reward, dict()]):
                return cls(text, as_reward(reward))
        return cls.of_observation(value)

    @classmethod
    def of_observation(cls, value: Any, reward: float | None = None, done: bool = False) -> "ToolResult":
        """Reads an image, TRL's list of parts, such as [{"type": "text", "text": "Hi"}], or any other value as text."""
        parts = [value] if is_an_image(value) else value
        if not are_parts(parts):
            return cls(str(value), reward, done)
        reader = PictureReader()
        try:
            return cls(reader.text_of(parts, between_texts="\n"), reward, done, pictures=reader.found)
        except BadPicture as error:
            raise ValueError(f"the returned picture {error}") from None

    @classmethod
    def of_blocks(cls, blocks: list[dict[str, Any]]) -> "ToolResult":
        """Reads the content of an MCP result. Of audio or a resource, the model is told only that it is there."""
        parts = []
        for block in blocks:
            if block["type"] == "image":
                parts.append({"type": "image", "data": block["data"]})
            else:
                parts.append({"type": "text", "text": block.get("text", f"[{block['type']}]")})
        try:
            return cls.of_observation(parts or "")
        except ValueError as error:
            return cls.failed("service", str(error), Suspect.EITHER)

    @classmethod
    def of_step(cls, value: Any) -> "ToolResult":
        """Reads (observation, reward, done), or Gymnasium's five values."""
        if not isinstance(value, tuple | list) or len(value) not in (3, 5):
            raise TypeError(f"step must return (observation, reward, done), or Gymnasium's five, but got {value!r:.80}")
        observation, reward, *endings = value[:4]
        return cls.of_observation("" if observation is None else observation, as_reward(reward), any(endings))

    def cut_to(self, length: int) -> "ToolResult":
        """Returns the result cut to `length` characters, with a note of the rest, in a form that a tokenizer takes."""
        excess = len(without_marks(self.text, self.pictures)) - length
        if excess <= 0 or self.is_cut:
            return dataclasses.replace(self, text=encodable(self.text))
        text = ""
        room = length
        for piece in split_at_marks(self.text, self.pictures):
            if isinstance(piece, str):
                text += piece[:room]
                room = max(0, room - len(piece))
            else:
                text += piece.mark  # Every picture stays.
        return dataclasses.replace(self, text=encodable(f"{text}\n[{excess} characters cut]"), is_cut=True)


@dataclass(frozen=True)
class EpisodeResult:
    """What an agent, or a user's kind of episode, ends with."""

    reward: float | None = None
    roles: dict[str, float | None] = field(default_factory=dict)
    """Each role's reward, in place of `reward`."""
    metrics: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "EpisodeResult":
        """Reads a number, None, or a dict with `score` or `roles`, whose other numbers are metrics."""
        if isinstance(value, EpisodeResult):
            return value
        if not isinstance(value, Mapping):
            return cls(as_reward(value))
        key = next((key for key in ("score", "reward") if key in value), None)
        has_score = key is not None
        has_roles = "roles" in value
        if has_score == has_roles:
            raise ValueError(
                f'a dict needs either score, or roles as in {{"roles": {{"first": 1, "second": -1}}}}, '
                f"but this is {value!r:.80}"
            )
        numbers = {str(name): _finite(each) for name, each in value.items() if name not in (key, "roles")}
        metrics = {name: number for name, number in numbers.items() if number is not None}
        if key:
            return cls(as_reward(value[key]), metrics=metrics)
        roles = value["roles"]
        if not (isinstance(roles, Mapping) and roles and all(isinstance(role, str) for role in roles)):
            raise ValueError(f"roles must map each role's name to its reward, but is {roles!r:.80}")
        return cls(roles={str(role): as_reward(reward) for role, reward in roles.items()}, metrics=metrics)


class EpisodeFailed(Exception):
    """An episode cannot go on. The others do."""

    def __init__(
        self,
        cause: str,
        detail: str,
        suspect: Suspect = Suspect.MACHINERY,
        *,
        is_settled: bool = False,
        retry_after: float = 0.0,
        call: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.cause = cause
        """exception, timeout, crash, service, sandbox, budget, no_turn or no_room."""
        self.suspect = suspect
        self.is_settled = is_settled
        """Whether the suspect is certain, so that the episode need not be played again."""
        self.retry_after = retry_after
        self.call = call
        """The number, from 1, of the call that has raised this, if the environment could have gone on after it."""


def as_reward(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not math.isfinite(float(value)):
        raise ValueError(f"a reward must be a finite number or None, but is {value!r:.80}")
    return float(value)


def _finite(value: Any) -> float | None:
    try:
        return as_reward(value)
    except (TypeError, ValueError, OverflowError):
        return None


def encodable(text: str) -> str:
    """Replaces halves of Unicode characters, on which a tokenizer raises."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
