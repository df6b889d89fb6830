"""Knows a model by its content, so that it may move, and an adapter is never put on another base."""

import hashlib
from pathlib import Path

from open_rl.errors import InputError
from open_rl.files import read_json
from open_rl.model.adapter_files import ADAPTER_WEIGHTS
from open_rl.model.source import ModelSource
from open_rl.stored import effects, migrations
from open_rl.stored.checkpoints import damage, owner
from open_rl.stored.forms import ADAPTER, SERVER_RECORD
from open_rl.stored.record import Content

_SAMPLED_BLOCKS = 1024
_BLOCK_BYTES = 2**18


def model_content(source: ModelSource) -> Content:
    """Returns the fingerprint of the model and its adapter. Runs store it, so it must always be computed this way."""
    if source.adapter is None:
        return Content(base_fingerprint(source), source.name)
    with (source.adapter.folder / ADAPTER_WEIGHTS).open("rb") as file:
        of_adapter = f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}x{source.adapter.spec.alpha:g}"
    return Content(f"{base_fingerprint(source)}+{of_adapter}", f"{source.adapter.folder} on {source.name}")


def base_part(content: Content) -> str:
    """Returns the fingerprint of a model without its adapter."""
    return content.fingerprint.partition("+")[0]


def base_fingerprint(source: ModelSource) -> str:
    return files_fingerprint(source.folder / "config.json", source.weight_files())


def files_fingerprint(config: Path, weight_files: list[Path]) -> str:
    """Returns a hash of the config and the weights. Files over 256 MiB are sampled."""
    digest = hashlib.sha256(config.read_bytes())
    for path in weight_files:
        try:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                    file.seek(offset)
                    digest.update(file.read(_BLOCK_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Fetch the model again.") from error
    return digest.hexdigest()[:16]


def check_stored_model(source: ModelSource) -> None:
    """Refuses a model that we saved and that is no longer what we saved: a damaged one, or one on another base."""
    for checkpoint in (source.checkpoint, source.adapter and source.adapter.folder.parent):
        if checkpoint and owner(checkpoint) and (problem := damage(checkpoint, with_after_step=False)):
            raise InputError(f"The checkpoint {checkpoint} is damaged ({problem}). Name another.")
    refuse_another_base(source)


def refuse_another_base(source: ModelSource) -> None:
    """Refuses an adapter whose base has changed since training. The adapter names it only by its path."""
    trained_on = _base_of(source.adapter.folder) if source.adapter else None
    if source.adapter and trained_on and trained_on != base_fingerprint(source):
        raise InputError(
            f"{source.name} is no longer the model that the adapter in {source.adapter.folder} was trained on. Restore "
            "it, or merge the adapter into that model with `open-rl export RUN_DIR OUT --model_name_or_path BASE`."
        )


def _base_of(adapter: Path) -> str | None:
    """Returns the fingerprint of the base, for an adapter that a run or the server has written."""
    if adapter.name == ADAPTER and (record := owner(adapter.parent)):
        return base_part(record.identity.contents[effects.MODEL])
    if (path := adapter / SERVER_RECORD).is_file():
        return migrations.server_record(read_json(path), path).get("base_fingerprint")
    mark = migrations.export_mark(adapter)
    return mark["base_fingerprint"] if mark else None
