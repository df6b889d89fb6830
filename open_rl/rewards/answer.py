"""A sample as a reward's worker gets it. Imports no NumPy, so that workers start fast."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """What a reward is shown of one sample."""

    text: str
    """For a verifier, only the model's last turn, so that no tool's output can pass for its answer."""
    tokens: Sequence[int] = ()
    messages: list[dict[str, Any]] | None = None
    """An episode's messages after the prompt."""
    environment: bytes | None = None
    """A pickled copy of an episode's environment."""
    has_pictures: bool = False
    last_turn: str | None = None
    """What the model wrote in an episode's last turn."""

    @property
    def last_reply(self) -> str:
        return self.text if self.last_turn is None else self.last_turn
