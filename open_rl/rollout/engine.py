"""The one interface to sampling: token ids in, token ids out."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()


@dataclass
class Completion:
    tokens: list[int]
    """With the stop id, or the token that completed a stop string."""
    logprobs: list[float]
    finish_reason: str
    """`stop` or `length`."""


@dataclass
class Request:
    prompt: list[int]
    seed: int
    result: Future[Completion] = field(default_factory=Future)


class Engine(Protocol):
    def submit(self, requests: list[Request], sampling: Sampling) -> None:
        """Sets each request's result as its sample finishes, before or after this returns."""
