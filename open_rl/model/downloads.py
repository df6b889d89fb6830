"""Finds a model's files as transformers does: in a folder, or on the hub and in its cache."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from tqdm import tqdm
from transformers.utils.hub import cached_file, cached_files

from open_rl.errors import InputError, first_line
from open_rl.files import read_json
from open_rl.terminal.display import Activity

# In the order in which transformers looks for them.
_WEIGHTS_OR_INDEX = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def has_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _WEIGHTS_OR_INDEX)


def find_snapshot(name: str, revision: str | None, files: list[str]) -> Path:
    """Returns the cache's folder for a hub model, with those of the files that the model has.

    The folder is named for its commit. Later downloads ask for that one, so all files belong together.
    """
    try:
        with _progress(name) as bar:
            return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise InputError(
            f"Cannot find the model {name}: it is no local folder, and the hub gave no such model "
            f"({first_line(error)}). Check model_name_or_path and model_revision; a private model needs HF_TOKEN."
        ) from error


def fetch_weights(name: str, folder: Path) -> list[Path]:
    """Returns the files with the model's weights. Fingerprints rely on their order, which is by name."""
    for file in _WEIGHTS_OR_INDEX:
        if not is_local(name):
            with _downloading(name, folder) as options:
                cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)
        if (folder / file).is_file():
            return _fetch_shards(name, folder / file) if file.endswith(".index.json") else [folder / file]
    if is_local(name):
        raise InputError(f"{name} holds no weights. It needs model.safetensors or pytorch_model.bin.")
    raise InputError(
        f"The hub gave no weights of {name}, and its cache has none. The model needs model.safetensors or "
        "pytorch_model.bin. If it has them, check the connection and HF_HUB_OFFLINE."
    )


def _fetch_shards(name: str, index: Path) -> list[Path]:
    """Returns the files that the index lists, and downloads them if need be."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map:
        raise InputError(f"{index} has no weight_map. Fetch the model again.")
    shards = sorted(set(weight_map.values()))
    if not is_local(name):
        # This is the download within transformers' get_checkpoint_shard_files, which also demands a "metadata" entry.
        with _downloading(name, index.parent) as options:
            cached_files(name, shards, **options)
    return [index.parent / shard for shard in shards]


@contextlib.contextmanager
def _downloading(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the options with which transformers downloads into a snapshot's folder."""
    try:
        with _progress(name) as bar:
            yield {"revision": folder.name, "tqdm_class": bar}
    except OSError as error:
        raise InputError(
            f"Cannot download {name} ({first_line(error)}). Check the connection and HF_HUB_OFFLINE; a private model "
            "needs HF_TOKEN."
        ) from error


@contextlib.contextmanager
def _progress(name: str) -> Iterator[type[tqdm]]:
    class Bar(tqdm):
        """The hub reports through tqdm. This passes its count of bytes on, and prints nothing."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B" and self.total:
                task.total = int(self.total)
                task.advance(int(self.n) - task.done, f"{self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB")

    with Activity(f"Downloading {name}", None) as task:
        yield Bar
