"""Finds the folder of a run that has no `output_dir`: runs/NAME, or else runs/NAME-2, runs/NAME-3 and so on."""

import contextlib
import glob
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from open_rl.errors import InputError
from open_rl.files import write_failure
from open_rl.stored.changes import strongest
from open_rl.stored.checkpoints import CheckpointFolder
from open_rl.stored.effects import Effect
from open_rl.stored.folder import RunFolder
from open_rl.stored.record import RunRecord
from open_rl.stored.resume import Request, begun_run, origin

log = logging.getLogger(__name__)


@contextlib.contextmanager
def choosing(first: Path) -> Iterator[None]:
    """Has commands that start at the same time take turns, until each has locked a folder and written its record."""
    lock = FileLock(first.with_name(".choosing.lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise write_failure(first.parent, error) from error
    try:
        yield
    finally:
        lock.release()


def stored_runs(first: Path, name: str, checkpoint_state_dir: str | None) -> list[tuple[RunFolder, RunRecord]]:
    """Returns the runs of this name that have begun or are about to, in the order of their folders."""
    later = {}
    for path in first.parent.glob(f"{glob.escape(first.name)}-*"):
        if number := re.fullmatch(r"-([0-9]+)", path.name.removeprefix(first.name)):
            later[int(number[1])] = path
    runs = []
    for folder in map(RunFolder, [first, *(later[number] for number in sorted(later))]):
        try:
            record = begun_run(folder, folder.checkpoints(checkpoint_state_dir))
        except InputError as error:
            if folder.path == first:
                raise
            log.warning("%s is passed over: %s", folder.path, error)
            continue
        if record is None and folder.is_live():
            record = folder.read_record()
        if record is None:
            continue
        settings = record.identity.settings
        # The folder NAME-2 may also be the first of a run that is called so.
        if folder.path == first or (settings.get("run_name") or settings.get("exp_name")) == name:
            runs.append((folder, record))
    return runs


def same_run(request: Request, runs: list[tuple[RunFolder, RunRecord]]) -> RunFolder | None:
    """Returns the folder that holds the request's run. If several could, the one that differs least."""
    distances = {}
    for folder, record in runs:
        effect = strongest(request.changes_from(record))
        # A finished run needs no repair, so there edited code is the next experiment.
        strongest_allowed = Effect.REPAIR if record.finished_at is None else Effect.RESULT
        has_same_origin = origin(request.checkpoint, folder, record) == origin(record.started_from, folder, record)
        if effect <= strongest_allowed and has_same_origin and request.steps >= _fewest_steps(folder, record):
            distances[folder] = max(effect, Effect.NOTED), request.steps != record.planned_steps
    return min(distances, key=distances.__getitem__, default=None)


def free_folder(first: Path, checkpoint_state_dir: str | None) -> RunFolder:
    siblings = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    for folder in map(RunFolder, itertools.chain([first], siblings)):
        is_taken = folder.path.is_file() or folder.foreign_file() or folder.is_live()
        with contextlib.suppress(InputError):  # What cannot be read is not free.
            if not (is_taken or begun_run(folder, folder.checkpoints(checkpoint_state_dir))):
                return folder
    raise AssertionError("There is no end of siblings.")


def _fewest_steps(folder: RunFolder, record: RunRecord) -> int:
    """Returns the fewest steps that the run can be asked for, since it cannot undo what it has finished or saved."""
    if record.finished_at is not None:
        return record.planned_steps or 0
    saved = CheckpointFolder(folder.recorded_checkpoints(record), record.run_id).by_position()
    return max((position.steps + 1 if position.updates else position.steps for position in saved), default=0)
