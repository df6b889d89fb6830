"""The settings of a run's tasks. Each task has the flat settings, with its own on top."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from open_rl.config.names import PARTS, SETTINGS, canonical_name
from open_rl.config.presets import is_a_peers_flag
from open_rl.data.settings import DEFAULT_TASK, OWN_TASKS, DataSettings
from open_rl.environments.settings import EpisodeSettings
from open_rl.errors import InputError, naming
from open_rl.rewards.settings import RewardSettings
from open_rl.settings import Unused, convert, declared
from open_rl.tasks.settings import RolloutSettings

WEIGHT = "weight"
_PARTS = ("data", "rollout", "episodes", "reward")
# A step and its schedule belong to all tasks, and the exported model has one template.
_OF_THE_RUN = (
    *("num_unique_prompts_rollout", "active_sampling", "active_sampling_cap", "async_steps", "max_off_policy_steps"),
    *("inflight_updates", "chat_template_name", "add_bos"),
)
TASK_SETTINGS = {
    field.name: part for part in _PARTS for field in declared(PARTS[part]) if field.name not in _OF_THE_RUN
}
"""The settings that a task may have of its own, each with its part."""


@dataclass(frozen=True)
class TaskSettings:
    """All that one task is made from."""

    name: str
    weight: float | None
    data: DataSettings
    rollout: RolloutSettings
    episodes: EpisodeSettings
    reward: RewardSettings
    label: str = ""
    """How a message names it. The one task of flat settings needs no name."""

    def value(self, name: str) -> Any:
        return self.weight if name == WEIGHT else getattr(getattr(self, TASK_SETTINGS[name]), name)

    def unused(self) -> Iterator[Unused]:
        for part in _PARTS:
            yield from getattr(self, part).unused()
        if self.episodes.is_used:
            yield from self.rollout.without_effect(
                ["skip_special_tokens"], "in episodes, whose calls may be such tokens"
            )

    def unused_without_training(self) -> Iterator[Unused]:
        reason = "in a task that is only evaluated"
        yield from self.data.without_effect(["dataset_mixer_list_splits", "holdout_share"], reason)
        of_groups = ["num_samples_per_prompt_rollout", "filter_zero_std_samples", "no_resampling_pass_rate"]
        yield from self.rollout.without_effect(of_groups, reason)
        yield from self.reward.without_effect(["non_stop_penalty", "overlong_buffer_length"], reason)

    def check(self) -> None:
        if self.reward.overlong_buffer_length > self.rollout.response_length:
            raise InputError(
                f"overlong_buffer_length must be at most response_length, {self.rollout.response_length}. Lower it."
            )
        if self.label and not (self.data.dataset_mixer_list or self.data.dataset_mixer_eval_list):
            raise InputError("It has no data. Set its dataset_mixer_list.")
        if self.weight and not self.data.dataset_mixer_list:
            raise InputError("It has a weight, and no training data. Set its dataset_mixer_list.")


def build_tasks(flat: Mapping[str, Any], tasks: Mapping[str, Mapping[str, Any]]) -> tuple[TaskSettings, ...]:
    """Returns the checked settings of each task. `flat` has the run's parts of settings by name."""
    if not tasks:
        task = _with_own_tasks(TaskSettings(DEFAULT_TASK, None, **{part: flat[part] for part in _PARTS}))
        task.check()
        return (task,)
    built = tuple(_build_task(name, own, flat) for name, own in tasks.items())
    trained = [task for task in built if task.data.dataset_mixer_list]
    unweighted = [task.name for task in trained if task.weight is None]
    if unweighted and any(task.weight for task in trained):
        raise InputError(f"Some tasks have a weight, and {unweighted[0]} has none. Give each one, or none.")
    if trained and all(task.weight == 0 for task in trained):
        raise InputError("Every task has the weight 0, so there is nothing to train on. Raise one.")
    return built


def _build_task(name: str, own: Mapping[str, Any], flat: Mapping[str, Any]) -> TaskSettings:
    label = f"tasks.{name}"
    with naming(label):
        weight = convert(WEIGHT, own.get(WEIGHT), float | None)
        if weight is not None and weight < 0:
            raise InputError(f"weight must be at least 0, but got {weight:g}.")
        parts = {}
        for part in _PARTS:
            values = {setting: value for setting, value in own.items() if TASK_SETTINGS.get(setting) == part}
            parts[part] = dataclasses.replace(flat[part], **values)
        task = _with_own_tasks(TaskSettings(name, weight, **parts, label=label))
        task.check()
    return task


def _with_own_tasks(task: TaskSettings) -> TaskSettings:
    """A library's environment brings the training data, except to one of several tasks that has only an eval."""
    is_only_evaluated = task.label and task.data.dataset_mixer_eval_list and not task.weight
    if task.data.dataset_mixer_list or is_only_evaluated or not task.episodes.library:
        return task
    return dataclasses.replace(task, data=dataclasses.replace(task.data, dataset_mixer_list=[OWN_TASKS]))


def merge_tasks(base: Any, overrides: Any) -> dict[str, dict[str, Any]]:
    """Returns the tasks of both, by their settings' proper names. An override of null removes a task."""
    merged: dict[str, dict[str, Any]] = {}
    for layer in (base, overrides):
        if not isinstance(layer, Mapping) or not all(isinstance(own, Mapping | None) for own in layer.values()):
            raise InputError("tasks must map names to settings, for example {sums: {dataset_mixer_list: sums.jsonl}}.")
        for name, own in layer.items():
            if not re.fullmatch(r"[\w-]{1,80}", str(name)):
                raise InputError(f"A task is named {name!r:.80}. Use letters, digits, - and _, since metrics carry it.")
            if own is None and str(name) in merged:
                del merged[str(name)]
            else:
                merged[str(name)] = merged.get(str(name), {}) | _by_proper_names(str(name), own)
    return merged


def _by_proper_names(task: str, own: Mapping[str, Any] | None) -> dict[str, Any]:
    if own is None:
        raise InputError(f"tasks.{task} is empty, and there is no such task to remove. Give it settings.")
    values = {}
    for given, value in own.items():
        with naming(f"tasks.{task}"):
            if given != WEIGHT and str(given).replace("-", "_") not in SETTINGS and is_a_peers_flag(str(given)):
                raise InputError(
                    f"{given} is another trainer's flag, and a task takes only our own settings. Use ours."
                )
            name = WEIGHT if given == WEIGHT else canonical_name(str(given))
            if name != WEIGHT and name not in TASK_SETTINGS:
                raise InputError(f"{name} holds for the whole run. Set it outside tasks.")
        values[name] = value
    return values
