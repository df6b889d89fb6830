"""GDPO: each term of the reward is standardised within the group, so that a term of wide spread drowns no other."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from open_rl.algorithms.advantages import group_advantages
from open_rl.algorithms.batch import Batch, Comparison
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.types import Sample

TermWeights = Mapping[str, Mapping[str, float]]
"""By task, and then by a term's name. A term that is not listed has the weight 1."""

# These are noted only for the samples that they change. Any other term that a sample lacks was None, and is left out.
_CHANGES = ("non_stop", "failure", "post_score")


@dataclass
class TermByTerm(Estimator):
    """Adds the standardised terms up with their weights, and standardises those sums over the step's samples."""

    settings: AlgorithmSettings
    weights: TermWeights

    def add_advantages(self, batch: Batch) -> None:
        by_role = defaultdict(list)
        for comparison in batch.comparisons():
            if not comparison.group.is_filtered:
                by_role[comparison.role].append(comparison)
        for comparisons in by_role.values():
            sums = [self._sums(comparison) for comparison in comparisons]
            # Terms that cancel leave only the epsilon's trace, which must not be scaled up.
            advantages = self._standardised(torch.cat(sums).round(decimals=6))
            for comparison, own in zip(comparisons, advantages.split(list(map(len, sums))), strict=True):
                comparison.add_advantages(own)

    def _sums(self, comparison: Comparison) -> Tensor:
        """Returns each sample's weighted sum of standardised terms, and NaN for an unscored one."""
        samples = [episode.sample for episode in comparison.episodes]
        terms = [_terms_of(sample, comparison.role) for sample in samples]
        weights = self.weights.get(comparison.group.prompt.task, {})
        sums = comparison.rewards * 0  # Zeros, but NaN stays.
        for name in sorted({name for own in terms for name in own}):
            values = torch.tensor([own.get(name, torch.nan) for own in terms], dtype=torch.float64)
            if weight := weights.get(name, 1.0):  # A score holds each term times its weight.
                sums += weight * self._standardised(values / weight)
        return _with_overruled_ones_behind(sums, comparison.rewards, [sample.score.shares for sample in samples])

    def _standardised(self, values: Tensor) -> Tensor:
        settings = self.settings
        return group_advantages(values, "standard", settings.advantage_std_correction, settings.advantage_std_epsilon)


def _terms_of(sample: Sample, role: str | None) -> dict[str, float]:
    reward = sample.reward_of(role)
    if reward is None:
        return {}
    terms = dict.fromkeys(_CHANGES, 0.0) | sample.score.shares
    if role in sample.score.roles:  # Roles differ in what the environment gives them.
        terms["environment"] = round(reward - sum(value for name, value in terms.items() if name != "environment"), 9)
    return terms


def _with_overruled_ones_behind(sums: Tensor, rewards: Tensor, shares: list[dict[str, float]]) -> Tensor:
    """Returns the sums, with no sample whose reward was taken away ahead of one with at least its reward."""
    is_unedited = torch.tensor(["post_score" not in own for own in shares])
    capped = sums.clone()
    for index, own in enumerate(shares):
        rivals = rewards >= rewards[index]
        if not (own.keys() & {"failure", "non_stop"} or own.get("r1_format", 0) < 0):
            # A callback that changes every reward has added a term, and overruled none.
            rivals &= is_unedited & (own.get("post_score", 0) < 0)
        if rivals.any():
            capped[index] = sums[rivals].min().clamp(max=sums[index])
    return capped - capped.nanmean()
