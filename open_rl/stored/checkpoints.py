"""A run's checkpoints on disk. OLMo-core writes them; this adds whose they are, and whether they are whole.

Beside OLMo-core's files a checkpoint holds `open_rl.json` (the run's record),
`checksums.json`, `model_files/` (the model's config and tokenizer, so that it serves as a model by itself), and
`after_step.pkl`: the small state again, as it stood once the step's callbacks had all run. With LoRA the weights are
the adapter's alone, and `adapter/` holds them in PEFT's format too.

A stop between two updates of a step leaves `step{N}+{K}`: N steps, and K updates of the next. It also holds that step's
samples, and is removed once a later checkpoint is complete.
"""

import io
import json
import logging
import pickle
import re
import shutil
import zlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from olmo_core.distributed.utils import all_gather_object, broadcast_object, get_rank
from olmo_core.train.checkpoint import Checkpointer, CheckpointMetadata

from open_rl.errors import InputError
from open_rl.files import changed_file, checksums, copy_folder, set_aside, write_file
from open_rl.stored import migrations
from open_rl.stored.forms import (
    ADAPTER,
    AFTER_STEP,
    BEFORE_CHECKSUM,
    CHECKPOINT_RECORD,
    CHECKSUMS,
    FORMAT_VERSION,
    MODEL_FILES,
    NewerFormat,
    UnfinishedStep,
    version_of,
)
from open_rl.stored.record import RunRecord
from open_rl.stored.shared_reading import Checksums

log = logging.getLogger(__name__)

_UNFINISHED_STEP = "train/unfinished_step.pt"


class Position(NamedTuple):
    """How far training has got."""

    steps: int
    updates: int = 0
    """How many updates of the next step are done."""

    @classmethod
    def named(cls, folder_name: str) -> "Position | None":
        match = re.fullmatch(r"step(\d+)(?:\+(\d+))?", folder_name)
        return cls(int(match[1]), int(match[2] or 0)) if match else None

    @property
    def folder_name(self) -> str:
        return f"step{self.steps}+{self.updates}" if self.updates else f"step{self.steps}"

    def __str__(self) -> str:
        return f"Step {self.steps + 1}, up to its update {self.updates}," if self.updates else f"Step {self.steps}"


def checkpoints_in(folder: Path) -> dict[Position, Path]:
    """Returns everything in `folder` that is named like a checkpoint, the oldest first."""
    found = ((Position.named(path.name), path) for path in folder.glob("step*"))
    return dict(sorted((position, path) for position, path in found if position))


def positions_to_prune(positions: Iterable[Position], keep: int | None) -> list[Position]:
    """Returns the checkpoints that are no longer needed, on a disk or in a bucket.

    The newest `keep` whole steps stay, or with None all of them. An unfinished step stays only while it is the newest.
    """
    oldest_first = sorted(positions)
    unfinished = [position for position in oldest_first[:-1] if position.updates]
    whole = [position for position in oldest_first if not position.updates]
    return unfinished + (whole[:-keep] if keep else [])


@dataclass
class RunCheckpointer(Checkpointer):
    """OLMo-core's checkpointer, adding the run's record and checksums."""

    record: RunRecord = field(kw_only=True)
    model_files: Path = field(kw_only=True)

    write_adapter: Callable[[Path], None] | None = field(kw_only=True)
    """With LoRA, this writes the adapter into a folder in PEFT's format."""

    updates: int = 0
    """How many updates of an unfinished step the next checkpoint holds."""

    being_copied: set[Path] = field(default_factory=set)
    """Checkpoints that pruning must spare for now."""

    def checkpoint_dirname(self, step: int) -> str:  # type: ignore[override]
        return Position(step, self.updates).folder_name

    def _save_train_state(self, dir: Any, wd: Path, train_state: dict[str, Any]) -> None:
        state = dict(train_state)
        unfinished = state.pop("unfinished_step", None)
        super()._save_train_state(dir, wd, state)
        if get_rank() == 0:
            self.record.write(wd / CHECKPOINT_RECORD)
            copy_folder(self.model_files, wd / MODEL_FILES)
            if self.write_adapter:
                (wd / ADAPTER).mkdir(exist_ok=True)
                self.write_adapter(wd / ADAPTER)
            if unfinished:  # Only this rank has the step's samples.
                torch.save(unfinished, wd / _UNFINISHED_STEP)

    def _save_metadata(self, dir: Any, metadata: Any) -> None:
        """Writes the checksums, and then OLMo-core's mark of a complete checkpoint, unless the save has failed."""
        # Each rank reads back what it has written itself, which its own machine still has in memory.
        rank = get_rank()
        own = [*Path(dir).glob(f"model_and_optim/__{rank}_*"), Path(dir, "train", f"rank{rank}.pt")]
        try:
            share = checksums(Path(dir), own)
        except OSError:
            share = {}  # The others wait for this rank. The first then tries these files too, and raises.
        shares = all_gather_object(share, self.process_group)
        if rank == 0 and Path(dir, "model_and_optim", ".metadata").exists():
            listing = {name: checksum for share in shares for name, checksum in share.items()}
            folders = ("model_and_optim", "train", MODEL_FILES, ADAPTER)
            files = [path for name in folders for path in Path(dir, name).rglob("*") if path.is_file()]
            rest = [path for path in files if str(path.relative_to(dir)) not in listing]
            listing |= checksums(Path(dir), rest)
            write_file(Path(dir, CHECKSUMS), json.dumps(listing, indent=2, sort_keys=True))
            write_file(Path(dir, self.METADATA_FNAME), json.dumps(metadata.as_dict(json_safe=True)))

    def save_after_step(self, path: Path, train_state: Any) -> None:
        """Adds every rank's after_step.pkl state to a saved checkpoint. Every rank must call this."""
        buffer = io.BytesIO()
        torch.save(train_state, buffer)
        # Rank 0 writes for all: it also prunes, and a late write would bring a removed folder back.
        states = all_gather_object(buffer.getvalue())
        # A checkpoint in another format stays as it was written.
        if get_rank() == 0 and _heading(path).get("format_version") == FORMAT_VERSION:
            content = pickle.dumps(states)
            # Its checksum follows it, so that one rename writes both. Unpickling stops before that.
            write_file(path / AFTER_STEP, content + BEFORE_CHECKSUM + b"%08x" % zlib.crc32(content))

    def load(self, dir: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        state = super().load(dir, *args, **kwargs)
        if state is None:
            return None
        if is_between_updates(Path(dir)):
            state["unfinished_step"] = _load_unfinished_step(Path(dir, _UNFINISHED_STEP))
        else:
            later = Path(dir, AFTER_STEP)
            states = broadcast_object(pickle.loads(later.read_bytes()) if get_rank() == 0 and later.exists() else None)
            if states:
                state = torch.load(io.BytesIO(states[get_rank() % len(states)]), weights_only=False)
        return migrations.train_state(state, Path(dir))


def _load_unfinished_step(path: Path) -> UnfinishedStep:
    """Returns the saved step: whole on the first rank, and without its samples on the others."""
    if get_rank() > 0:
        return cast(UnfinishedStep, broadcast_object(None))
    whole = migrations.unfinished_step(torch.load(path, weights_only=False), path)
    without_samples: dict[str, Any] = {
        "samples": None,
        "advantages": {"readings": {}, "credits": []},
        "progress": {**whole["progress"], "data": []},
    }
    broadcast_object({**whole, **without_samples})
    return whole


def owner(path: Path) -> RunRecord | None:
    """Returns the record of the run that saved the checkpoint, as it stood then."""
    try:
        return RunRecord.read(path / CHECKPOINT_RECORD)
    except NewerFormat:
        raise
    except (OSError, ValueError):
        return None


def _heading(path: Path) -> dict[str, Any]:
    """Returns the checkpoint's `run_id` and `format_version`, which every version has, or nothing."""
    try:
        content = json.loads((path / CHECKPOINT_RECORD).read_bytes())
        return {"run_id": content["run_id"], "format_version": version_of(content, path)}
    except NewerFormat:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def step_of(path: Path) -> int:
    """Returns the last step that the checkpoint holds, in whole or in part."""
    finished = _train_state(path)["global_step"]
    return finished + 1 if is_between_updates(path) else finished


def is_between_updates(path: Path) -> bool:
    return (path / _UNFINISHED_STEP).exists()


def _train_state(path: Path) -> dict[str, Any]:
    return torch.load(path / "train" / "rank0.pt", weights_only=False)


def is_complete(path: Path) -> bool:
    return (path / Checkpointer.METADATA_FNAME).exists()


def damage(path: Path, with_after_step: bool = True, read: Checksums = checksums) -> str | None:
    """Returns what is wrong with a complete checkpoint, if anything. Reads all of it.

    `with_after_step` unpickles the callbacks' state, which can run code. Only a resume may ask for that.
    """
    if owner(path) is None:
        return f"{CHECKPOINT_RECORD} is missing or unreadable"
    try:
        if name := changed_file(path, json.loads((path / CHECKSUMS).read_bytes()), read):
            return f"{name} has changed since it was written"
        if with_after_step and (path / AFTER_STEP).exists() and not _is_after_step_whole(path):
            return f"{AFTER_STEP} has changed since it was written"
    except Exception as error:  # A cut pickle can raise nearly anything.
        return f"{type(error).__name__}: {error}"
    return None


def _is_after_step_whole(path: Path) -> bool:
    first = _train_state(path)
    stored = migrations.after_step((path / AFTER_STEP).read_bytes(), first)
    content, _, checksum = stored.rpartition(BEFORE_CHECKSUM)
    if checksum != b"%08x" % zlib.crc32(content):
        return False
    steps = {torch.load(io.BytesIO(archive), weights_only=False)["global_step"] for archive in pickle.loads(content)}
    return steps == {first["global_step"]}


class CheckpointFolder:
    """Sees the checkpoints of one run, in a folder that may hold other things."""

    def __init__(self, path: Path, run_id: str) -> None:
        self.path = path
        self.run_id = run_id

    def is_ours(self, path: Path) -> bool:
        return _heading(path).get("run_id") == self.run_id

    def by_position(self) -> dict[Position, Path]:
        """Returns this run's complete checkpoints, the oldest first."""
        found = checkpoints_in(self.path).items()
        return {position: path for position, path in found if self.is_ours(path) and is_complete(path)}

    def complete(self) -> dict[int, Path]:
        """Returns the checkpoints of whole steps, by step."""
        return {position.steps: path for position, path in self.by_position().items() if not position.updates}

    def repair_and_find_newest(self, read: Checksums = checksums) -> Path | None:
        """Returns the newest whole checkpoint, and sets aside the damaged ones that are newer.

        If all are damaged, it raises and moves none.
        """
        damaged: dict[Path, str] = {}
        for path in reversed(checkpoints_in(self.path).values()):
            self._restore_lost_marker(path)
            has_lost_its_owner = (path / CHECKSUMS).exists() and owner(path) is None
            if not (has_lost_its_owner or (self.is_ours(path) and is_complete(path))):
                continue
            if problem := damage(path, read=read):
                damaged[path] = problem
                continue
            for other, problem in damaged.items():
                moved = set_aside(other, "damaged")
                log.warning("%s is damaged (%s). It is now %s; falling back to %s.", other, problem, moved, path)
            return path
        if not damaged:
            return None

        newest, problem = next(iter(damaged.items()))
        if damage(newest, with_after_step=False) is None:
            fix = (
                f"Its weights are: remove {newest / AFTER_STEP} to go on without what callbacks changed at the end of "
                "that step."
            )
        else:
            fix = "Restore it from a copy, or remove it to start again."
        raise InputError(f"{newest} is damaged ({problem}), and no earlier checkpoint is whole. {fix}")

    def _restore_lost_marker(self, path: Path) -> None:
        """Marks a checkpoint with checksums complete. A kill or a copy without dotfiles has lost the mark."""
        if self.is_ours(path) and not is_complete(path) and (path / CHECKSUMS).exists():
            log.warning("%s lacks its %s; its checksums decide whether it is whole.", path, Checkpointer.METADATA_FNAME)
            write_file(path / Checkpointer.METADATA_FNAME, json.dumps(CheckpointMetadata().as_dict(json_safe=True)))

    def clear_half_written(self) -> None:
        for path in checkpoints_in(self.path).values():
            if self.is_ours(path) and not is_complete(path):
                log.warning("%s is incomplete, so it is removed; falling back to what came before it.", path)
                self._remove(path)
        for path in self.path.glob("step*-tmp"):
            if re.fullmatch(r"step\d+(\+\d+)?-tmp", path.name) and (not owner(path) or self.is_ours(path)):
                shutil.rmtree(path)

    def prune(self, keep: int | None, spared: Container[Path] = ()) -> None:
        """Removes the checkpoints that `positions_to_prune` names, but for those in `spared`."""
        paths = self.by_position()
        for position in positions_to_prune(paths, keep):
            if paths[position] not in spared:
                self._remove(paths[position])

    def _remove(self, path: Path) -> None:
        """Removes a checkpoint. It is renamed first, so that a kill never leaves a part of it under its name."""
        doomed = path.with_name(f"{path.name}-tmp")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
