"""OLMo-core's Trainer, set up for steps that take seconds or minutes. The loop is its own."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from olmo_core.distributed.utils import get_rank
from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback

from open_rl.checkpoints import RunCheckpointer
from open_rl.model.export import write_model
from open_rl.model.weights import hf_tensors
from open_rl.rollout.loader import RolloutLoader
from open_rl.run_folder import RunFolder
from open_rl.support.display import Task
from open_rl.support.halt import Halt
from open_rl.support.stopwatch import Stopwatch
from open_rl.train_module import GRPOTrainModule

if TYPE_CHECKING:
    from open_rl.startup.plan import Plan

log = logging.getLogger(__name__)


@dataclass
class RLTrainer(Trainer):
    """Callbacks reach the run's parts through these fields."""

    train_module: GRPOTrainModule
    data_loader: RolloutLoader
    checkpointer: RunCheckpointer
    plan: "Plan" = field(kw_only=True)
    folder: RunFolder = field(kw_only=True)
    halt: Halt = field(kw_only=True)
    stopwatch: Stopwatch = field(kw_only=True)
    metrics_collect_interval: int = 1
    cancel_check_interval: int = 1
    async_bookkeeping: bool | None = False
    _is_saving: bool = False

    def has_callback(self, cb_class: type[Callback]) -> bool:
        """While it is being built, the Trainer adds a default for each kind that it finds missing. None suits RL."""
        return self.train_module._trainer is not self or super().has_callback(cb_class)

    @property
    def is_canceled(self) -> bool:
        return super().is_canceled or self.halt.agreed

    def check_if_canceled(self) -> None:
        if self.data_loader.is_exhausted:
            log.info("Every prompt has reached no_resampling_pass_rate, so the run finishes here.")
            self.cancel_run("no prompt is left")
        self.halt.agree()
        super().check_if_canceled()

    def _handle_os_signal(self, signalnum: int, stack_frame: FrameType | None) -> None:
        self.halt.on_signal(signalnum, stack_frame)

    def record_metric(self, name: str, *args: Any, **kwargs: Any) -> None:
        # The Trainer's timings of saving and loading arrive at any time; `time/saving` has them under the right step.
        if not name.startswith("checkpoint/"):
            super().record_metric(name, *args, **kwargs)

    def export_model(self, folder: Path, notes: dict[str, str] | None = None) -> None:
        """Writes the weights as a Hugging Face folder, with `notes` as further files. Every rank must call this."""
        with self.stopwatch.measure("saving"), Task("Exporting", None):
            tensors = hf_tensors(self.train_module.policy.parameters.items(), self.plan.source.config.model_type)
            if get_rank() == 0:
                write_model(self.folder.model_files, tensors, folder, notes)
            else:
                deque(tensors, maxlen=0)

    def save_checkpoint(self, ephemeral: bool = False) -> Any:
        with self._keeping_metrics():
            return super().save_checkpoint(ephemeral)

    def save_checkpoint_async(self, ephemeral: bool = False) -> Any:
        with self._keeping_metrics():
            return super().save_checkpoint_async(ephemeral)

    @contextlib.contextmanager
    def _keeping_metrics(self) -> Iterator[None]:
        """A save would pass on half a step's metrics. They go into the checkpoint instead."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def _log_metrics(self) -> None:
        if not self._is_saving:
            super()._log_metrics()

    def state_dict(self) -> Any:
        pending = {step: {name: value.item() for name, value in row.items()} for step, row in self._metrics.items()}
        return {
            **super().state_dict(),
            "train_module": self.train_module.control_state(),
            "pending_metrics": pending,
            "callback_classes": {name: type(callback).__name__ for name, callback in self.callbacks.items()},
        }

    def load_state_dict(self, state_dict: Any) -> None:
        kept = {}
        for name, callback in self.callbacks.items():
            if state_dict["callback_classes"].get(name) == type(callback).__name__:
                kept[name] = state_dict["callbacks"][name]
            elif name in state_dict["callbacks"]:
                log.warning("The callback %s is of another class now, so it starts without its saved state.", name)
        state_dict["callbacks"] = kept
        super().load_state_dict(state_dict)
        self.train_module.load_control_state(state_dict["train_module"])
        for name, value in state_dict["pending_metrics"].get(self.global_step, {}).items():
            self.record_metric(name, value)
        self._metrics_reduce_type.clear()
