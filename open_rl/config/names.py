"""Every setting by its name, and the part that declares it. The run's own settings are declared here."""

from collections.abc import Iterator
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
from open_rl.config.presets import PRESETS
from open_rl.data.settings import DataSettings
from open_rl.engines.settings import EngineSettings
from open_rl.environments.settings import EpisodeSettings
from open_rl.errors import InputError, suggest
from open_rl.files import check_path
from open_rl.learner.settings import LearnerSettings
from open_rl.model.settings import LoraSettings, ModelSettings
from open_rl.rewards.settings import RewardSettings
from open_rl.settings import Settings, Unused, declared, setting
from open_rl.tasks.settings import RolloutSettings

LENGTHS = ("num_training_steps", "total_episodes", "num_train_epochs")


@dataclass(frozen=True)
class RunSettings(Settings):
    """Run"""

    like: str | None = setting(
        None,
        "Start from this trainer's defaults and its reading of data. Your own settings win.",
        choices=tuple(PRESETS),
    )
    exp_name: str = setting("open_rl", "Name of the experiment.")
    run_name: str | None = setting(None, "Name of this run. Unset, it is exp_name.")
    output_dir: str | None = setting(
        None,
        "The run's folder, used as given. Unset, it is runs/RUN_NAME, or a sibling if another run has that.",
        is_path=True,
    )
    seed: int = setting(42, "Seeds the order of prompts and every sample.", minimum=0)
    num_training_steps: int | None = setting(
        None, "Batches to train on. With no other length, it is one pass over the data.", minimum=1
    )
    total_episodes: int | None = setting(None, "Length of the run in samples, instead of steps.", minimum=1)
    num_train_epochs: float | None = setting(
        None,
        "Length of the run in passes over the data, instead of steps. In RL, a pass counts only full batches.",
        above=0,
        maximum=1e15,
    )
    save_traces: bool = setting(False, "Write every sample of every step to traces/.")
    rollouts_save_path: str | None = setting(
        None, "Keep the traces in RUN_NAME under this folder. traces/ is then a link to that.", is_path=True
    )
    tasks: dict[str, Any] = setting(
        {},
        "A mix of tasks: by name, each one's weight and its own settings of data, sampling, episodes and rewards. "
        "The flat settings hold for the rest.",
    )
    callbacks: dict[str, Any] = setting({}, "Callbacks to switch off, reconfigure, replace or add, by name.")

    @property
    def name(self) -> str:
        return self.run_name or self.exp_name

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser() if self.output_dir else Path("runs", self.name)

    def check(self) -> None:
        if not self.output_dir:
            check_path(self.folder, "The folder that is named for run_name or exp_name")
        if len(lengths := self.changed(*LENGTHS)) > 1:
            raise InputError(f"{lengths[0]} and {lengths[1]} both set the run's length. Give one of them.")

    def unused(self) -> Iterator[Unused]:
        if not self.save_traces:
            yield from self.without_effect(["rollouts_save_path"], "while save_traces is off")


PARTS: dict[str, Any] = {
    "run": RunSettings,
    "supervised": SupervisedSettings,
    "model": ModelSettings,
    "lora": LoraSettings,
    "data": DataSettings,
    "rollout": RolloutSettings,
    "engine": EngineSettings,
    "episodes": EpisodeSettings,
    "reward": RewardSettings,
    "algorithm": AlgorithmSettings,
    "critic": CriticSettings,
    "optimizer": OptimizerSettings,
    "learner": LearnerSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "export": ExportSettings,
    "tracking": TrackingSettings,
}
SETTINGS = {field.name: field for part in PARTS.values() for field in declared(part)}
EVAL_SETTINGS = tuple(field.name for field in declared(EvalSettings))
_ALIASES = {"chat_template": "chat_template_name"}


def canonical_name(name: str) -> str:
    """Returns the setting that `name` spells."""
    canonical = name.replace("-", "_")
    canonical = _ALIASES.get(canonical, canonical)
    if canonical not in SETTINGS:
        hint = suggest(canonical, SETTINGS) or " `open-rl train --help all` lists the settings."
        raise InputError(f"Unknown setting {name}.{hint}")
    return canonical
