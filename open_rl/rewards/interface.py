"""What the scorer asks of a reward, whether that is a verifier, a function, a reward model or a judge."""

from typing import Protocol

from open_rl.data.columns import Example
from open_rl.rewards.outcome import Outcome
from open_rl.types import Sample


class Reward(Protocol):
    async def __call__(self, example: Example, samples: list[Sample]) -> list[Outcome]:
        """Returns an outcome for each answer to this row. A failure is an outcome too, and is not raised."""
