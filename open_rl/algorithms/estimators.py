"""The estimators that need only the rewards, and the choice among all of them.

With roles, each of these compares a role's rewards only with those of the same role.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from open_rl.algorithms.advantages import divisor_of, group_advantages, leave_one_out, whiten_rewards
from open_rl.algorithms.batch import Batch
from open_rl.algorithms.critic import Critic
from open_rl.algorithms.episode import Episode
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.own_estimator import load_estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.algorithms.teacher import Teacher


def choose_estimators(
    settings: AlgorithmSettings, critic: Critic | None = None, teacher: Teacher | None = None
) -> list[Estimator]:
    """Returns the run's estimators. `critic` and `teacher` are given where the settings call for them."""
    built_in = {"grpo": GroupMean(settings), "rloo": LeaveOneOut(), "reinforce_pp": BatchMean(), "gae": critic}
    of_rewards = load_estimator(settings) or built_in[settings.advantage_estimator]
    assert of_rewards is not None
    return [of_rewards, teacher] if teacher else [of_rewards]


@dataclass
class GroupMean(Estimator):
    """GRPO: each reward minus its group's mean, perhaps over the group's or the step's standard deviation."""

    settings: AlgorithmSettings

    def add_advantages(self, batch: Batch) -> None:
        normalization = self.settings.advantage_normalization_type
        correction = self.settings.advantage_std_correction
        epsilon = self.settings.advantage_std_epsilon
        by_role = defaultdict(list)
        for comparison in batch.comparisons():
            by_role[comparison.role].append(comparison)
        for comparisons in by_role.values():
            by_group = [comparison.rewards for comparison in comparisons]
            divisor = divisor_of(torch.cat(by_group), correction, epsilon) if normalization == "batch" else 1.0
            for comparison, rewards in zip(comparisons, by_group, strict=True):
                comparison.add_advantages(group_advantages(rewards, normalization, correction, epsilon) / divisor)


class LeaveOneOut(Estimator):
    """RLOO: each reward minus the mean of its group's others."""

    def add_advantages(self, batch: Batch) -> None:
        for comparison in batch.comparisons():
            comparison.add_advantages(leave_one_out(comparison.rewards))


class BatchMean(Estimator):
    """REINFORCE++: each reward, standardised over all tokens that are trained on."""

    def add_advantages(self, batch: Batch) -> None:
        by_role: defaultdict[str | None, list[Episode]] = defaultdict(list)
        for episode, role in batch.trained_roles():
            by_role[role].append(episode)
        for role, episodes in by_role.items():
            rewards = [episode.sample.reward_of(role) or 0.0 for episode in episodes]
            lengths = [int(episode.sample.tokens_of(role).sum()) for episode in episodes]
            for episode, advantage in zip(episodes, whiten_rewards(rewards, lengths), strict=True):
                episode.add_advantages(advantage, role)
