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
from open_rl.algorithms.term_by_term import TermByTerm, TermWeights
from open_rl.errors import RunError


def choose_estimator(
    settings: AlgorithmSettings, critic: Critic | None = None, weights: TermWeights | None = None
) -> Estimator:
    """Returns the run's estimator for its rewards. `critic` is given where the settings call for one."""
    built_in = {
        "grpo": GroupMean(settings),
        "rloo": LeaveOneOut(),
        "maxrl": OverTheMean(),
        "gdpo": TermByTerm(settings, weights or {}),
        "reinforce_pp": BatchMean(),
        "gae": critic,
    }
    chosen = load_estimator(settings) or built_in[settings.advantage_estimator]
    assert chosen is not None
    return chosen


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


class OverTheMean(Estimator):
    """MaxRL: each reward minus its group's mean, over that mean. A rare success then counts for more."""

    def add_advantages(self, batch: Batch) -> None:
        for comparison in batch.comparisons():
            rewards = comparison.rewards
            if (rewards < 0).any():
                raise RunError(
                    f"maxrl needs rewards of at least 0, but row {comparison.group.prompt.row} has got "
                    f"{rewards[rewards < 0].min():g}. Shift the reward, or use advantage_estimator grpo."
                )
            centered = group_advantages(rewards, "centered")
            comparison.add_advantages(centered / rewards.nanmean() if centered.any() else centered)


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
