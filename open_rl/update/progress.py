"""How far a step of several updates has got. A stop between two updates saves this, and a resume goes on from it."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.rollout.batch import Episode


@dataclass
class StepProgress:
    episodes: list[Episode]
    updates: list[list[int]]
    """For each update, the indices of its episodes."""
    done: int = 0
    """How many of the updates the weights hold."""
    metrics: dict[str, float] = field(default_factory=dict)
    by_update: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Metrics that have a value for each update."""
    largest_gap: float = 0.0

    @classmethod
    def plan(cls, episodes: list[Episode], settings: AlgorithmSettings) -> "StepProgress":
        mini_batches = np.array_split(np.arange(len(episodes)), settings.num_mini_batches)
        return cls(episodes, [part.tolist() for part in mini_batches if len(part)] * settings.num_epochs)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint names none of our classes."""
        episodes = [
            {each.name: getattr(episode, each.name) for each in dataclasses.fields(Episode)}
            for episode in self.episodes
        ]
        return {**vars(self), "episodes": episodes, "by_update": dict(self.by_update)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "StepProgress":
        episodes = [Episode(**fields) for fields in state["episodes"]]
        return cls(**{**state, "episodes": episodes, "by_update": defaultdict(list, state["by_update"])})
