"""Decides where a run starts: afresh, from a checkpoint, or not at all because it is finished."""

import logging
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from open_rl.errors import InputError
from open_rl.files import checksums, read_jsonl
from open_rl.stored import earlier_releases, effects, migrations
from open_rl.stored.changes import Change, RawRows, compare, listed
from open_rl.stored.checkpoints import (
    CheckpointFolder,
    checkpoints_in,
    damage,
    is_between_updates,
    is_complete,
    owner,
    step_of,
)
from open_rl.stored.config_file import write_config
from open_rl.stored.effects import Effect
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import LOCK
from open_rl.stored.record import Identity, RecordedChange, RunRecord
from open_rl.stored.shared_reading import Checksums

log = logging.getLogger(__name__)


@dataclass
class Request:
    """What a command asks for."""

    identity: Identity
    steps: int
    raw_rows: RawRows
    checkpoint: str | None
    """Its `resume_from_checkpoint`."""
    checkpoint_state_dir: str | None
    read_checksums: Checksums = checksums

    def changes_from(self, record: RunRecord) -> list[Change]:
        return compare(record.identity, self.identity, self.raw_rows)


@dataclass
class Start:
    """Where a run starts."""

    folder: RunFolder
    record: RunRecord
    checkpoint: Path | None = None
    is_finished: bool = False
    changes: list[Change] = field(default_factory=list)
    """How this start differs from the checkpoint, or from the finished run."""

    @property
    def has_new_data(self) -> bool:
        return self._has(effects.DATA, Effect.FIXED)

    @property
    def is_new_stage(self) -> bool:
        return any(self._has(name, Effect.FIXED) for name in (effects.DATA, effects.SEED, *effects.BATCH_SIZES))

    @property
    def has_new_reference(self) -> bool:
        return self._has(effects.REFERENCE, Effect.REPAIR)

    def _has(self, name: str, at_least: Effect) -> bool:
        return any(change.name == name and change.effect >= at_least for change in self.changes)

    def write(self) -> None:
        """Makes this start's settings and record the folder's."""
        migrations.keep_older_files(self.folder.path)
        write_config(self.record.identity, self.folder)
        self.record.write(self.folder.record)


def begun_run(folder: RunFolder, checkpoint_dir: Path) -> RunRecord | None:
    """Returns the record of the run that belongs in `folder`, if that has anything to lose. It changes no file."""
    if earlier := migrations.run_among_checkpoints(folder.path, checkpoint_dir):
        folder = RunFolder(earlier.parent)
    record = folder.read_record() or _record_in_checkpoints(folder, checkpoint_dir)
    if record is None:
        return None
    has_checkpoints = CheckpointFolder(checkpoint_dir, record.run_id).by_position()
    return record if has_checkpoints or read_jsonl(folder.metrics) or record.finished_at is not None else None


def find_start(request: Request, folder: RunFolder) -> Start:
    """Returns where the run in `folder` starts, and refuses a start that is another run. Hold `locked_run` for this."""
    checkpoint_dir = folder.checkpoints(request.checkpoint_state_dir)
    if migrations.copy_run_from_among_checkpoints(folder.path, checkpoint_dir):
        log.info("All of this run but its checkpoints is copied from %s to %s.", checkpoint_dir, folder.path)
    if foreign := folder.foreign_file():
        raise InputError(f"{foreign} is not from an open_rl run and would be lost. Choose another output_dir.")
    record = begun_run(folder, checkpoint_dir)
    if record is None:
        record = RunRecord(uuid.uuid4().hex, request.identity)
    else:
        changes = request.changes_from(record)
        _refuse_another_run(changes, folder)
        if unseen := earlier_releases.what_was_not_recorded(record.identity.release):
            log.info(unseen)
        _refuse_forgotten_checkpoints(record, folder, checkpoint_dir)
        # A run that a callback ended early stays finished too, until it is asked for more than it had planned.
        if record.finished_at is not None and request.steps <= (record.planned_steps or 0):
            _refuse_another_result(request, record, changes, folder)
            return Start(folder, record, is_finished=True, changes=changes)

    checkpoints = CheckpointFolder(checkpoint_dir, record.run_id)
    checkpoint = _choose_checkpoint(request, record, folder, checkpoints)
    start = Start(folder, record, checkpoint)
    record.changes = []
    if checkpoint is not None:
        _note_changes(start, request, checkpoint)
    _reconcile_metrics(record, folder, checkpoint)
    checkpoints.clear_half_written()
    record.identity = request.identity
    record.output_dir = str(folder.path.resolve())
    record.checkpoint_dir = str(checkpoint_dir.resolve())
    record.finished_at = None
    record.planned_steps = request.steps
    return start


def _refuse_another_run(changes: list[Change], folder: RunFolder) -> None:
    if fixed := [change for change in changes if change.effect == Effect.FIXED]:
        raise InputError(
            f"{folder.path} holds a run that differs from this one: {listed(fixed)}. Choose another output_dir (with "
            "resume_from_checkpoint, a new stage may change the data and all else but the model), or undo the change."
        )


def _refuse_forgotten_checkpoints(record: RunRecord, folder: RunFolder, checkpoint_dir: Path) -> None:
    recorded = folder.recorded_checkpoints(record)
    if (
        recorded.resolve() != checkpoint_dir.resolve()
        and not CheckpointFolder(checkpoint_dir, record.run_id).by_position()
        and CheckpointFolder(recorded, record.run_id).by_position()
    ):
        raise InputError(f"This run's checkpoints are in {recorded}. Set checkpoint_state_dir to that, or move them.")


def _refuse_another_result(request: Request, record: RunRecord, changes: list[Change], folder: RunFolder) -> None:
    """Refuses a start whose settings or code would not have given the finished run's result."""
    differences = [str(change) for change in changes if change.effect >= Effect.RESULT]
    if request.steps != record.planned_steps:
        differences.append(f"it had {record.planned_steps} steps, and now has {request.steps}")
    wanted = origin(request.checkpoint, folder, record)
    if wanted and wanted != origin(record.started_from, folder, record):
        differences.append(f"it did not start from {request.checkpoint}")
    if differences:
        raise InputError(
            f"{folder.path} holds a finished run that differs from this one: {'; '.join(differences)}. Choose another "
            f"output_dir for a new run, or raise num_training_steps above {record.planned_steps} to train on with the "
            "change. `open-rl eval` evaluates a finished model anew."
        )


def origin(name: str | None, folder: RunFolder, record: RunRecord) -> Path | None:
    """Returns where a `resume_from_checkpoint` leads, unless that is the run's own folder or checkpoints."""
    if name is None:
        return None
    path = Path(name).expanduser().resolve()
    own = (folder.path.resolve(), folder.recorded_checkpoints(record).resolve())
    return None if any(map(path.is_relative_to, own)) else path


def _choose_checkpoint(
    request: Request, record: RunRecord, folder: RunFolder, checkpoints: CheckpointFolder
) -> Path | None:
    checkpoint = checkpoints.repair_and_find_newest(request.read_checksums)
    requested = request.checkpoint
    if requested and (checkpoint is None or requested != record.started_from):
        named = _named_checkpoint(requested, request)
        if checkpoint is not None and named.resolve() != checkpoint.resolve() and Path(requested) != checkpoints.path:
            raise InputError(
                f"resume_from_checkpoint names {named}, but this run has got to {checkpoint}. "
                "Remove the setting to go on from there, or choose another output_dir to branch off."
            )
        checkpoint = checkpoint or named
        record.started_from = requested
    if checkpoint is None and record.finished_at is not None:
        raise InputError(
            f"{folder.path} finished at step {record.finished_at} and has no checkpoint in {checkpoints.path} to go "
            "on from. Choose another output_dir."
        )
    if checkpoint is not None and (step := step_of(checkpoint)) > request.steps:
        raise InputError(f"{checkpoint} is at step {step}, past this run's {request.steps}. Raise num_training_steps.")
    return checkpoint


def _note_changes(start: Start, request: Request, checkpoint: Path) -> None:
    """Records how this start differs from the checkpoint. What a later attempt changed is not in its weights."""
    saved = owner(checkpoint)
    assert saved is not None
    start.changes = request.changes_from(saved)
    step = step_of(checkpoint)
    if start.is_new_stage:
        _check_stage(checkpoint, step, request.steps)
    if saved.run_id == start.record.run_id:
        if step == request.steps and not is_between_updates(checkpoint):
            _refuse_changes_after_the_last_step(start)
        start.record.changes = saved.changes
    for change in start.changes:
        if change.effect >= Effect.NOTED:
            start.record.changes.append(RecordedChange(step, change.name, change.was, change.now))


def _refuse_changes_after_the_last_step(start: Start) -> None:
    """Refuses to finish a run under settings that it never trained with. A callback may still be mended or removed."""
    late = [each for each in start.changes if each.effect >= Effect.LEARNING and not each.name.startswith("callbacks.")]
    if late:
        raise InputError(
            f"{start.folder.path} has no step left to train with this: {listed(late)}. Undo the change, raise "
            "num_training_steps, or choose another output_dir."
        )


def _check_stage(checkpoint: Path, step: int, steps: int) -> None:
    if is_between_updates(checkpoint):
        raise InputError(
            f"{checkpoint} holds half a step on the earlier data and seed. "
            "Set resume_from_checkpoint to the folder of a whole step, or finish that step in its own run."
        )
    if step == steps:
        raise InputError(
            f"{checkpoint} is at step {step} already, and steps count from the first stage's start. "
            "Raise num_training_steps."
        )
    log.info("This stage trains steps %d to %d, from the start of its data.", step + 1, steps)


def _reconcile_metrics(record: RunRecord, folder: RunFolder, checkpoint: Path | None) -> None:
    """Refuses a broken metrics.jsonl. If logged steps will be trained again, it gives the record a new W&B run."""
    for number, row in enumerate(read_jsonl(folder.metrics), 1):
        if not isinstance(row, dict) or "step" not in row:
            raise InputError(f"{folder.metrics}, line {number} is no row of metrics. Mend or remove that line.")
    if checkpoint is None and folder.last_logged_step() > 0:
        log.warning("%s has no checkpoint, so the run starts again from step 0.", folder.path)
    if record.tracking_id and folder.last_logged_step() > (step_of(checkpoint) if checkpoint else 0):
        # A W&B run cannot go back: it would drop the steps that are done again, and keep the abandoned ones.
        record.tracking_id = f"{record.tracking_id.partition('-redo')[0]}-redo{uuid.uuid4().hex[:6]}"


def refuse_missing_mount(folder: RunFolder, checkpoint_dir: Path) -> None:
    """Refuses a run that has trained, if its `checkpoint_dir` has neither checkpoints nor a lock file.

    Call this before locking that folder, which makes the file.
    """
    record = folder.read_record()
    if record is None or record.finished_at is not None or record.checkpoint_dir != str(checkpoint_dir.resolve()):
        return
    is_apart = not checkpoint_dir.resolve().is_relative_to(folder.path.resolve())
    has_been_used = (checkpoint_dir / LOCK).exists() or checkpoints_in(checkpoint_dir)
    if is_apart and not has_been_used and read_jsonl(folder.metrics):
        raise InputError(
            f"{folder.path} has trained, but its checkpoint_state_dir, {checkpoint_dir}, is missing or empty. Mount "
            "it, and run the same command again. To start anew, choose another output_dir or checkpoint_state_dir."
        )


def _record_in_checkpoints(folder: RunFolder, checkpoint_dir: Path) -> RunRecord | None:
    """Returns the newest checkpoint's record for this folder. On a cluster, only checkpoints may outlive a job."""
    records = filter(None, map(owner, reversed(checkpoints_in(checkpoint_dir).values())))
    return next((record for record in records if record.output_dir == str(folder.path.resolve())), None)


def find_checkpoint(name: str) -> Path | None:
    """Returns the checkpoint at `name`, or the newest of the folder of checkpoints or the run there."""
    folder = RunFolder(Path(name).expanduser())
    if record := folder.read_record():
        recorded = CheckpointFolder(folder.recorded_checkpoints(record), record.run_id).by_position()
        if recorded:
            return recorded[max(recorded)]
    candidates = [
        folder.path,
        *reversed(checkpoints_in(folder.path).values()),
        *reversed(checkpoints_in(folder.checkpoints(None)).values()),
    ]
    return next((candidate for candidate in candidates if is_complete(candidate)), None)


def _named_checkpoint(name: str, request: Request) -> Path:
    found = find_checkpoint(name)
    if found is None:
        raise InputError(
            f"resume_from_checkpoint: there is no checkpoint at {name}. Mend the path, or remove the setting."
        )
    if problem := damage(found, read=request.read_checksums):
        raise InputError(f"resume_from_checkpoint: {found} is damaged or not from open_rl ({problem}). Name another.")
    record = owner(found)
    assert record is not None
    was = record.identity.settings.get(effects.OBJECTIVE, "rl")
    now = request.identity.settings.get(effects.OBJECTIVE, "rl")
    if was != now:
        raise InputError(
            f"{found} is from a run of objective {was}, and this one has {now}. To start anew from its weights, give "
            "it as model_name_or_path, in place of resume_from_checkpoint."
        )
    changes = request.changes_from(record)
    if of_model := [each for each in changes if each.name in (effects.MODEL, effects.LORA)]:
        raise InputError(
            f"{found} is from a run that differs from this one: {listed(of_model)}. To start anew from its weights, "
            "give it as model_name_or_path instead. Else remove resume_from_checkpoint, or undo the change."
        )
    return found
