"""Clients' checkpoints in `output_dir`. `tinker://SESSION:train:0/weights/NAME` is the folder

    models/SESSION-train-0/weights/NAME/

It is an adapter in PEFT's format, with `checkpoint.json` and, for training to go on, `optimizer.safetensors`.
"""

import contextlib
import json
import re
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from open_rl.errors import InputError, first_line
from open_rl.files import changed_file, checksums, read_json, replacing_folder, write_failure
from open_rl.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredAdapter, write_adapter
from open_rl.model.fingerprint import base_fingerprint
from open_rl.model.lora import Adapter
from open_rl.model.source import ModelSource
from open_rl.server.sessions import NotFound
from open_rl.stored import migrations
from open_rl.stored.forms import FORMAT_VERSION, SERVER_RECORD, ServerRecord

STATE = "weights"
SAMPLER = "sampler_weights"
_OPTIMIZER = "optimizer.safetensors"
_MODEL_ID = r"[0-9a-f]{32}:train:[0-9]{1,18}"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,127}"
_LONGEST_TTL = 10**10


@dataclass(frozen=True)
class Address:
    """Where a checkpoint is. No part of it can be a path, so it cannot lead outside `output_dir`."""

    model_id: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(_MODEL_ID, self.model_id) or self.kind not in (STATE, SAMPLER):
            raise NotFound(f"There is no checkpoint {str(self)!r:.200}. Give a path that a save has returned.")
        if not re.fullmatch(_NAME, self.name):
            raise InputError(
                f"{self.name!r:.140} cannot be a checkpoint's name. Use up to 128 letters, digits and _.+=@-, "
                "beginning with a letter or a digit."
            )

    @classmethod
    def parse(cls, path: str) -> "Address":
        if not (match := re.fullmatch("tinker://([^/]*)/([^/]*)/(.*)", path)):
            raise InputError(f"{path!r:.200} is no checkpoint's path. Give one like tinker://MODEL/weights/NAME.")
        return cls(*match.groups())

    def __str__(self) -> str:
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"


class Checkpoints:
    """Saves, lists, loads and deletes checkpoints. Nothing is kept in memory, so all of it survives a restart."""

    def __init__(self, output_dir: Path, source: ModelSource) -> None:
        self._root = output_dir / "models"
        self._source = source
        self._fingerprint = base_fingerprint(source)

    def save(
        self,
        address: Address,
        adapter: Adapter,
        adam_state: dict[str, Tensor] | None,
        model: dict[str, Any],
        user_metadata: dict[str, str] | None,
        ttl_seconds: int | None,
        overwrite: bool,
    ) -> None:
        """Writes a checkpoint, all or nothing. `model` is the description of the model that clients are given."""
        folder = self._folder(address)
        if folder.exists() and not overwrite:
            raise InputError(f"{address} exists. Choose another name, or delete it.")
        expires_at = _expiry(ttl_seconds)
        try:
            with replacing_folder(folder) as partial:
                write_adapter(adapter, self._source.as_base, partial)
                if adam_state is not None:
                    save_file({name: value.cpu() for name, value in adam_state.items()}, partial / _OPTIMIZER)
                files = sorted(partial.iterdir())
                record: ServerRecord = {
                    "format_version": FORMAT_VERSION,
                    "base_fingerprint": self._fingerprint,
                    "checksums": checksums(partial, files),
                    "base_model": model["base_model"],
                    "model": model,
                    "user_metadata": user_metadata,
                    "checkpoint_id": f"{address.kind}/{address.name}",
                    "checkpoint_type": "training" if address.kind == STATE else "sampler",
                    "tinker_path": str(address),
                    "time": datetime.now(UTC).isoformat(),
                    "expires_at": expires_at,
                    "size_bytes": sum(file.stat().st_size for file in files),
                }
                (partial / SERVER_RECORD).write_text(json.dumps(record, indent=2) + "\n")
        except (OSError, SafetensorError) as error:
            raise write_failure(folder, error) from error

    def record(self, address: Address) -> ServerRecord:
        if not (path := self._folder(address) / SERVER_RECORD).is_file():
            raise NotFound(f"There is no checkpoint {address}. It may have expired, or been deleted.")
        return _read_record(path)

    def records(self, model_id: str | None = None) -> list[ServerRecord]:
        """Returns the records of one model's checkpoints, or of every model's, the oldest first."""
        if model_id is not None and not re.fullmatch(_MODEL_ID, model_id):
            return []
        model_folder = _folder_name(model_id) if model_id else "*"
        # A folder that begins with a dot is being written or deleted.
        paths = self._root.glob(f"{model_folder}/*/[!.]*/{SERVER_RECORD}")
        records = []
        for path in paths:
            with contextlib.suppress(InputError):  # One that cannot be read must not hide the others.
                records.append(_read_record(path))
        return sorted(records, key=lambda record: record["time"])

    def load(self, address: Address) -> Adapter:
        if self.record(address)["base_fingerprint"] != self._fingerprint:
            raise InputError(f"{address} was trained on another base model than {self._source.name}. Serve that one.")
        self._refuse_damage(address, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], "Load another.")
        return StoredAdapter.open(self._folder(address), self._source.config).load(torch.device("cpu"))

    def load_adam_state(self, address: Address, adapter: Adapter) -> dict[str, Tensor]:
        if address.kind != STATE:
            raise InputError(f"{address} holds no optimizer. Load it without, or load one that save_state wrote.")
        self._refuse_damage(address, [_OPTIMIZER], "Load it without its optimizer.")
        try:
            state = load_file(self._folder(address) / _OPTIMIZER)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the optimizer of {address} ({first_line(error)}). Load it without."
            ) from None
        shapes = {
            name.removesuffix(".exp_avg"): each.shape for name, each in state.items() if name.endswith(".exp_avg")
        }
        if shapes != {name: value.shape for name, value in adapter.parameters.items()}:
            raise InputError(f"The optimizer of {address} does not fit its adapter. Load it without.")
        return {name: value.clone() for name, value in state.items()}

    def delete(self, address: Address) -> None:
        self.record(address)  # Raises if there is no such checkpoint.
        folder = self._folder(address)
        # The rename is atomic, so a kill never leaves half a checkpoint.
        doomed = folder.with_name(f".{folder.name}.old")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))

    def delete_expired(self) -> None:
        for record in self.records():
            if record["expires_at"] and datetime.fromisoformat(record["expires_at"]) < datetime.now(UTC):
                self.delete(Address.parse(record["tinker_path"]))

    def _refuse_damage(self, address: Address, files: list[str], fix: str) -> None:
        expected = {name: value for name, value in self.record(address)["checksums"].items() if name in files}
        try:
            if name := changed_file(self._folder(address), expected):
                raise InputError(f"{address} is damaged: {name} has changed since it was written. {fix}")
        except OSError as error:
            raise InputError(f"{address} is damaged: {Path(error.filename).name} cannot be read. {fix}") from None

    def _folder(self, address: Address) -> Path:
        return self._root / _folder_name(address.model_id) / address.kind / address.name


def _folder_name(model_id: str) -> str:
    return model_id.replace(":", "-")


def _read_record(path: Path) -> ServerRecord:
    return migrations.server_record(read_json(path), path)


def _expiry(ttl_seconds: int | None) -> str | None:
    if ttl_seconds is None:
        return None
    if not 0 < ttl_seconds <= _LONGEST_TTL:
        raise InputError(f"ttl_seconds must be from 1 to {_LONGEST_TTL}, or None to keep the checkpoint.")
    return (datetime.now(UTC) + timedelta(seconds=ttl_seconds)).isoformat()
