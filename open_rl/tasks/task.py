"""A task is one kind of work in a run's mix: its prompts, how they are played, and how that is scored."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from open_rl.data.prompts import PromptSet
from open_rl.environments.interface import RunningEnvironment
from open_rl.rewards.scorer import Scorer
from open_rl.tasks.screen import Screen
from open_rl.tasks.settings import RolloutSettings
from open_rl.types import Group, Sampling


@dataclass(frozen=True)
class Task:
    """What every rank knows of a task."""

    name: str
    prompts: PromptSet
    eval_prompts: PromptSet
    weight: float
    """Its share of the prompts, in proportion to the other tasks' weights."""
    sampling: Sampling
    settings: RolloutSettings
    filters: bool = False
    """Whether a group of equal rewards is left out."""
    highest_reward: float = 1.0
    response_lengths: range = range(1, 2**62)
    """The lengths that a callback may set: what the length penalty, the model and the engine leave room for."""
    has_tests: bool = False
    """Whether any row is checked by running code."""

    @property
    def group_size(self) -> int:
        return self.settings.num_samples_per_prompt_rollout

    def share_of_highest_reward(self, group: Group) -> float:
        """Returns the group's mean reward over the highest possible one. An unscored sample counts as 0."""
        return fmean(sample.score.reward or 0 for sample in group.samples) / self.highest_reward


class RunningTask(NamedTuple):
    """A task's processes, which only the first rank has."""

    environment: RunningEnvironment
    scorer: Scorer
    screen: Screen | None = None
    """None where no row has tests to prove."""
    eval_screen: Screen | None = None
