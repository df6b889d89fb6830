"""Writes Hugging Face folders."""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from open_rl.errors import InputError
from open_rl.files import check_path, copy_folder, read_json, replacing_folder, write_failure
from open_rl.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from open_rl.model.lora import Adapter
from open_rl.model.source import ModelSource, untied
from open_rl.model.stored_form import FORM_FILE, UNTRAINED_FILE, as_stored, share_like_its_folder
from open_rl.model.weights import source_weights
from open_rl.stored import migrations
from open_rl.stored.folder import check_writable
from open_rl.stored.forms import EXPORT_MARK, FORMAT_VERSION, ExportMark

_SHARD_BYTES = 4 * 2**30
WEIGHT_FILES = ("model.safetensors", "model*-of-*.safetensors", "model.safetensors.index.json")


def check_export_target(folder: str | Path, run_folder: Path, source_folder: Path) -> Path:
    """Returns the folder's path, if an export there would replace nothing but an earlier export."""
    check_path(folder, "The folder of export_model")
    path = Path(folder).expanduser().resolve()
    check_writable(path, "folder for export_model")
    if not path.exists() or not any(path.iterdir()):
        return path
    is_export = migrations.export_mark(path, run_folder.resolve()) is not None
    if not is_export or any(needed.resolve().is_relative_to(path) for needed in (run_folder, source_folder)):
        raise InputError(
            f"{path} holds other things than an earlier export, and they would be lost. Export to a folder of its "
            'own, such as trainer.work_dir / "best".'
        )
    return path


def write_model(
    model_files: Path, tensors: Iterable[tuple[str, Tensor]], folder: Path, notes: dict[str, str] | None = None
) -> None:
    with _replacing_export(folder, model_files) as partial:
        _write_weights(as_stored(tensors, model_files), partial)
        for name, text in (notes or {}).items():
            (partial / name).write_text(text)


def write_merged_model(
    model_files: Path, base: ModelSource, adapter: Adapter, folder: Path, notes: dict[str, str] | None = None
) -> None:
    """Exports the base with the adapter merged in. It is read from its files, since learners may hold it rounded."""
    notes = dict(notes or {})
    if adapter.spec.unties(base.config):
        notes["config.json"] = json.dumps(untied(read_json(model_files / "config.json")), indent=2) + "\n"
    write_model(model_files, adapter.merge_into(source_weights(base), base.config), folder, notes)


@contextlib.contextmanager
def replacing_adapter(folder: Path, model_files: Path, base_fingerprint: str) -> Iterator[Path]:
    """Yields the folder to put PEFT's files in. It has the tokenizer and the stop ids that training used."""
    with _replacing_export(folder, model_files, base_fingerprint) as partial:
        (partial / "config.json").unlink()  # With it, transformers would look for the base in this folder.
        yield partial


@contextlib.contextmanager
def _replacing_export(folder: Path, model_files: Path, base_fingerprint: str | None = None) -> Iterator[Path]:
    """Yields a folder to fill, which then replaces `folder` whole. Files put beside an earlier export are kept."""
    try:
        with replacing_folder(folder) as partial:
            if folder.is_dir():
                ignore = functools.partial(_old_files, folder, model_files)
                shutil.copytree(folder, partial, symlinks=True, dirs_exist_ok=True, ignore=ignore)
            copy_folder(model_files, partial, left_out=(FORM_FILE, UNTRAINED_FILE))
            mark: ExportMark = {"format_version": FORMAT_VERSION, "base_fingerprint": base_fingerprint}
            (partial / EXPORT_MARK).write_text(json.dumps(mark))
            yield partial
    except (OSError, SafetensorError) as error:
        raise write_failure(folder, error) from error


def _old_files(export: Path, model_files: Path, folder: str, names: list[str]) -> list[str]:
    """Returns those of the names in `folder` that the new export has its own of."""
    if Path(folder) != export:
        return []
    patterns = (*WEIGHT_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    return [name for name in names if (model_files / name).exists() or any(fnmatch(name, each) for each in patterns)]


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes safetensors files, holding one file's worth in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.partial", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > _SHARD_BYTES:
            flush()
        pending[name] = tensor.cpu().contiguous()
        total_bytes += tensor.nbytes
    flush()
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        share_like_its_folder((folder / f"{index}.partial").rename(folder / file))
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
