"""A checkpoint as a model: ours, or one that OLMo-core's pretraining or fine-tuning wrote.

Its index and each piece of each tensor are pickles. torch's and OLMo-core's readers run whatever those name, and a
model may come from anybody, so we read them ourselves.
"""

import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from open_rl.errors import InputError, first_line
from open_rl.stored import migrations
from open_rl.stored.forms import CHECKPOINT_RECORD

WEIGHTS = "model_and_optim"
_INDEX = ".metadata"
# All that an index is made of, beside torch's dtypes. They hold data, and building one does nothing else.
_PARTS_OF_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "olmo_core.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


def is_checkpoint(folder: Path) -> bool:
    return (folder / WEIGHTS / _INDEX).is_file()


def our_model_files(checkpoint: Path) -> Path | None:
    """Returns the folder with the config and the tokenizer, or None for a checkpoint that is not ours."""
    if not (checkpoint / CHECKPOINT_RECORD).exists():
        return None
    return migrations.model_files(checkpoint)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in _PARTS_OF_AN_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an index and could run code")
        return super().find_class(module.removesuffix("._local"), name)  # Only Python 3.13 has pathlib._local.


class StoredTensor:
    """One tensor of a checkpoint. Like a slice of a safetensors file, it is read when it is indexed."""

    def __init__(self, folder: Path, metadata: Metadata, key: str, entry: TensorStorageMetadata) -> None:
        self._folder = folder
        self._metadata = metadata
        self._key = key
        self._entry = entry

    def get_shape(self) -> torch.Size:
        return self._entry.size

    def __getitem__(self, index: slice) -> torch.Tensor:
        try:
            return self._join_pieces()[index]
        except Exception as error:  # A cut file can raise nearly anything.
            raise InputError(
                f"Cannot read {self._key} from {self._folder} ({first_line(error)}). Copy the checkpoint again."
            ) from error

    def _join_pieces(self) -> torch.Tensor:
        """Returns the whole tensor. Each rank that saved it wrote one block."""
        whole = torch.zeros(self._entry.size)
        filled = 0
        for chunk in self._entry.chunks:
            block = whole
            for dimension, (offset, size) in enumerate(zip(chunk.offsets, chunk.sizes, strict=True)):
                block = block.narrow(dimension, offset, size) if size else block.narrow(dimension, 0, 0)
            if block.numel():
                block.copy_(self._read_piece(chunk.offsets).view(block.shape))
                filled += block.numel()
        if filled != whole.numel():
            raise ValueError(f"its pieces hold {filled} of {whole.numel()} numbers")
        return whole

    def _read_piece(self, offsets: torch.Size) -> torch.Tensor:
        place = self._metadata.storage_data[MetadataIndex(self._key, offsets)]
        with (self._folder / Path(place.relative_path).name).open("rb") as file:
            file.seek(place.offset)
            return load_tensors(io.BytesIO(file.read(place.length))).detach()


def load_tensors(file: Path | io.BytesIO) -> Any:
    """Reads what `torch.save` wrote, if that is nothing but tensors. A file on disk is read as they are used."""
    try:
        return torch.load(file, map_location="cpu", mmap=isinstance(file, Path), weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises loading it without this guard.
        raise RuntimeError("it is damaged, or holds more than tensors and could run code") from None


def stored_tensors(checkpoint: Path) -> dict[str, StoredTensor]:
    """Returns the model's tensors by OLMo-core's names, whatever number of ranks saved them."""
    folder = checkpoint / WEIGHTS
    tensors = {}
    try:
        with (folder / _INDEX).open("rb") as file:
            metadata = _IndexUnpickler(file).load()
        for key, entry in metadata.state_dict_metadata.items():
            if key.startswith("model.") and isinstance(entry, TensorStorageMetadata):
                tensors[key.removeprefix("model.")] = StoredTensor(folder, metadata, key, entry)
    except Exception as error:  # A cut pickle can raise nearly anything.
        raise InputError(
            f"Cannot read {folder / _INDEX} ({first_line(error)}). Copy the checkpoint again from where it was trained."
        ) from error
    return tensors


def read_weights(checkpoint: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the policy's whole tensors, one at a time."""
    for name, tensor in stored_tensors(checkpoint).items():
        yield name, tensor[:]
