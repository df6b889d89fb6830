"""A step's samples on their way from scored groups to data: estimators, then `pre_step`, `freeze` and `to_data`."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_rl.algorithms.episode import Credit, Episode
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.types import Datum, Group

Readings = dict[str, list[np.ndarray]]
"""What estimators' models make of the tokens: by a name, an array for each episode that is to be trained on."""


class Comparison(NamedTuple):
    """Rewards that share a baseline: those of a group, or of one role in it."""

    group: Group
    role: str | None
    """None in a group without roles."""
    episodes: list[Episode]

    @property
    def rewards(self) -> Tensor:
        """Each episode's reward. NaN marks an unscored sample, or one in which the role took no turn."""
        rewards = [episode.sample.reward_of(self.role) for episode in self.episodes]
        return torch.tensor([torch.nan if reward is None else reward for reward in rewards], dtype=torch.float64)

    def add_advantages(self, advantages: Tensor) -> None:
        """Adds an advantage to each episode, or to this role's tokens in it."""
        for episode, advantage in zip(self.episodes, advantages.tolist(), strict=True):
            if self.role is None or self.role in episode.sample.turn_roles:
                episode.add_advantages(advantage, self.role)


class Batch(dict[str, Any]):
    """What a step trains on. To callbacks it is a dict:

    - `groups`: every sampled group, filtered ones too.
    - `episodes`: the samples to train on. A callback may edit them, and the list, in `pre_step`.
    - `metrics`: what is logged of the batch.
    """

    def __init__(self, groups: list[Group], settings: AlgorithmSettings, metrics: dict[str, float]) -> None:
        super().__init__(groups=groups, episodes=[], metrics=metrics)
        self.by_group: list[list[Episode]] = []
        """An episode for each sample. Those that are not trained on are wholly masked."""
        self.readings: Readings = {}
        self.resumed_credits: dict[int, Credit] | None = None
        """In a step that was stopped between two updates, what `trained_credits` gave then."""
        self.frozen_episodes: list[Episode] | None = None
        """The list of episodes as `freeze` found it."""
        for group in groups:
            self._add_episodes_of(group, settings)

    def _add_episodes_of(self, group: Group, settings: AlgorithmSettings) -> None:
        episodes = []
        for sample in group.samples:
            is_cut_off = settings.mask_truncated_completions and sample.finish_reason == "length"
            keeps_its_place = settings.keep_all_samples or (sample.score.reward is not None and not is_cut_off)
            is_trained = keeps_its_place and sample.length > 0 and not group.is_filtered
            episode = Episode(
                sample, group.sampling.temperature, is_masked=is_cut_off or not is_trained, prompt=group.prompt
            )
            if group.sampling.has_mask:
                episode.inputs |= {"top_p": np.asarray(group.sampling.top_p), "top_k": np.asarray(group.sampling.top_k)}
            episodes.append(episode)
            if is_trained:
                self["episodes"].append(episode)
        self.by_group.append(episodes)

    def every_episode(self) -> Iterator[Episode]:
        """Yields every sample's episode, trained on or not, group by group."""
        for episodes in self.by_group:
            yield from episodes

    def comparisons(self) -> list[Comparison]:
        """Returns a comparison for each group, or for each of its roles."""
        groups = zip(self["groups"], self.by_group, strict=True)
        return [Comparison(group, role, episodes) for group, episodes in groups for role in group.roles]

    def trained_roles(self) -> Iterator[tuple[Episode, str | None]]:
        """Yields each episode that is trained on with each role that has a reward in it, or once with None."""
        trained = set(self["episodes"])
        for _, role, episodes in self.comparisons():
            for episode in episodes:
                if episode in trained and (role is None or episode.sample.reward_of(role) is not None):
                    yield episode, role

    def freeze(self) -> None:
        """Settles what each sample is trained with. From here on, an edit no longer acts."""
        if self.resumed_credits is None:
            self._take_edits()
        else:
            # The step's first updates are taken, so it is too late for whatever callbacks have done this time.
            for place, episode in enumerate(self.every_episode()):
                episode.reset_to(self.resumed_credits.get(place) or episode.credit.wholly_masked())
        self.frozen_episodes = list(self["episodes"])
        self["metrics"] |= _metrics_of(self["episodes"])

    def _take_edits(self) -> None:
        for episode in self["episodes"]:
            episode.take_edits()
        kept = set(self["episodes"])
        for episode in self.every_episode():
            if episode not in kept:
                episode.reset_to(episode.credit.wholly_masked())

    def to_data(self) -> list[Datum]:
        data = []
        for number, episode in enumerate(self["episodes"]):
            data += episode.to_data(number)
        return data

    def trained_credits(self) -> dict[int, Credit]:
        """Returns what the step trains with, by each sample's place among all of them."""
        if self.resumed_credits is not None:
            return self.resumed_credits
        trained = set(self.frozen_episodes or ())
        return {place: episode.credit for place, episode in enumerate(self.every_episode()) if episode in trained}


def _metrics_of(episodes: list[Episode]) -> dict[str, float]:
    metrics: dict[str, float] = {"batch/trained_tokens": sum(episode.trained_tokens for episode in episodes)}
    if advantages := [float(episode.credit.advantages.mean()) for episode in episodes]:
        metrics["val/advantages_mean"] = fmean(advantages)
        metrics["val/advantages_min"] = min(advantages)
        metrics["val/advantages_max"] = max(advantages)
    return metrics
