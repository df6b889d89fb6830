"""The one record of what a sample is trained with.

Estimators add to it, callbacks may edit it in `pre_step`, and then it is frozen. The data, the traces and the report
are all made from the frozen record, and nothing flows back into it.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from open_rl.algorithms.to_data import to_data
from open_rl.data.prompts import Prompt
from open_rl.errors import RunError
from open_rl.types import Datum, Sample


def count_unmasked(mask: np.ndarray, length: int) -> int:
    """Returns how many of `length` tokens a mask keeps. It has a value for each token, or one for them all."""
    if mask.ndim:
        return int(np.count_nonzero(mask))
    return length if mask else 0


class Credit(NamedTuple):
    """Advantages and a mask. Each has a value for each sampled token, or one value for them all. Neither is changed."""

    advantages: np.ndarray
    mask: np.ndarray

    def equals(self, other: "Credit") -> bool:
        pairs = (np.broadcast_arrays(own, theirs) for own, theirs in zip(self, other, strict=True))
        return all(np.array_equal(own, theirs, equal_nan=True) for own, theirs in pairs)

    def trained_tokens(self, length: int) -> int:
        return count_unmasked(self.mask, length)

    def wholly_masked(self) -> "Credit":
        return self._replace(mask=np.asarray(False))


class Episode:
    """A sample with its credit.

    `advantages` and `loss_mask` are a callback's working copies, with an entry for each sampled token. They are made
    when they are first read, so they take no memory in a run that leaves them alone.
    """

    # With slots, an edit under a wrong name is an error, and not an edit without effect.
    __slots__ = (
        *("_advantages", "_credit", "_loss_mask", "_sequences"),
        *("inputs", "prompt", "reward", "sample", "temperature"),
    )

    def __init__(
        self, sample: Sample, temperature: float = 1.0, is_masked: bool = False, prompt: Prompt | None = None
    ) -> None:
        """Its advantage starts at 0. `temperature` is what it was sampled at."""
        self.sample = sample
        self.prompt = prompt
        self.reward = sample.score.reward or 0.0
        self.temperature = temperature
        self.inputs: dict[str, np.ndarray] = {}
        """Further values for each sampled token, such as a critic's, or one value for them all."""
        self._credit = Credit(np.zeros((), np.float32), np.asarray(not is_masked))
        if sample.score.roles:
            self._credit = Credit(
                np.zeros(sample.length, np.float32), np.asarray(not is_masked and _rewarded_tokens(sample))
            )
        self._advantages: Tensor | None = None
        self._loss_mask: Tensor | None = None
        self._sequences: list[Datum] | None = None

    @property
    def credit(self) -> Credit:
        return self._credit

    @property
    def trained_tokens(self) -> int:
        return self._credit.trained_tokens(self.sample.length)

    # For estimators

    def add_advantages(self, values: ArrayLike, role: str | None = None) -> None:
        """Takes one value, or one for each sampled token. With a role, they are for that role's tokens alone."""
        added = np.asarray(values, np.float32)
        if role is not None:
            added = np.zeros(self.sample.length, np.float32)
            added[self.sample.tokens_of(role)] = np.asarray(values, np.float32)
        total = self._credit.advantages + added
        self._credit = self._credit._replace(advantages=np.asarray(total))

    def token_rewards(self, role: str | None = None) -> list[float]:
        """Returns a reward for each sampled token.

        An environment's reward comes with the last token of the turn that earned it, and the rest at the end.
        With a role, they are for that role's tokens alone, and its reward comes with its own last one.
        """
        if role is not None:
            count = int(self.sample.tokens_of(role).sum())
            return [0.0] * (count - 1) + [self.sample.reward_of(role) or 0.0]
        rewards = [0.0] * self.sample.length
        if self.sample.interaction and not self.sample.score.shares.keys() & {"post_score", "failure"}:
            ends = itertools.accumulate(turn.completion.length for turn in self.sample.turns)
            for end, reward in zip(ends, self.sample.interaction.turn_rewards, strict=True):
                rewards[end - 1] = reward
        rewards[-1] += self.reward - sum(rewards)
        return rewards

    @property
    def sequences(self) -> list[Datum]:
        """The turns as a model reads them, with the inputs `sampler_logprobs` and `temperature`."""
        if self._sequences is None:
            self._sequences = to_data(self.sample.turns, pictures=self.sample.pictures)
            for datum in self._sequences:
                datum.inputs["temperature"] = np.asarray(self.temperature)
        return self._sequences

    # For callbacks

    @property
    def advantages(self) -> Tensor:
        if self._advantages is None:
            self._advantages = self._for_each_token(self._credit.advantages)
        return self._advantages

    @advantages.setter
    def advantages(self, values: Tensor) -> None:
        self._advantages = values

    @property
    def loss_mask(self) -> Tensor:
        if self._loss_mask is None:
            self._loss_mask = self._for_each_token(self._credit.mask)
        return self._loss_mask

    @loss_mask.setter
    def loss_mask(self, values: Tensor) -> None:
        self._loss_mask = values

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor(self.sample.logprob_array)

    def _for_each_token(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.full(self.sample.length, values))

    # For the batch

    def take_edits(self) -> None:
        """Makes the working copies the record."""
        self._credit = self._as_edited()

    def reset_to(self, credit: Credit) -> None:
        """Makes this the record, and drops the working copies."""
        self._credit = credit
        self._advantages = None
        self._loss_mask = None

    @property
    def is_edited(self) -> bool:
        """Whether the working copies differ from the record."""
        if self._advantages is None and self._loss_mask is None:
            return False
        return not self._as_edited().equals(self._credit)

    def to_data(self, number: int) -> list[Datum]:
        """Returns the sequences to train on, with the record's `advantages` and `mask`, and any further inputs."""
        of_the_episode = {**self.inputs, **self._credit._asdict()}
        data = []
        start = 0
        for sequence in self.sequences:
            end = start + len(sequence.targets)
            inputs = dict(sequence.inputs)
            for name, values in of_the_episode.items():
                inputs[name] = values[start:end] if values.ndim else values
            data.append(dataclasses.replace(sequence, inputs=inputs, episode=number))
            start = end
        self._sequences = None  # The batch outlives its data.
        return data

    def _as_edited(self) -> Credit:
        advantages, mask = self._credit
        if self._advantages is not None:
            advantages = self._checked("advantages", self._advantages, torch.float32)
        if self._loss_mask is not None:
            mask = self._checked("loss_mask", self._loss_mask, torch.bool)
        return Credit(advantages, mask)

    def _checked(self, name: str, edited: Tensor, dtype: torch.dtype) -> np.ndarray:
        values = torch.as_tensor(edited)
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


def _rewarded_tokens(sample: Sample) -> np.ndarray:
    """Returns a mask without the tokens of roles whose reward is None."""
    mask = np.asarray(True)
    for role, reward in sample.score.roles.items():
        if reward is None and role in sample.turn_roles:
            mask = mask & ~sample.tokens_of(role)
    return mask
