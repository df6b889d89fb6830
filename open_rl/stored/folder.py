"""A run's folder: what is where."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_rl.errors import InputError
from open_rl.files import read_jsonl
from open_rl.stored.forms import ADAPTER, CONFIG, LOCK, MODEL_FILES, RUN_RECORD, NewerFormat
from open_rl.stored.record import RunRecord


class FolderInUse(InputError):
    """Another live run has the folder's lock."""


@dataclass
class Result:
    """What `fit` returns."""

    metrics: dict[str, float]
    """The last step's row of metrics.jsonl."""
    model_dir: Path | None
    """The final model, as a Hugging Face folder; None with `hf_export` switched off."""
    output_dir: Path


class RunFolder:
    """The paths within a run's `output_dir`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG
        self.record = path / RUN_RECORD
        self.lock = path / LOCK
        self.metrics = path / "metrics.jsonl"
        self.warnings = path / "warnings.jsonl"
        self.log = path / "train.log"
        self.model = path / "hf"
        self.adapter = path / ADAPTER
        self.model_files = path / MODEL_FILES
        self.model_steps = path / "hf_steps"
        self.traces = path / "traces"
        self.evals = path / "evals"
        self.samples = path / "samples"
        self.pictures = path / "pictures"
        self.report = path / "report.html"

    @property
    def needed_to_continue(self) -> list[Path]:
        """All but the checkpoints, the exports and the report, which is made from these."""
        files = [self.record, self.config, self.metrics, self.warnings, self.log]
        return [*files, self.model_files, self.traces, self.evals, self.samples, self.pictures]

    def engine_log(self, number: int) -> Path:
        return self.path / "engines" / f"engine{number}.log"

    def checkpoints(self, checkpoint_state_dir: str | None) -> Path:
        return Path(checkpoint_state_dir).expanduser() if checkpoint_state_dir else self.path / "checkpoints"

    def recorded_checkpoints(self, record: RunRecord) -> Path:
        """Returns the record's checkpoint folder. If that was inside the run's folder, it has moved with it."""
        recorded = Path(record.checkpoint_dir)
        return (
            self.path / recorded.relative_to(record.output_dir)
            if recorded.is_relative_to(record.output_dir)
            else recorded
        )

    def read_record(self) -> RunRecord | None:
        if not self.record.exists():
            return None
        try:
            return RunRecord.read(self.record)
        except NewerFormat:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.record} ({error}). Choose another output_dir.") from error

    def is_live(self) -> bool:
        """Whether a run holds the folder's lock."""
        try:
            with self.lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def foreign_file(self) -> Path | None:
        """Returns something that a new run would replace, in a folder that holds no run."""
        if self.record.exists():
            return None
        ours = (self.metrics, self.model, self.model_steps, self.traces, self.evals, *numbered(self.samples).values())
        return next((path for path in ours if path.exists()), None)

    def forget_after(self, step: int) -> Path | None:
        """Clears the way for the steps after `step` to be trained again; with -1, for a new start.

        Weights are never deleted, and neither is anything of a run that starts anew. Those go into a new folder in
        `abandoned/`, which is returned.
        """

        def after_the_step(folder: Path) -> list[Path]:
            return [path for number, path in numbered(folder).items() if number > step]

        to_move = after_the_step(self.model_steps)
        samples = after_the_step(self.traces) + after_the_step(self.evals) + after_the_step(self.samples)
        restarts_a_trained_run = step < 0 and (to_move or self.model.exists() or self.last_logged_step() > 0)
        if restarts_a_trained_run:
            to_move += samples
            to_move += [path for path in (self.model, self.adapter, self.metrics) if path.exists()]
        else:
            for path in samples:
                path.unlink()
        if not to_move:
            return None
        attempts = (self.path / "abandoned" / f"attempt{number}" for number in itertools.count(1))
        attempt = next(path for path in attempts if not path.exists())
        for path in to_move:
            target = attempt / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        return attempt

    def last_logged_step(self) -> int:
        """Returns the last step in metrics.jsonl, or -1 if there is none."""
        return max((row["step"] for row in read_jsonl(self.metrics)), default=-1)

    def result(self) -> Result:
        rows: list[dict[str, Any]] = read_jsonl(self.metrics)
        return Result(rows[-1] if rows else {}, self.model if self.model.is_dir() else None, self.path)


def numbered(folder: Path) -> dict[int, Path]:
    """Returns the `step{N}` folders and `step{N}.jsonl` files in `folder`, by rising step."""
    matches = ((re.fullmatch(r"step(\d+)(\.jsonl)?", path.name), path) for path in folder.glob("step*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def check_writable(folder: Path, setting_name: str) -> None:
    existing = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        reason = "may not be written to" if existing.is_dir() else "is not a folder"
        raise InputError(f"Cannot write to {folder}, because {existing} {reason}. Choose another {setting_name}.")


@contextlib.contextmanager
def locked(folder: Path, setting_name: str) -> Iterator[None]:
    """Keeps other runs out of `folder`. The system releases the lock however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another {setting_name}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUse(
                f"Another live run is using {folder}. Stop it, or choose another {setting_name}."
            ) from None
        yield


@contextlib.contextmanager
def locked_run(folder: RunFolder, checkpoint_state_dir: str | None) -> Iterator[None]:
    """Keeps other runs out of a run's folder, and out of its `checkpoint_state_dir`."""
    checkpoint_dir = folder.checkpoints(checkpoint_state_dir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(folder.path, "output_dir"))
        if checkpoint_state_dir and checkpoint_dir.resolve() != folder.path.resolve():
            stack.enter_context(locked(checkpoint_dir, "checkpoint_state_dir"))
        yield
