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
    policy_step: int | None = None
    """The step of the weights that began the sample, where an engine may have begun it later than it was asked."""


@dataclass
class Request:
    prompt: list[int]
    seed: int
    result: Future[Completion] = field(default_factory=Future)


class Engine(Protocol):
    sampling_ranks: int
    """The first so many ranks share the requests. Every rank calls `submit`, the others with none."""

    @property
    def is_starved(self) -> bool:
        """Whether nothing can sample until `revive` is called."""

    def revive(self) -> None:
        """Gives the current weights to a restarted server. Every rank must call this."""

    def submit(self, requests: list[Request], sampling: Sampling) -> None:
        """Sets each request's result as its sample finishes, before or after this returns."""
