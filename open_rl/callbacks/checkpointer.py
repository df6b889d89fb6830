import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from olmo_core.distributed.utils import barrier, broadcast_object
from olmo_core.train.callbacks import CheckpointerCallback, CheckpointRemovalStrategy
from torch.distributed.checkpoint import CheckpointException

from open_rl.callbacks.base import RunCallback
from open_rl.errors import InputError, RunError
from open_rl.files import set_aside, write_failure
from open_rl.stored.checkpoints import CheckpointFolder, Position, owner
from open_rl.stored.folder import numbered
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)


@dataclass
class PruningCheckpointer(CheckpointerCallback, RunCallback):
    """OLMo-core's checkpointer, pruning by what is on disk, so that a restart forgets no checkpoint."""

    priority: ClassVar[int] = 10

    save_async: bool | None = False
    pre_train_checkpoint: bool | None = False

    _saved_mid_step: bool = False
    """Whether the latest checkpoint still lacks what its step's later hooks change. See `_save_after_step`."""
    _saved: Position = Position(0)
    _has_failed: bool = False

    def __post_init__(self) -> None:
        if self.save_interval is not None and self.save_interval <= 0:
            self.enabled = False
            self.save_interval = None
        if not self.enabled and self.fixed_steps:
            raise InputError("fixed_steps is given, but saving is off. Set save_interval to null to save only those.")
        if self.max_checkpoints == -1:
            self.max_checkpoints = None
        if self.max_checkpoints is not None and self.max_checkpoints < 1:
            raise InputError("max_checkpoints must be at least 1, or -1 for all.")
        if (
            self.ephemeral_save_interval
            or self.ephemeral_cooldown
            or self.remove != CheckpointRemovalStrategy.ephemeral_only
        ):
            raise InputError("There are no ephemeral checkpoints here. Use save_interval and max_checkpoints.")

    @property
    def _folder(self) -> CheckpointFolder:
        return CheckpointFolder(Path(self.save_folder), self.rl.checkpointer.record.run_id)

    def _is_scheduled(self, step: int) -> bool:
        is_periodic = self.save_interval is not None and step % self.save_interval == 0
        return is_periodic or step in (self.fixed_steps or ()) or step == self.trainer.max_steps

    def pre_train(self) -> None:
        if not self.enabled:
            return
        for step, path in numbered(self._folder.path).items():
            is_in_the_way = self.step < step <= (self.trainer.max_steps or 0) and self._is_scheduled(step)
            if is_in_the_way and (other := owner(path)) and not self._folder.is_ours(path):
                raise InputError(
                    f"{path} belongs to the run in {other.output_dir} and would be overwritten. "
                    "Choose another checkpoint_state_dir; resume_from_checkpoint continues from another run."
                )
        super().pre_train()
        position = self.rl.position
        self._saved = Position(0)
        self._has_failed = False
        if broadcast_object(position in self._folder.by_position()):
            self._saved = position
            self._latest_checkpoint_step = self.step
            self._latest_checkpoint_path = str(self._folder.path / position.folder_name)
            self._saved_mid_step = not position.updates
        self._prune()

    def post_train_batch(self) -> None:
        if self.enabled:
            self._finish_background_save(blocking=False)
            if self._is_scheduled(self.step):
                self._save(self.save_async)
                self._saved_mid_step = True

    def pre_load_batch(self) -> None:
        if self._saved_mid_step:
            self._save_after_step()

    def post_train(self) -> None:
        self.save_last_state()

    def save_last_state(self) -> None:
        """Saves at the end of a run, however it ends. If an earlier save has failed, it does not try again."""
        position = self.rl.position
        if not self.enabled or self._has_failed or position == Position(0):
            return
        self._finish_background_save(blocking=True)
        if position > self._saved:
            self._save(save_async=False)
        elif not position.updates:
            self._save_after_step()
        if self.rl.halt.agreed:
            log.info("%s is saved in %s. The same command resumes.", position, self._latest_checkpoint_path)

    def _save(self, save_async: bool | None) -> None:
        self._finish_background_save(blocking=True)
        position = self.rl.position
        path = self._folder.path / position.folder_name
        if self.is_leader and path.exists():
            log.warning("%s is not this run's. It is now %s.", path, set_aside(path, "other"))
        barrier()
        with self._writing(path), Activity("Saving the checkpoint", None):
            self.rl.train_module.refuse_diverged("saved")
            self._save_checkpoint(save_async=bool(save_async))
        self._saved = position
        self._prune()

    def _save_after_step(self) -> None:
        """Adds what the step's later hooks have changed, such as a held rate or a callback's own state."""
        self._saved_mid_step = False
        with self.rl.stopwatch.measure("saving"):
            self.rl.checkpointer.save_after_step(Path(self._latest_checkpoint_path), self.trainer.state_dict())

    def _finish_background_save(self, blocking: bool) -> None:
        if self.checkpoint_pending:
            with self._writing(Path(self._latest_checkpoint_path)):
                self._await_last_checkpoint(blocking)
            self._prune()

    def _prune(self) -> None:
        if self.is_leader:
            with self.rl.stopwatch.measure("saving"):
                self._folder.prune(self.max_checkpoints, self.rl.checkpointer.being_copied)

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            with self.rl.stopwatch.measure("saving"):
                yield
        except (OSError, RuntimeError, CheckpointException) as error:
            self._has_failed = True
            failure = error if isinstance(error, RunError) else write_failure(path, _root_cause(error))
            if self.is_leader:
                self._folder.clear_half_written()
            raise failure from error


def _root_cause(error: Any) -> BaseException:
    """Unwraps torch's errors down to the OSError behind them, or else to the innermost error."""
    while True:
        if isinstance(error, CheckpointException):
            error, _traceback = next(iter(error.failures.values()))  # That of the first rank that failed.
        elif not isinstance(error, OSError) and error.__context__:
            error = error.__context__
        else:
            return error
