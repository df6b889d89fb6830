"""What every kind of episode has in common: an environment plays it, and asks the policy for each turn."""

from typing import NamedTuple, Protocol

from open_rl.data.prompts import Prompt
from open_rl.environments.policy import Policy
from open_rl.environments.tool_health import ToolHealth
from open_rl.types import Sample

__all__ = ["Environment", "Policy", "RunningEnvironment"]


class Environment(Protocol):
    """A kind of episode: a plain answer, the tool loop, an agent, or the user's own."""

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        """Plays one episode. Many are played at once, on the producer's loop."""


class RunningEnvironment(NamedTuple):
    """An environment, with what the producer must know of it."""

    environment: Environment
    has_turns: bool = False
    """Whether an episode may sample more than once, so that the engine's cache is worth keeping."""
    most_episodes: int | None = None
    """How many may be under way at once."""
    health: ToolHealth | None = None
    """Counts the failures of its tools. None where the user's code makes the calls."""
