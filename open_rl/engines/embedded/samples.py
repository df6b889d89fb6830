"""What the decoder is asked for, and a sample while it is being decoded."""

from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from open_rl.pictures.picture import Pictures
from open_rl.types import Alternatives, Completion, Tokens


@dataclass
class DecodeRequest:
    """One sample to decode."""

    prompt: Tokens
    seed: int
    max_tokens: int | None = None
    """Overrides the sampling's `max_tokens`."""
    episode: Hashable | None = None
    """The name under which its keys and values are kept for a later turn."""
    ticket: int | None = None
    """The number by which it can be cancelled."""
    pictures: Pictures = field(default_factory=dict)
    result: Future[Completion] = field(default_factory=Future)

    def without_result(self) -> tuple:
        """Returns the arguments with which another rank makes its copy."""
        return self.prompt, self.seed, self.max_tokens, self.episode, self.ticket, self.pictures


@dataclass(eq=False)
class RunningSample:
    """A request while it is being decoded."""

    request: DecodeRequest
    path: np.ndarray
    """The tree's indices of the prompt but for its last token, which is the first to be decoded from."""
    max_tokens: int
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    """For each token, if the sampling asks for any."""
    routing: list[np.ndarray] = field(default_factory=list)
    """For each token that its steps have read, if the sampling asks for it."""
    copied: int = 0
    """How many of the path's last tokens its slot holds a copy of, before its own."""
    rotary_shift: int = 0
    """What M-RoPE adds to its positions, since its prompt has pictures."""

    @property
    def leaf(self) -> int:
        """The last token of its path, or -1 for a prompt of one token."""
        return int(self.path[-1]) if len(self.path) else -1

    @property
    def anchor(self) -> int:
        """The last token of the path that it reads from the prompts' pages."""
        return int(self.path[-1 - self.copied]) if len(self.path) > self.copied else -1

    @property
    def slot_length(self) -> int:
        """The tokens in its slot before the next step."""
        return self.copied + len(self.tokens)

    @property
    def last_token(self) -> int:
        """The token that the next step reads."""
        return int((self.tokens or self.request.prompt)[-1])

    @property
    def position(self) -> int:
        """The position of `last_token` in its sequence."""
        return len(self.path) + len(self.tokens)
