"""Decides where a run starts: afresh, from a checkpoint, or not at all because it is finished."""

import hashlib
import json
import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from open_rl.data.prompts import PromptSet
from open_rl.errors import InputError
from open_rl.files import read_jsonl
from open_rl.model.adapter_files import ADAPTER_WEIGHTS, StoredAdapter
from open_rl.model.lora import AdapterSpec
from open_rl.model.source import ModelSource
from open_rl.run_folder import LOCK, RunFolder, RunRecord
from open_rl.training.checkpoints import (
    CheckpointFolder,
    checkpoints_in,
    damage,
    is_between_updates,
    is_complete,
    owner,
    step_of,
)

log = logging.getLogger(__name__)

Identity = dict[str, dict[str, str]]
_READING = "read_as_release"
_MODEL = "model_name_or_path"
_DATA = "dataset_mixer_list"
_EVAL_DATA = "dataset_mixer_eval_list"
_REFERENCE = "ref_model_name_or_path"
_LORA = "use_peft"
_UNSET = {"fingerprint": "", "description": "unset"}
_FIXED_IN_A_FOLDER = (_MODEL, _LORA, _DATA, "seed")
_SAMPLED_BLOCKS = 1024
_BLOCK_BYTES = 2**18


@dataclass
class Start:
    """Where a run starts."""

    record: RunRecord
    checkpoint: Path | None = None
    is_finished: bool = False
    changes: frozenset[str] = frozenset()
    """The entries of the run's identity that differ from those of the checkpoint."""

    @property
    def has_new_data(self) -> bool:
        return _DATA in self.changes

    @property
    def is_new_stage(self) -> bool:
        return self.has_new_data or "seed" in self.changes

    @property
    def has_new_reference(self) -> bool:
        return _REFERENCE in self.changes


def find_start(identity: Identity, steps: int, requested: str | None, folder: RunFolder, checkpoint_dir: Path) -> Start:
    """`steps` is the run's length, and `requested` is `resume_from_checkpoint`."""
    record = folder.read_record() or _record_in_checkpoints(folder, checkpoint_dir)
    checkpoints = CheckpointFolder(checkpoint_dir, record.run_id if record else uuid.uuid4().hex)
    if record and _has_begun(record, folder, checkpoints):
        fix = "Choose another output_dir (with resume_from_checkpoint, a new stage may change the data and the seed)"
        _refuse_changes(record.identity, identity, _FIXED_IN_A_FOLDER, f"{folder.path} holds a run", fix)
        recorded = folder.recorded_checkpoints(record)
        if (
            recorded.resolve() != checkpoint_dir.resolve()
            and not checkpoints.by_position()
            and CheckpointFolder(recorded, record.run_id).by_position()
        ):
            raise InputError(
                f"This run's checkpoints are in {recorded}. Set checkpoint_state_dir to that, or move them."
            )
        # A run that a callback ended early stays finished too, until it is asked for more than it had planned.
        if record.finished_at is not None and steps <= (record.planned_steps or 0):
            return Start(record, is_finished=True)
        changeable = (_EVAL_DATA, _REFERENCE)
        record.identity = {name: entry for name, entry in record.identity.items() if name not in changeable}
        record.identity |= {name: identity[name] for name in changeable if name in identity}
    else:
        record = RunRecord(checkpoints.run_id, identity, os.environ.get("WANDB_RUN_ID") or checkpoints.run_id[:16])
    checkpoint = checkpoints.newest_whole()
    if requested and (checkpoint is None or requested != record.started_from):
        named = _named_checkpoint(requested, identity)
        if checkpoint is not None and named.resolve() != checkpoint.resolve() and Path(requested) != checkpoint_dir:
            raise InputError(
                f"resume_from_checkpoint names {named}, but this run has got to {checkpoint}. "
                "Remove the setting to go on from there, or choose another output_dir to branch off."
            )
        checkpoint = checkpoint or named
        record.started_from = requested
    if checkpoint is None and record.finished_at is not None:
        raise InputError(
            f"{folder.path} finished at step {record.finished_at} and has no checkpoint in {checkpoint_dir} to go on "
            "from. Choose another output_dir."
        )
    if checkpoint is not None and (step := step_of(checkpoint)) > steps:
        raise InputError(f"{checkpoint} is at step {step}, past this run's {steps}. Raise num_training_steps.")
    start = Start(record, checkpoint, changes=_changes_since(checkpoint, identity))
    if checkpoint is not None and start.is_new_stage:
        _check_stage(checkpoint, steps)
    for number, row in enumerate(read_jsonl(folder.metrics), 1):
        if not isinstance(row, dict) or "step" not in row:
            raise InputError(f"{folder.metrics}, line {number} is no row of metrics. Mend or remove that line.")
    if checkpoint is None and folder.last_logged_step() > 0:
        log.warning("%s has no checkpoint, so the run starts again from step 0.", folder.path)
    if folder.last_logged_step() > (step_of(checkpoint) if checkpoint else 0):
        # A W&B run cannot go back: it would drop the steps that are done again, and keep the abandoned ones.
        record.tracking_id = f"{record.tracking_id.partition('-redo')[0]}-redo{uuid.uuid4().hex[:6]}"
    checkpoints.clear_half_written()
    record.output_dir = str(folder.path.resolve())
    record.checkpoint_dir = str(checkpoint_dir.resolve())
    record.finished_at = None
    record.planned_steps = steps
    return start


def _changes_since(checkpoint: Path | None, now: Identity) -> frozenset[str]:
    if checkpoint is None or (record := owner(checkpoint)) is None:
        return frozenset()
    changes = set()
    for name in (_DATA, "seed", _EVAL_DATA, _REFERENCE):
        was, became = (side.get(name, _UNSET) for side in (record.identity, now))
        if was["fingerprint"] != became["fingerprint"]:
            changes.add(name)
            log.info("%s was %s, and is now %s.", name, was["description"], became["description"])
    return frozenset(changes)


def _check_stage(checkpoint: Path, steps: int) -> None:
    if is_between_updates(checkpoint):
        raise InputError(
            f"{checkpoint} holds half a step on the earlier data and seed. "
            "Set resume_from_checkpoint to the folder of a whole step, or finish that step in its own run."
        )
    if (step := step_of(checkpoint)) == steps:
        raise InputError(
            f"{checkpoint} is at step {step} already, and steps count from the first stage's start. "
            "Raise num_training_steps."
        )
    log.info("This stage trains steps %d to %d, from the start of its data.", step + 1, steps)


def release_that_began(folder: RunFolder, checkpoint_dir: Path, requested: str | None) -> str | None:
    """Returns 0.1.0 if this start goes on with a run that reads its data as that release did."""
    record = folder.read_record() or _record_in_checkpoints(folder, checkpoint_dir)
    if record is None or not _has_begun(record, folder, CheckpointFolder(checkpoint_dir, record.run_id)):
        checkpoint = _find_checkpoint(requested) if requested else None
        record = owner(checkpoint) if checkpoint else None
    return "0.1.0" if record and _READING not in record.identity else None


def _has_begun(record: RunRecord, folder: RunFolder, checkpoints: CheckpointFolder) -> bool:
    return bool(checkpoints.by_position() or read_jsonl(folder.metrics) or record.finished_at is not None)


def refuse_missing_mount(folder: RunFolder, checkpoint_dir: Path) -> None:
    """Call this before locking `checkpoint_dir`. The run has left its lock file there, unless it is another place."""
    record = folder.read_record()
    if record is None or record.finished_at is not None or record.checkpoint_dir != str(checkpoint_dir.resolve()):
        return
    is_apart = not checkpoint_dir.resolve().is_relative_to(folder.path.resolve())
    if (
        is_apart
        and read_jsonl(folder.metrics)
        and not ((checkpoint_dir / LOCK).exists() or checkpoints_in(checkpoint_dir))
    ):
        raise InputError(
            f"{folder.path} has trained, but its checkpoint_state_dir, {checkpoint_dir}, is missing or empty. Mount "
            "it, and run the same command again. To start anew, choose another output_dir or checkpoint_state_dir."
        )


def _record_in_checkpoints(folder: RunFolder, checkpoint_dir: Path) -> RunRecord | None:
    """On a cluster the checkpoints may be all that outlives a job."""
    records = filter(None, map(owner, reversed(checkpoints_in(checkpoint_dir).values())))
    return next((record for record in records if record.output_dir == str(folder.path.resolve())), None)


def _find_checkpoint(name: str) -> Path | None:
    path = Path(name).expanduser()
    candidates = [
        path,
        *reversed(checkpoints_in(path).values()),
        *reversed(checkpoints_in(path / "checkpoints").values()),
    ]
    return next((candidate for candidate in candidates if is_complete(candidate)), None)


def _named_checkpoint(name: str, identity: Identity) -> Path:
    found = _find_checkpoint(name)
    if found is None:
        raise InputError(
            f"resume_from_checkpoint: there is no checkpoint at {name}. Mend the path, or remove the setting."
        )
    if problem := damage(found):
        raise InputError(f"resume_from_checkpoint: {found} is damaged or not from open_rl ({problem}). Name another.")
    record = owner(found)
    assert record is not None
    fix = "To start anew from its weights, give it as model_name_or_path instead. Else remove resume_from_checkpoint"
    _refuse_changes(record.identity, identity, (_MODEL, _LORA), f"{found} is from a run", fix)
    return found


def _refuse_changes(before: Identity, now: Identity, fixed: tuple[str, ...], subject: str, fix: str) -> None:
    differences = []
    for name in fixed:
        sides = before.get(name, _UNSET), now.get(name, _UNSET)
        if sides[0]["fingerprint"] != sides[1]["fingerprint"]:
            was, became = (
                side["description"] + (f" (content {side['fingerprint']})" if side["fingerprint"] else "")
                for side in sides
            )
            differences.append(f"{name} was {was}, and is now {became}")
    if differences:
        raise InputError(f"{subject} that differs from this one: {'; '.join(differences)}. {fix}, or undo the change.")


def identify(
    source: ModelSource,
    reference: ModelSource | None,
    prompts: PromptSet,
    eval_prompts: PromptSet,
    seed: int,
    read_as_release: str | None,
    lora: AdapterSpec | None = None,
) -> Identity:
    """Returns what a run is recognised by. It is stored, so these fingerprints must never change."""

    def of_data(prompts: PromptSet) -> dict[str, str]:
        description = f"{len(prompts)} tokenised prompts of {', '.join(prompts.sources) or 'no source'}"
        return {"fingerprint": prompts.fingerprint, "description": description}

    def of_model(model: ModelSource) -> dict[str, str]:
        if model.adapter is None:
            return {"fingerprint": model_fingerprint(model), "description": model.name}
        fingerprint = f"{model_fingerprint(model)}+{_adapter_fingerprint(model.adapter)}"
        return {"fingerprint": fingerprint, "description": f"{model.adapter.folder} on {model.name}"}

    def of_lora(spec: AdapterSpec) -> dict[str, str]:
        content = json.dumps([spec.rank, spec.alpha, spec.targets]).encode()
        return {"fingerprint": hashlib.sha256(content).hexdigest()[:16], "description": str(spec)}

    return {
        _MODEL: of_model(source),
        **({_LORA: of_lora(lora)} if lora else {}),
        **({_REFERENCE: of_model(reference)} if reference and reference is not source else {}),
        _DATA: of_data(prompts),
        _EVAL_DATA: of_data(eval_prompts),
        "seed": {"fingerprint": str(seed), "description": str(seed)},
        # Release 0.1.0 did not write this entry.
        **({} if read_as_release else {_READING: {"fingerprint": "2", "description": "unset"}}),
    }


def refuse_damaged(source: ModelSource) -> None:
    """For a model that is one of our checkpoints, whose checksums can tell."""
    for checkpoint in (source.checkpoint, source.adapter and source.adapter.folder.parent):
        if checkpoint and owner(checkpoint) and (problem := damage(checkpoint, with_after_step=False)):
            raise InputError(f"The checkpoint {checkpoint} is damaged ({problem}). Name another.")


def refuse_another_base(source: ModelSource, record: RunRecord) -> None:
    """A LoRA run's checkpoints hold no base model, and the one at its path may have changed."""
    if record.identity[_MODEL]["fingerprint"].partition("+")[0] != model_fingerprint(source):
        raise InputError(
            f"{source.name} is no longer the model that the adapter was trained on. Restore it, or export --adapter."
        )


def _adapter_fingerprint(adapter: StoredAdapter) -> str:
    with (adapter.folder / ADAPTER_WEIGHTS).open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}x{adapter.spec.alpha:g}"


def model_fingerprint(source: ModelSource) -> str:
    """Hashes the files' content, so that a model may move. Files over 256 MiB are sampled."""
    digest = hashlib.sha256((source.folder / "config.json").read_bytes())
    for path in source.weight_files():
        try:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                    file.seek(offset)
                    digest.update(file.read(_BLOCK_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Fetch the model again.") from error
    return digest.hexdigest()[:16]
