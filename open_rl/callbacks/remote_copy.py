import logging
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from olmo_core.distributed.utils import barrier

from open_rl.callbacks.base import RunCallback
from open_rl.errors import RunError, first_line
from open_rl.stored.checkpoints import CheckpointFolder
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import AFTER_STEP
from open_rl.stored.remote import RemoteCheckpoints
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60
_SECONDS_BETWEEN_WARNINGS = 600


@dataclass
class RemoteCopyCallback(RunCallback):
    """Copies each complete checkpoint to `remote_checkpoint_dir`, while training goes on."""

    priority: ClassVar[int] = 9  # After the checkpointer.

    url: str = ""
    patience: float = 300
    """At the end of a run, for how many seconds copies may fail before it gives up."""

    def pre_train(self) -> None:
        if self.is_leader:
            checkpointer = self.rl.checkpointer
            self._local = CheckpointFolder(Path(self.trainer.save_folder), checkpointer.record.run_id)
            self._keep = getattr(self.trainer.callbacks["checkpointer"], "max_checkpoints", None)
            remote = RemoteCheckpoints(self.url)
            self._copier = _Copier(remote, self.rl.folder, self._local.run_id, self._keep, checkpointer.being_copied)

    def pre_load_batch(self) -> None:
        if self.is_leader:
            self._copier.offer(list(self._local.by_position().values()))

    def post_train(self) -> None:
        """Waits for the last copies. The trainer also calls this after a failure, once the last state is saved."""
        if self.is_leader:
            self.pre_load_batch()
            with Activity(f"Copying the checkpoint to {self.url}", None):
                if not self._copier.wait(self.patience):
                    self.rl.halt.request(RunError(f"Copying to {self.url} has failed. The same command tries again."))
            self._local.prune(self._keep, self.rl.checkpointer.being_copied)
        barrier()  # Once a rank has ended, the others get only seconds.

    def close(self) -> None:
        """Warns of checkpoints that are not copied. After a failure that allows no save, nothing waits for them."""
        if copier := getattr(self, "_copier", None):
            for path in copier.stop():
                log.warning("%s is NOT copied to %s. Keep this disk, or it is lost.", path, self.url)


class _Version(NamedTuple):
    """A checkpoint as it was at some time. Its `AFTER_STEP` file is written later, and then it is copied again."""

    path: Path
    changed_at: int

    @classmethod
    def of(cls, checkpoint: Path) -> "_Version":
        after_step = checkpoint / AFTER_STEP
        return cls(checkpoint, after_step.stat().st_mtime_ns if after_step.exists() else 0)


class _Copier:
    """A thread that sends the newest checkpoint first, and tries again for as long as the run lasts."""

    def __init__(
        self, remote: RemoteCheckpoints, folder: RunFolder, run_id: str, keep: int | None, being_copied: set[Path]
    ) -> None:
        self.url = remote.url
        self._remote = remote
        self._folder = folder
        self._run_id = run_id
        self._keep = keep
        self._being_copied = being_copied
        self._changed = threading.Condition()
        self._offered: list[_Version] = []
        self._done: set[_Version] = set()
        self._failing_since: float | None = None
        self._warned_at = 0.0
        self._is_stopped = False
        threading.Thread(target=self._work, name="remote copy", daemon=True).start()

    def offer(self, checkpoints: list[Path]) -> None:
        """Sets which checkpoints are to be copied. They come oldest first."""
        offered = [_Version.of(path) for path in checkpoints]
        with self._changed:
            self._offered = offered
            self._changed.notify_all()

    def wait(self, patience: float) -> bool:
        """Returns whether all that was offered is copied."""
        started = time.monotonic()
        with self._changed:
            while self._waiting():
                if self._failing_since and time.monotonic() - max(started, self._failing_since) > patience:
                    return False
                self._changed.wait(1)
        return True

    def stop(self) -> list[Path]:
        """Returns the checkpoints that are not copied."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            return [version.path for version in self._waiting()]

    def _waiting(self) -> list[_Version]:
        return [each for each in self._offered if each not in self._done]

    def _work(self) -> None:
        pause = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopped, pause)
                self._changed.wait_for(lambda: self._is_stopped or self._waiting())
                if self._is_stopped:
                    return
                newest = self._waiting()[-1]
            is_done = self._copy(newest.path)
            pause = 0 if is_done else min(2 * pause + 1, _LONGEST_PAUSE)
            with self._changed:
                if is_done:
                    self._done.add(newest)
                self._changed.notify_all()

    def _copy(self, checkpoint: Path) -> bool:
        """Returns False if the copy must be tried again."""
        self._being_copied.add(checkpoint)
        try:
            self._remote.send(checkpoint, self._folder, self._run_id)
            self._remote.prune(self._keep)
        except Exception as error:  # Each store's client has errors of its own.
            if not checkpoint.exists():
                return True  # It was pruned before its turn came.
            self._tell_of_failure(checkpoint, error)
            return False
        finally:
            self._being_copied.discard(checkpoint)
        if self._failing_since:
            log.info("%s works again, and has %s.", self.url, checkpoint.name)
        self._failing_since = None
        return True

    def _tell_of_failure(self, checkpoint: Path, error: Exception) -> None:
        now = time.monotonic()
        if self._failing_since is None or now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            log.warning(
                "%s is not yet copied to %s (%s). Training goes on, and the copy is tried again.",
                checkpoint.name,
                self.url,
                first_line(error),
            )
        self._failing_since = self._failing_since or now
