"""OLMo-core's Trainer, set up for steps that take seconds or minutes. The loop is its own."""

import contextlib
import functools
import logging
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar, cast

import torch
from olmo_core.distributed.utils import all_gather_object, broadcast_object, get_rank
from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback
from olmo_core.utils import cuda_sync_debug_mode

from open_rl.data.prompts import MixedPrompts
from open_rl.devices.device import has_gpu
from open_rl.devices.out_of_memory import is_out_of_memory
from open_rl.engines.interface import Engine
from open_rl.errors import InputError, RunError, first_line
from open_rl.model.adapter_files import write_adapter
from open_rl.model.export import check_export_target, replacing_adapter, write_merged_model, write_model
from open_rl.model.fingerprint import base_part
from open_rl.model.source import ModelSource
from open_rl.processes.halt import Halt, Interrupted
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.checkpoints import Position, RunCheckpointer
from open_rl.stored.effects import MODEL
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import FORMAT_VERSION, TrainState, UnfinishedStep
from open_rl.terminal.display import Activity
from open_rl.training.hooks import HookGuard, overrides
from open_rl.training.late_edits import LateEdits
from open_rl.training.run_loader import RunLoader
from open_rl.training.states import checked_for_pickling, copy_without_large_tensors
from open_rl.training.train_module import LearnerTrainModule

log = logging.getLogger(__name__)

Loader = TypeVar("Loader", bound=RunLoader)


@dataclass
class RLTrainer(Trainer, Generic[Loader]):
    """The Trainer of every run. Callbacks reach the run's parts through its fields."""

    train_module: LearnerTrainModule
    data_loader: Loader
    checkpointer: RunCheckpointer
    source: ModelSource = field(kw_only=True)
    """The model that the run started from."""
    eval_prompts: MixedPrompts = field(kw_only=True)
    settings: Mapping[str, Any] = field(kw_only=True)
    """Every setting by its name, as config.yaml has it. Changing them would change nothing, so they are read-only."""
    folder: RunFolder = field(kw_only=True)
    halt: Halt = field(kw_only=True)
    stopwatch: Stopwatch = field(kw_only=True)
    metrics_collect_interval: int = 1
    cancel_check_interval: int = 1
    async_bookkeeping: bool | None = False
    _is_saving: bool = False
    _guard: HookGuard | None = None
    _late_edits: LateEdits = field(default_factory=LateEdits)
    _between_steps: dict[str, Any] | None = None
    """The small state as it was before the current step."""
    _is_rewound: bool = False
    """Whether a save takes `_between_steps`, and not the current state."""
    _restored_metrics: tuple[str, ...] = ()
    """The names of the metrics that came from a checkpoint, until they are logged."""
    _unfinished_step: UnfinishedStep | None = None

    @property
    def engine(self) -> Engine:
        return self.data_loader.sampler.engine

    @property
    def position(self) -> Position:
        """How far the weights have got."""
        return Position(self.train_module.finished_steps, self.train_module.updates_done)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Wrap `fit` in this, and whatever ends the run, the last consistent state is saved first."""
        self._guard = HookGuard(
            self.callbacks, self.halt, lambda: (self.position, self.train_module.is_mid_update), self._late_edits.check
        )
        yield
        self._guard.raise_failure()  # One from `post_train`, in which the checkpointer has had its turn.

    def _iter_callbacks(self) -> Iterable[Callback]:
        for callback in super()._iter_callbacks():
            yield self._guard.guarding(callback) if self._guard else callback

    def run_hook(self, hook: str, *arguments: Any) -> None:
        """Runs one of the hooks that OLMo-core's callbacks lack."""
        assert self._guard is not None
        for callback in super()._iter_callbacks():
            if overrides(callback, hook):
                self._guard.run(callback, hook, *arguments)

    def _iter_batches(self) -> Generator[dict[str, Any], None, None]:
        # Without any such hook, the loader need not copy the scores, nor offer the groups to other ranks.
        has_post_score = any(overrides(callback, "post_score") for callback in self.callbacks.values())
        post_score = functools.partial(self.run_hook, "post_score") if any(all_gather_object(has_post_score)) else None
        while True:
            self._remember_state()
            for callback in self._iter_callbacks():
                callback.pre_load_batch()
            batch = self.data_loader.next_batch(post_score)
            if batch is None:
                break
            if get_rank() == 0:
                self._late_edits.watch(batch)
            yield batch
            if has_gpu():
                # OLMo-core has just asked torch to warn of each wait for the GPU, and sampling waits for every token.
                torch.cuda.set_sync_debug_mode("default")
        if self.data_loader.is_exhausted:
            log.info("Every prompt is retired, by no_resampling_pass_rate or a weight of 0, so the run finishes here.")
            self.cancel_run("no prompt is left", no_sync=True)
        else:
            self._rewind()  # A halt has cut the sampling short.

    def _fit_epoch(self) -> None:
        assert self._guard is not None
        try:
            with cuda_sync_debug_mode("default"):  # Or those warnings would outlast the run.
                super()._fit_epoch()
        except Interrupted:
            self._rewind()
        except BaseException as error:
            self._guard.report(error)
            self._save_before_failing(error)
            raise
        if self._guard.failure:
            self._save_before_failing(self._guard.failure)
            raise self._guard.failure

    def _remember_state(self) -> None:
        if getattr(self.callbacks.get("checkpointer"), "enabled", False):
            # A callback need not have any state before the first checkpoint, so that is no failure yet.
            state = self._small_state(lambda error: log.debug("A callback has no state to copy:", exc_info=error))
            self._between_steps = copy_without_large_tensors(state)

    def _rewind(self) -> None:
        """Has the next save go back to before a step that will not be finished. Updates that were taken are kept."""
        if self.global_step > self.position.steps:
            self._metrics.pop(self.global_step, None)
            self.global_step = self.position.steps
            if self.position.updates:
                self._unfinished_step = self._step_so_far()
        self.train_module.zero_grads()
        self._is_rewound = self._between_steps is not None and self._between_steps["global_step"] == self.global_step

    def _step_so_far(self) -> UnfinishedStep:
        """Returns what a save between two updates needs, beside the state from before the step."""
        control = self.train_module.control_state()
        step: UnfinishedStep = {
            "format_version": FORMAT_VERSION,
            "samples": None,
            "advantages": {"readings": {}, "credits": []},
            "progress": self.train_module.progress.to_form(),
            "skipped": control["skipped"],
            "skipped_in_a_row": control["skipped_in_a_row"],
        }
        if get_rank() == 0:
            step["samples"] = self.data_loader.unfinished_samples()
            step["advantages"] = self.data_loader.unfinished_advantages()
        return step

    def _save_before_failing(self, error: BaseException) -> None:
        assert self._guard is not None
        save = getattr(self.callbacks.get("checkpointer"), "save_last_state", None)
        if save is None or not self._guard.can_save or self.train_module.is_mid_update or self.halt.is_abandoned:
            return
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        self._rewind()
        try:
            save()
            if copier := self.callbacks.get("remote_copy"):
                copier.post_train()
        except Exception as second_error:
            log.warning("The last state is not saved: %s", first_line(second_error))

    def has_callback(self, cb_class: type[Callback]) -> bool:
        """Says yes while the Trainer is being built, so that it adds no default callbacks. None suits RL."""
        return self.train_module._trainer is not self or super().has_callback(cb_class)

    @property
    def is_canceled(self) -> bool:
        return super().is_canceled or self.halt.agreed

    def check_if_canceled(self) -> None:
        self.halt.agree()
        super().check_if_canceled()

    def _handle_os_signal(self, signalnum: int, stack_frame: FrameType | None) -> None:
        self.halt.on_signal(signalnum, stack_frame)

    def record_metric(self, name: str, *args: Any, **kwargs: Any) -> None:
        # The Trainer's timings of saving and loading arrive at any time; `time/saving` has them under the right step.
        if not name.startswith("checkpoint/"):
            super().record_metric(name, *args, **kwargs)

    def export_model(self, folder: str | Path, notes: dict[str, str] | None = None) -> None:
        """Writes the weights as a Hugging Face folder, with `notes` as further files. Every rank must call this.

        The folder must be new, empty or an earlier export. An adapter is merged into the weights.
        """
        policy = self.train_module.policy
        model_files = self.folder.model_files
        if adapter := policy.adapter:
            self._export(folder, lambda target: write_merged_model(model_files, self.source, adapter, target, notes))
        else:
            tensors = policy.weights()
            self._export(folder, lambda target: write_model(model_files, tensors, target, notes), tensors)

    def export_adapter(self, folder: str | Path) -> None:
        """Like `export_model`, but writes the adapter alone, in PEFT's format."""
        adapter = self.train_module.policy.adapter
        if adapter is None:
            raise InputError("export_adapter needs an adapter. Turn use_peft on, or call export_model.")

        def write(target: Path) -> None:
            base = base_part(self.checkpointer.record.identity.contents[MODEL])
            with replacing_adapter(target, self.folder.model_files, base) as partial:
                write_adapter(adapter, self.source.as_base, partial)

        self._export(folder, write)

    def _export(self, folder: str | Path, write: Callable[[Path], None], gathered: Iterable = ()) -> None:
        with self.stopwatch.measure("saving"), Activity("Exporting", None):
            self.train_module.refuse_diverged("exported")
            failure = None
            if get_rank() == 0:
                try:
                    write(check_export_target(folder, self.folder.path, self.source.folder))
                except (InputError, RunError) as error:
                    failure = error
            for _ in gathered:  # Gathering is collective, so every rank goes through all of it.
                pass
            if failure := broadcast_object(failure):
                raise failure

    def save_checkpoint(self, ephemeral: bool = False) -> Any:
        with self._keeping_metrics():
            return super().save_checkpoint(ephemeral)

    def save_checkpoint_async(self, ephemeral: bool = False) -> Any:
        with self._keeping_metrics():
            return super().save_checkpoint_async(ephemeral)

    @contextlib.contextmanager
    def _keeping_metrics(self) -> Iterator[None]:
        """Keeps a save from logging half a step's metrics. They go into the checkpoint instead."""
        self._is_saving = True
        self.checkpointer.updates = self._updates_to_save
        try:
            yield
        finally:
            self._is_saving = False

    def _log_metrics(self) -> None:
        if not self._is_saving:
            if self._guard and self._guard.failure:
                self._keep_common_metrics()
            super()._log_metrics()
            # The Trainer holds each name to one reduction, and an edited callback may have another than was saved.
            for name in self._restored_metrics:
                self._metrics_reduce_type.pop(name, None)
            self._restored_metrics = ()

    def _keep_common_metrics(self) -> None:
        """Drops the reduced metrics that a failed rank has not recorded, since the others would wait for it."""
        own = {(step, name) for step, row in self._metrics.items() for name in row}
        for step, name in own - own.intersection(*all_gather_object(own)):
            if self._metrics_reduce_type[name] is not None:
                del self._metrics[step][name]

    def state_dict(self) -> Any:
        if self._is_rewound and self._between_steps:
            state = self._between_steps
        else:
            state = self._small_state(self._guard.defer if self._guard else _raise)
        return {**state, "unfinished_step": self._unfinished_step} if self._updates_to_save else state

    @property
    def _updates_to_save(self) -> int:
        return self.position.updates if self.global_step == self.position.steps else 0

    def _small_state(self, on_error: Callable[[Exception], None]) -> dict[str, Any]:
        """Returns all state but weights and optimizer. A callback whose state cannot be pickled is left out."""
        states = {}
        for name, callback in self.callbacks.items():
            try:
                states[name] = checked_for_pickling(callback.state_dict())
            except Exception as error:
                on_error(error)
        callbacks, self.callbacks = self.callbacks, {}  # Or the Trainer would ask each of them again.
        try:
            trainers_own = super().state_dict()
        finally:
            self.callbacks = callbacks
        pending = {step: {name: value.item() for name, value in row.items()} for step, row in self._metrics.items()}
        ours: TrainState = {
            "format_version": FORMAT_VERSION,
            "data_loader": cast(Any, self.data_loader.state_dict()),
            "train_module": self.train_module.control_state(),
            "callbacks": states,
            "callback_classes": {name: type(callback).__name__ for name, callback in self.callbacks.items()},
            "pending_metrics": pending,
            "pending_reductions": {name: self._metrics_reduce_type[name] for row in pending.values() for name in row},
        }
        return {**trainers_own, **ours}

    def load_state_dict(self, state_dict: Any) -> None:
        kept = {}
        for name, callback in self.callbacks.items():
            is_same = state_dict["callback_classes"].get(name) == type(callback).__name__
            if is_same and name in state_dict["callbacks"]:
                kept[name] = state_dict["callbacks"][name]
            elif is_same:
                log.warning("The state of the callback %s could not be saved, so it starts without one.", name)
            elif name in state_dict["callbacks"]:
                log.warning("The callback %s is of another class now, so it starts without its saved state.", name)
        state_dict["callbacks"] = kept
        super().load_state_dict(state_dict)
        self.train_module.load_control_state(state_dict["train_module"])
        self.train_module.finished_steps = self.global_step
        pending = state_dict["pending_metrics"].get(self.global_step, {})
        for name, value in pending.items():
            self.record_metric(name, value, state_dict["pending_reductions"][name])
        self._restored_metrics = tuple(pending)
        if unfinished := state_dict.get("unfinished_step"):
            self._unfinished_step = unfinished
            self.train_module.load_unfinished_step(unfinished)
            self.data_loader.load_unfinished_step(unfinished["samples"], unfinished["advantages"])


def _raise(error: Exception) -> None:
    raise error
