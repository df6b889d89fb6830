"""A run's settings, by the part that uses them. A method that changes one returns a checked copy."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_rl.algorithms.optimizer_settings import OptimizerSettings
from open_rl.algorithms.settings import AlgorithmSettings, CriticSettings
from open_rl.algorithms.supervised_settings import SupervisedSettings
from open_rl.callbacks.settings import (
    CheckpointSettings,
    EvalSettings,
    ExportSettings,
    TrackingSettings,
)
from open_rl.config.names import PARTS, SETTINGS, RunSettings
from open_rl.config.objectives import unused_without_rl
from open_rl.config.presets import peer_of
from open_rl.config.tasks import TASK_SETTINGS, TaskSettings, build_tasks
from open_rl.config.variables import Variables
from open_rl.data.settings import DataSettings
from open_rl.engines.settings import EngineSettings
from open_rl.environments.settings import EpisodeSettings
from open_rl.errors import InputError, naming
from open_rl.files.lookup import reference_to
from open_rl.learner.settings import LearnerSettings
from open_rl.model.settings import LoraSettings, ModelSettings
from open_rl.processes.launcher import is_launched
from open_rl.rewards.settings import RewardSettings
from open_rl.secrecy import keep_secret
from open_rl.settings import Unused, declared, default_of
from open_rl.tasks.settings import RolloutSettings


@dataclass(frozen=True)
class Config:
    """Every setting, by the part that uses it. Setting names are unique across parts."""

    run: RunSettings
    supervised: SupervisedSettings
    model: ModelSettings
    lora: LoraSettings
    data: DataSettings
    rollout: RolloutSettings
    engine: EngineSettings
    episodes: EpisodeSettings
    reward: RewardSettings
    algorithm: AlgorithmSettings
    critic: CriticSettings
    optimizer: OptimizerSettings
    learner: LearnerSettings
    eval: EvalSettings
    checkpoint: CheckpointSettings
    export: ExportSettings
    tracking: TrackingSettings
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The peer's flags that were given and have no effect. The user is told at the start."""
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """For each setting that was given by one of the peer's flags, that flag."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The default of each setting that was not given."""
    of_a_preset: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The settings whose values come from the preset of `like`."""
    unset: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The settings that had no value before the machine, the model and the data were looked at."""
    variables: Variables = dataclasses.field(default_factory=Variables, compare=False)
    stored: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The settings whose values a stored run already has. It goes on with them, even where they have no effect."""

    def __post_init__(self) -> None:
        samples = self.fewest_samples_per_step  # This builds the tasks, which checks them.
        if self.run.total_episodes and self.run.total_episodes < samples:
            raise InputError(
                f"total_episodes is {self.run.total_episodes}, less than one step's {samples} "
                "samples. Raise it, or lower num_unique_prompts_rollout."
            )
        if self.engine.single_gpu_mode and self.engine.uses_vllm and self.learner.learners_by_node != [1]:
            raise InputError("single_gpu_mode has room for one learner. Set num_learners_per_node to 1.")
        if self.lora.use_peft and self.algorithm.ref_policy_update_freq and self.algorithm.uses_reference:
            raise InputError(
                "ref_policy_update_freq mixes the policy's weights into the reference's, and adapters cannot be mixed "
                "in that way. Remove it, or use_peft."
            )

    @functools.cached_property
    def tasks(self) -> tuple[TaskSettings, ...]:
        """The run's tasks; flat settings make one. Read data, sampling, episodes and rewards from these alone."""
        return build_tasks(vars(self), self.run.tasks)

    def task(self, name: str) -> TaskSettings:
        return next(task for task in self.tasks if task.name == name)

    @property
    def trained_tasks(self) -> list[TaskSettings]:
        return [task for task in self.tasks if task.data.dataset_mixer_list]

    @property
    def has_eval(self) -> bool:
        return any(task.data.has_eval for task in self.tasks)

    @property
    def fewest_samples_per_step(self) -> int:
        return min(task.rollout.samples_per_step for task in self.trained_tasks or self.tasks)

    def check_training(self) -> None:
        """Checks what matters only to training, and needs neither the model nor the data."""
        self.model.require_name()
        if not self.trained_tasks:
            raise InputError("There is no training data. Set dataset_mixer_list to a file or a hub id.")
        for task in self.trained_tasks:
            with naming(task.label):
                self._check_group_size(task)
                self._check_task_suits_algorithm(task)
        if self.checkpoint.remote_checkpoint_dir and not self.run.output_dir:
            raise InputError("remote_checkpoint_dir holds one run, so that needs a folder of its own. Set output_dir.")
        if self.algorithm.num_mini_batches > self.fewest_samples_per_step:
            raise InputError(
                f"num_mini_batches is more than a step's {self.fewest_samples_per_step} samples. Lower it."
            )
        if not is_launched():
            _ = self.learner.replicas_and_shards  # Reading it checks the sharding.

    def _check_group_size(self, task: TaskSettings) -> None:
        teacher = self.algorithm.has_teacher
        compares_rewards = self.algorithm.has_group_baseline or task.rollout.filters(self.algorithm)
        # Whether a teacher has a reward beside it may depend on the data. This is checked again once that is read.
        is_open = teacher and task.reward.verifies_by_default
        has_reward = (task.reward.gives_a_reward and not is_open) or not teacher
        if task.rollout.num_samples_per_prompt_rollout < 2 and compares_rewards and has_reward:
            raise InputError(
                "num_samples_per_prompt_rollout is 1, so each sample would be its own baseline or be filtered, and "
                "nothing would be learned. Set it to 2 or more, or use advantage_estimator reinforce_pp or gae."
            )

    def _check_task_suits_algorithm(self, task: TaskSettings) -> None:
        rollout, reward = task.rollout, task.reward
        is_truncated = rollout.vllm_top_p < 1 or rollout.top_k > 0
        if self.algorithm.score_centering and is_truncated and not rollout.replay_sampling_mask:
            raise InputError("Under vllm_top_p or top_k, score_centering needs replay_sampling_mask. Turn that on.")
        may_be_negative = {
            "overlong_buffer_length": reward.overlong_buffer_length > 0,
            "non_stop_penalty_value": reward.non_stop_penalty_value < 0,
            "failure_reward": (reward.failure_reward or 0) < 0,
        }
        for name, holds in may_be_negative.items():
            if holds and self.algorithm.advantage_estimator == "maxrl":
                raise InputError(f"maxrl needs rewards of at least 0, and {name} gives lower ones. Remove that.")

    # Settings without effect

    def unused(self) -> Iterator[tuple[Unused, str | None]]:
        """Yields each setting that the others leave without effect, and the task's name if that is so in one task."""
        checked_elsewhere = set(TASK_SETTINGS.values())
        if self.supervised.is_used:
            yield from ((each, None) for each in unused_without_rl(self))
            checked_elsewhere.add("algorithm")
        for name in PARTS:
            if name not in checked_elsewhere:
                yield from ((each, None) for each in getattr(self, name).unused())
        yield from ((each, None) for each in self._unused_across_parts())
        for task in self.tasks:
            yield from ((each, task.name) for each in task.unused())
            if self.trained_tasks and not task.data.dataset_mixer_list:
                yield from ((each, task.name) for each in task.unused_without_training())

    def _unused_across_parts(self) -> Iterator[Unused]:
        if not self.algorithm.has_critic:
            yield from self.critic.without_effect([], "without advantage_estimator gae")
        if not any(task.rollout.filters(self.algorithm) for task in self.tasks):
            yield from self.rollout.without_effect(["active_sampling"], "while filter_zero_std_samples is off")
        if not self.engine.uses_vllm:
            reason = "with the embedded engine, which takes turns with training (see vllm_num_engines)"
            yield from self.rollout.without_effect(["async_steps", "inflight_updates"], reason)
        if not self.has_eval:
            yield from self.eval.unused_without_data()

    def settled(self) -> "Config":
        """Returns a copy in which every setting has an effect. Leaving one out may take another's away."""
        config = self
        while found := next(config.unused(), None):
            config = config._without_one(*found)
        return config

    def without(self, unused: Iterable[Unused], task: str | None = None) -> "Config":
        """Leaves out settings that the model or a task's data show to be without effect."""
        config = self
        for each in unused:
            if not (each.may_be_stored and each.name in self.stored):
                config = config._without_one(each, task)
        return config.settled()

    def _without_one(self, unused: Unused, task: str | None) -> "Config":
        """Resets a setting without effect if it is a default or a peer's flag, and refuses it if the user gave it."""
        name = unused.name
        default = default_of(SETTINGS[name])
        if task in self.run.tasks and name in TASK_SETTINGS:
            if name in self.run.tasks[task]:
                raise unused._replace(name=f"tasks.{task}.{name}").error()
            # A flat setting need not suit every task, as long as it suits one.
            if any(name not in own for other, own in self.run.tasks.items() if other != task):
                return self._replaced(self._for_task(task, {name: default}))

        if name not in self.defaults and name not in self.origins and name not in self.of_a_preset:
            raise unused.error()
        config = self._replaced({name: default})
        preset = peer_of(self.run.like, self.supervised.objective).preset
        if name in self.origins and self.values()[name] != preset.get(name):
            config = dataclasses.replace(config, left_out=(*self.left_out, self.origins[name]))
        return config

    # Changed copies

    def with_values(self, **values: Any) -> "Config":
        """Returns a copy with these settings changed. This is how unset ones are filled in."""
        return self._replaced(values).settled()

    def with_task_values(self, task: str, **values: Any) -> "Config":
        return self.with_values(**self._for_task(task, values))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Returns a copy with a stored run's defaults for settings that were not given."""
        config = dataclasses.replace(self, defaults={**self.defaults, **defaults}, stored=self.stored.union(defaults))
        return config.with_values(**defaults)

    def _for_task(self, task: str, values: dict[str, Any]) -> dict[str, Any]:
        return {"tasks": self.run.tasks | {task: self.run.tasks[task] | values}} if self.run.tasks else values

    def _replaced(self, values: Mapping[str, Any]) -> "Config":
        if unknown := values.keys() - SETTINGS.keys():
            raise KeyError(f"There is no setting {min(unknown)}.")
        parts = {}
        for name, kind in PARTS.items():
            if own := {field.name: values[field.name] for field in declared(kind) if field.name in values}:
                parts[name] = dataclasses.replace(getattr(self, name), **own)
        return dataclasses.replace(self, **parts)

    # As plain data

    def values(self) -> dict[str, Any]:
        """Returns every setting by its flat name."""
        parts = [getattr(self, name) for name in PARTS]
        values = {field.name: getattr(part, field.name) for part in parts for field in declared(type(part))}
        values["tasks"] = {
            task: {name: self.task(task).value(name) for name in own} for task, own in self.run.tasks.items()
        }
        return _plain(values)

    def values_to_store(self) -> dict[str, Any]:
        """Returns the settings with each `${env:NAME}` as it was written, and without secrets given by value."""
        return self._each_value(self.variables.as_written)

    def values_without_credentials(self) -> dict[str, Any]:
        return self._each_value(self.variables.without_credentials)

    def _each_value(self, change: Callable[[str, Any], Any]) -> dict[str, Any]:
        values = self.values()
        tasks = {}
        for task, own in values["tasks"].items():
            tasks[task] = {name: change(f"tasks.{task}.{name}", value) for name, value in own.items()}
        return {name: tasks if name == "tasks" else change(name, value) for name, value in values.items()}

    def keep_secrets(self) -> None:
        """Has this process leave the settings' secrets out of its messages."""
        keep_secret(self.variables.stand_ins(self.values()))


def _plain(value: Any) -> Any:
    """`value` as YAML can hold it. Python objects become references, or placeholders that say what they were."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    is_a_callback = hasattr(value, "post_step")  # Importing OLMo-core's class would import torch.
    if dataclasses.is_dataclass(value) and is_a_callback and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init and not field.name.startswith("_")]
        if "priority" in vars(value):
            names.append("priority")
        return {"class": reference_to(type(value)), **{name: _plain(getattr(value, name)) for name in names}}
    return reference_to(value)
