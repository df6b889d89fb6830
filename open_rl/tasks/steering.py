"""Checks and holds what callbacks change about sampling and rewards."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from open_rl.errors import RunError, suggest
from open_rl.rewards.settings import LARGEST_REWARD
from open_rl.types import Group, Sampling, Score, mean_reward

log = logging.getLogger(__name__)

_FIELDS = {"temperature": "temperature", "top_p": "top_p", "response_length": "max_tokens"}


@dataclass
class SamplingControl:
    """How a task's training samples are drawn: its settings, with what `set_sampling` holds on top."""

    of_settings: Sampling
    response_lengths: range
    held: dict[str, Any] = field(default_factory=dict)

    @property
    def current(self) -> Sampling:
        return dataclasses.replace(self.of_settings, **{_FIELDS[name]: value for name, value in self.held.items()})

    def held_after(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what `held` would be after these changes, of which None undoes one. Raises for a bad value."""
        checked = {name: self._checked(name, value) for name, value in changes.items()}
        return {name: value for name, value in (self.held | checked).items() if value is not None}

    def _checked(self, name: str, value: Any) -> float | int | None:
        if name not in _FIELDS:
            raise TypeError(f"set_sampling takes {', '.join(_FIELDS)}, but got {name}.{suggest(name, _FIELDS)}")
        if value is None:
            return None
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        if name == "temperature" and not 0 < number < math.inf:
            raise ValueError(f"set_sampling needs a temperature above 0, or None, but got {value!r:.80}.")
        if name == "top_p" and not 0 < number <= 1:
            raise ValueError(f"set_sampling needs a top_p above 0 and at most 1, or None, but got {value!r:.80}.")
        if name != "response_length":
            return number
        if not isinstance(value, Integral) or not number >= 1:
            raise ValueError(f"set_sampling needs a whole response_length from 1 up, or None, but got {value!r:.80}.")
        shortest, longest = self.response_lengths.start, self.response_lengths.stop - 1
        if number < shortest:
            raise ValueError(
                f"set_sampling got response_length {value}, under overlong_buffer_length {shortest}. "
                "Raise the one, or lower the other."
            )
        if number > longest:
            raise ValueError(
                f"set_sampling got response_length {value}, and there is room for {longest}. "
                "Give the longest length as the setting response_length, so that the engine starts with room for it."
            )
        return int(value)


def accept_new_rewards(groups: list[Group], as_scored: list[Group]) -> None:
    """Checks what `post_score` has done to the groups, and notes each change as a share of the reward."""
    if [len(group.samples) for group in groups] != [len(group.samples) for group in as_scored]:
        raise RunError(
            "A callback has added or removed groups or samples in post_score. "
            "To leave a sample out, set its score.reward to None."
        )
    for group, before in zip(groups, as_scored, strict=True):
        for sample, original in zip(group.samples, before.samples, strict=True):
            score = sample.score
            score.reward = _as_reward(score.reward)
            if score.roles or original.score.roles:
                _accept_roles(score, original.score)
            reward = score.reward
            if reward is not None and (reward != original.score.reward or score.roles != original.score.roles):
                if not np.array_equal(sample.token_array, original.token_array):
                    raise RunError(
                        "A callback has reordered or replaced samples in post_score. Sort a copy of the list."
                    )
                score.shares["post_score"] = reward - (original.score.reward or 0.0)


def _accept_roles(score: Score, before: Score) -> None:
    """Keeps the reward the mean of the roles' rewards, whichever of the two a callback has changed."""
    if score.roles.keys() != before.roles.keys():
        raise RunError(
            "A callback has added or removed roles in post_score. To leave a role out, set its reward to None."
        )
    score.roles = {role: _as_reward(reward) for role, reward in score.roles.items()}
    if score.reward is None:
        return
    if score.roles != before.roles:
        score.reward = mean_reward(score.roles.values())
    elif change := score.reward - (before.reward or 0.0):
        score.roles = {role: None if reward is None else reward + change for role, reward in score.roles.items()}


def _as_reward(value: Any) -> float | None:
    if value is None:
        return None
    try:
        reward = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not abs(reward) <= LARGEST_REWARD:
        raise RunError(
            f"A callback has set a reward to {value!r:.80} in post_score. "
            f"Give a number of at most {LARGEST_REWARD:g} in size, or None to leave the sample out."
        )
    return reward
