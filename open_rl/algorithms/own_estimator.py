"""A user's function as an estimator. It names `rewards` and is called for each group, or names `groups` and gets all.

It sees only scored samples, and no filtered group. So `rewards - rewards.mean()` is right as it stands.
With roles, it sees each role of a group as a group of its own.
"""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from open_rl.algorithms.batch import Batch
from open_rl.algorithms.episode import Episode
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.errors import InputError, RunError
from open_rl.files.lookup import load_object
from open_rl.types import Group, Sample

_PARAMETERS = ("rewards", "groups")
_NAME_ONE = "Name one parameter: rewards, for one group's rewards, or groups, for all groups of a step."


def load_estimator(settings: AlgorithmSettings) -> "OwnEstimator | None":
    """Returns None where the settings name a built-in one. The function is not tried out, since it may have state."""
    if not settings.has_own_estimator:
        return None
    given = settings.advantage_estimator
    function = load_object(given, "advantage_estimator") if isinstance(given, str) else given
    name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
    subject = f"advantage_estimator {name}"
    if not callable(function) or inspect.isclass(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"{subject} must be a plain function.")
    return OwnEstimator(function, subject, _parameter_of(function, subject))


def _parameter_of(function: Callable, subject: str) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        raise InputError(f"{subject} does not tell its parameters. {_NAME_ONE}") from None
    named = []
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.name in _PARAMETERS and each.kind is each.POSITIONAL_ONLY:
            raise InputError(f"{subject} takes {each.name} only by position. Remove the / from its parameters.")
        if each.name in _PARAMETERS:
            named.append(each.name)
        elif each.default is each.empty:
            raise InputError(f"{subject} takes {each.name}. {_NAME_ONE}")
    if len(named) != 1:
        takes = "both rewards and groups" if named else "neither rewards nor groups"
        raise InputError(f"{subject} takes {takes}. {_NAME_ONE}")
    return named[0]


class _Scored(NamedTuple):
    """A group or one of its roles, and the episodes in which that has a reward."""

    group: Group
    role: str | None
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float | None]:
        return [episode.sample.reward_of(self.role) for episode in self.episodes]

    def as_a_group(self) -> Group:
        samples = [_part_of(episode.sample, self.role) for episode in self.episodes]
        return dataclasses.replace(self.group, samples=samples, role=self.role)

    def __str__(self) -> str:
        role = "" if self.role is None else f" for the role {self.role}"
        return f"the group of row {self.group.prompt.row}, with the rewards {self.rewards!r:.200}{role}"


def _part_of(sample: Sample, role: str | None) -> Sample:
    """Returns the role's turns and reward as a sample. Its score is a copy, so what is logged cannot be changed."""
    score = copy.deepcopy(sample.score)
    whole = sample.interaction
    if role is None or whole is None:
        return dataclasses.replace(sample, score=score)
    score.reward = sample.reward_of(role)
    is_own = [each == role for each in whole.turn_roles]
    messages = zip(whole.messages, whole.roles_of_messages(), strict=True)
    interaction = dataclasses.replace(
        whole,
        messages=[message for message, each in messages if each == role],
        turn_rewards=list(itertools.compress(whole.turn_rewards, is_own)),
        turn_roles=[role] * sum(is_own),
    )
    return Sample(list(itertools.compress(sample.turns, is_own)), score, interaction)


@dataclass
class OwnEstimator(Estimator):
    """Calls the function, and checks what it returns."""

    function: Callable
    subject: str
    """What errors call it."""
    parameter: str

    def add_advantages(self, batch: Batch) -> None:
        groups = []
        for group, role, episodes in batch.comparisons():
            scored = [episode for episode in episodes if episode.sample.reward_of(role) is not None]
            if scored and not group.is_filtered:
                groups.append(_Scored(group, role, scored))
        if not groups:
            return
        for own, result in zip(groups, self._call(groups), strict=True):
            entries = _as_list(result)
            if entries is None or len(entries) != len(own.episodes):
                raise RunError(
                    f"{self.subject} returned {_described(result, entries)} for {own}. "
                    f"Return an advantage for each of its {len(own.episodes)} scored samples."
                )
            for episode, entry in zip(own.episodes, entries, strict=True):
                episode.add_advantages(self._checked(entry, episode, own), own.role)

    def _call(self, groups: list[_Scored]) -> list[Any]:
        """Returns the function's result for each group."""
        if self.parameter == "rewards":
            return [self.function(rewards=np.array(own.rewards, float)) for own in groups]

        result = self.function(groups=[group.as_a_group() for group in groups])
        entries = _as_list(result)
        samples = sum(len(group.episodes) for group in groups)
        if entries is None or len(entries) not in (len(groups), samples):
            raise RunError(
                f"{self.subject} returned {_described(result, entries)} for {len(groups)} groups. "
                "Return a list with each group's advantages."
            )
        # Where every group has one sample, the length does not tell a list of groups from a list of samples.
        if len(entries) == len(groups) and (len(groups) < samples or all(map(_holds_one, entries))):
            return entries
        remaining = iter(entries)
        return [[next(remaining) for _ in group.episodes] for group in groups]

    def _checked(self, entry: Any, episode: Episode, group: _Scored) -> np.ndarray:
        values = _as_numbers(entry)
        length = int(episode.sample.tokens_of(group.role).sum())
        if values is None or values.shape not in ((), (length,)):
            found = f"{entry!r:.80}" if values is None else f"values of shape {values.shape}"
            raise RunError(
                f"{self.subject} returned {found} for a sample in {group}. "
                f"Return a number, or one for each of its {length} sampled tokens."
            )
        is_finite = np.abs(values) <= np.finfo(np.float32).max
        if not is_finite.all():
            raise RunError(
                f"{self.subject} returned {values[~is_finite][0]} for a sample in {group}. Return finite float32 "
                "numbers, also where a group's rewards are all equal. filter_zero_std_samples leaves such groups out."
            )
        return values


def _as_list(result: Any) -> list[Any] | None:
    """Returns None for what has no entries in an order."""
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping | Set) or getattr(result, "ndim", 1) == 0:
        return None
    return list(result)


def _holds_one(entry: Any) -> bool:
    return hasattr(entry, "__len__") and getattr(entry, "ndim", 1) > 0 and len(entry) == 1


def _as_numbers(entry: Any) -> np.ndarray | None:
    if isinstance(entry, Tensor):
        entry = entry.detach().cpu().double().numpy()
    try:
        values = np.asarray(entry)
    except ValueError:  # Lists of unequal lengths.
        return None
    return values.astype(float) if values.dtype.kind in "biuf" else None


def _described(result: Any, entries: list[Any] | None) -> str:
    return f"{result!r:.80}" if entries is None else f"a list of {len(entries)}"
