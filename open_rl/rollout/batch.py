"""Gives a step's samples their advantages, and chooses those that are trained on."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from open_rl.algorithms.advantages import group_advantages, has_signal, leave_one_out, whiten_rewards
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.errors import RunError
from open_rl.rollout.metrics import batch_metrics
from open_rl.rollout.to_data import to_data
from open_rl.types import Datum, Group, Sample


class Credit(NamedTuple):
    """What an episode is trained with. Each array has a value for each sampled token, or one value for them all."""

    advantages: np.ndarray
    mask: np.ndarray

    def equals(self, other: "Credit") -> bool:
        pairs = (np.broadcast_arrays(own, theirs) for own, theirs in zip(self, other, strict=True))
        return all(np.array_equal(own, theirs, equal_nan=True) for own, theirs in pairs)


@dataclass(eq=False)
class Episode:
    """A sample that is trained on. Its tensors have an entry for each sampled token, and a callback may edit them.

    They are made when they are first read, so they take no memory in a run that leaves them alone.
    """

    sample: Sample
    reward: float
    advantage: float
    """What the estimator gave, in float32. Once `advantages` has been read, that is what counts."""
    temperature: float = 1.0
    """What it was sampled at."""
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    """Further values for each sampled token, such as a critic's."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "advantage" and "advantages" in vars(self):
            warnings.warn(
                "Setting this episode's advantage has no effect, as it has one for each token by now: from a critic, "
                "a teacher or an earlier read. Edit episode.advantages instead.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    @cached_property
    def advantages(self) -> Tensor:
        return torch.full((self.sample.length,), self.advantage, dtype=torch.float32)

    @cached_property
    def loss_mask(self) -> Tensor:
        return torch.ones(self.sample.length, dtype=torch.bool)

    @property
    def prompt(self) -> list[int]:
        return self.sample.turns[0].prompt.tolist()

    @property
    def completion(self) -> list[int]:
        return self.sample.token_array.tolist()

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor(self.sample.logprob_array)

    @property
    def token_rewards(self) -> list[float]:
        """An environment's reward comes with the last token of the turn that earned it, and the rest at the end."""
        rewards = [0.0] * self.sample.length
        if self.sample.interaction and "post_score" not in self.sample.score.shares:
            ends = itertools.accumulate(turn.completion.length for turn in self.sample.turns)
            for end, reward in zip(ends, self.sample.interaction.turn_rewards, strict=True):
                rewards[end - 1] = reward
        rewards[-1] += self.reward - sum(rewards)
        return rewards

    @property
    def has_tensors(self) -> bool:
        return "advantages" in vars(self) or "loss_mask" in vars(self)

    def credit(self) -> Credit:
        """Returns a copy of the advantages and the mask as they are now."""
        advantages = self._edited("advantages", torch.float32, otherwise=np.float32(self.advantage))
        return Credit(advantages, self._edited("loss_mask", torch.bool, otherwise=np.True_))

    def to_data(self, number: int) -> list[Datum]:
        """Returns the sequences to train on, with `sampler_logprobs`, `advantages`, `mask` and `temperature`."""
        inputs = {**self.inputs, **self.credit()._asdict(), "temperature": np.asarray(self.temperature)}
        data = []
        start = 0
        for datum in to_data(self.sample.turns, number):
            own = slice(start, start + len(datum.targets))
            start = own.stop
            data.append(datum.with_inputs(**{name: each[own] if each.ndim else each for name, each in inputs.items()}))
        return data

    def _edited(self, name: str, dtype: torch.dtype, otherwise: np.generic) -> np.ndarray:
        if name not in vars(self):
            return np.asarray(otherwise)
        values = torch.as_tensor(getattr(self, name))
        if values.shape != (self.sample.length,):
            raise RunError(
                f"A callback has given an episode {name} of shape {tuple(values.shape)}. "
                f"Give one value for each of its {self.sample.length} sampled tokens."
            )
        if dtype == torch.bool and values.dtype != torch.bool and not ((values == 0) | (values == 1)).all():
            raise RunError(
                "A callback has given loss_mask values other than 0 and 1. To weigh tokens, scale advantages."
            )
        return values.detach().to("cpu", dtype, copy=True).numpy()


class Batch(TypedDict):
    """What a step trains on, as callbacks see it in `pre_step`."""

    episodes: list[Episode]
    """The samples to train on."""
    groups: list[Group]
    """Every sampled group, filtered ones too."""
    advantages: list[list[Episode | float]]
    """By group and sample: the episode that holds them, or a number for a sample that is not trained on."""
    metrics: dict[str, float]


def make_batch(groups: list[Group], settings: AlgorithmSettings, filter_equal: bool) -> Batch:
    advantages: list[list[Episode | float]] = []
    filtered = []
    for group in groups:
        rewards = rewards_of(group)
        numbers = _against_the_group(rewards, settings).tolist()
        if filter_equal and not has_signal(rewards):
            filtered.append(group)
            advantages.append(numbers)
        else:
            pairs = zip(group.samples, numbers, strict=True)
            advantages.append(
                [_episode(sample, number, group.sampling.temperature, settings) or number for sample, number in pairs]
            )
    episodes = [entry for entries in advantages for entry in entries if isinstance(entry, Episode)]
    if episodes and settings.advantage_estimator == "reinforce_pp":
        whitened = whiten_rewards([each.reward for each in episodes], [each.sample.length for each in episodes])
        for episode, advantage in zip(episodes, whitened, strict=True):
            episode.advantage = float(np.float32(advantage))
    return Batch(episodes=episodes, groups=groups, advantages=advantages, metrics=batch_metrics(groups, filtered))


def rewards_of(group: Group) -> Tensor:
    rewards = [sample.score.reward for sample in group.samples]
    return torch.tensor([torch.nan if reward is None else reward for reward in rewards], dtype=torch.float64)


def _against_the_group(rewards: Tensor, settings: AlgorithmSettings) -> Tensor:
    if not settings.has_group_baseline:
        return torch.zeros_like(rewards)
    if settings.advantage_estimator == "rloo":
        return leave_one_out(rewards)
    return group_advantages(rewards, settings.advantage_normalization_type)


def _episode(sample: Sample, advantage: float, temperature: float, settings: AlgorithmSettings) -> Episode | None:
    """Returns None for a sample that is left out of the loss."""
    is_masked = settings.mask_truncated_completions and sample.finish_reason == "length"
    if sample.score.reward is None or is_masked:
        return None
    return Episode(sample, sample.score.reward, float(np.float32(advantage)), temperature)


def data_of(batch: Mapping[str, Any]) -> list[Datum]:
    return [datum for number, episode in enumerate(batch["episodes"]) for datum in episode.to_data(number)]


def by_episode(data: list[Datum], values: list[np.ndarray]) -> list[np.ndarray]:
    """Joins an array for each datum into one for each episode. Where an episode's data have one value, so has it."""
    parts: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    for datum, own in zip(data, values, strict=True):
        parts[datum.episode].append(own)
    return [np.concatenate(own) if len(own) > 1 and own[0].ndim else own[0] for own in parts.values()]


def credits_of(data: list[Datum]) -> dict[int, Credit]:
    """Returns what the data train each episode with, by its number."""
    columns = (by_episode(data, [datum.inputs[name] for datum in data]) for name in Credit._fields)
    return dict(enumerate(map(Credit, *columns)))
