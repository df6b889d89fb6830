"""Copies of a run's checkpoints in object storage, through OLMo-core's I/O.

    step200.json                  the manifest of one copy's objects. It is written last and removed first.
    checkpoints/step200-DIGEST/   the checkpoint, file for file
    run/metrics.jsonl.DIGEST      a file of the run's folder. Copies share those that have not changed.

Objects are named after their content, so a copy that is under way never spoils one that is whole.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

from olmo_core import io

from open_rl.errors import InputError
from open_rl.stored.checkpoints import Position, damage, positions_to_prune
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import (
    AFTER_STEP,
    CHECKPOINT_RECORD,
    CHECKSUMS,
    FORMAT_VERSION,
    NewerFormat,
    RemoteCopy,
    version_of,
)

_OUR_OBJECT = re.compile(r"checkpoints/step[\d+]+-[0-9a-f]{16}/.+|run/.+\.[0-9a-f]{16}")
_RANGE_BYTES = 2**26
_DOWNLOADS_AT_ONCE = 8


class DamagedCopy(Exception):
    """A copy's manifest cannot be read, or one of its objects is missing or has changed."""


Manifests = dict[Position, RemoteCopy | None]
"""None stands for a manifest that cannot be read."""


class _Inventory(NamedTuple):
    """What the remote folder holds."""

    manifests: Manifests
    objects: set[str]


class RemoteCheckpoints:
    """One `remote_checkpoint_dir`. Its methods raise whatever the store's client raises."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._keys: dict[tuple[Path, int, int], str] = {}
        """By a file's path, size and time, so that old traces are not read again for each copy."""
        self._after_send: _Inventory | None = None
        """What `send` has left in the folder, so that the `prune` after it need not list all of that again."""

    def manifests(self) -> Manifests:
        """Returns each copy's manifest, the oldest first."""
        found = {}
        for url in io.list_directory(self.url, include_dirs=False):
            name = url.rpartition("/")[2]
            if name.endswith(".json") and (position := Position.named(name.removesuffix(".json"))):
                size = io.get_file_size(url)
                content = io.get_bytes_range(url, 0, size) if size else b""  # A store refuses an empty range.
                found[position] = _parse_manifest(content, name)
        return dict(sorted(found.items()))

    def check_writable(self) -> None:
        self._write("probe.tmp", "")
        self._remove("probe.tmp")

    def send(self, checkpoint: Path, folder: RunFolder, run_id: str) -> None:
        """Uploads what the store lacks of the checkpoint and of the run's files, and then their manifest."""
        self._after_send = None
        manifests, present = self._take_inventory()
        for other in manifests.values():
            if other and other["run_id"] != run_id:
                raise InputError(f"it now holds the run of {other['output_dir']}. Choose another remote_checkpoint_dir")
        identity = hashlib.sha256(b"".join((checkpoint / name).read_bytes() for name in (CHECKPOINT_RECORD, CHECKSUMS)))
        prefix = f"checkpoints/{checkpoint.name}-{identity.hexdigest()[:16]}"
        own = {name: f"{prefix}/{name}" for name in _files_in(checkpoint, checkpoint)}
        for name, key in own.items():
            if key not in present or name == AFTER_STEP:  # That one is written again when a run stops.
                self._upload(checkpoint / name, key)
        names = [name for part in folder.needed_to_continue for name in _files_in(part, folder.path)]
        copy: RemoteCopy = {
            "format_version": FORMAT_VERSION,
            "run_id": run_id,
            "output_dir": str(folder.path.resolve()),
            "checkpoint": own,
            "run": {name: self._send_run_file(folder.path, name, present) for name in names},
            "traces_link": str(folder.traces.resolve()) if folder.traces.is_symlink() else None,
        }
        if checkpoint.exists():  # Or it was pruned while its files were being listed.
            self._write(f"{checkpoint.name}.json", json.dumps(copy))
            manifests[cast(Position, Position.named(checkpoint.name))] = copy
        self._after_send = _Inventory(manifests, present | _objects_of(copy))

    def prune(self, keep: int | None) -> None:
        """Removes the copies that `positions_to_prune` names, and all that belongs to no whole copy."""
        manifests, present = self._after_send or self._take_inventory()
        self._after_send = None
        whole = {position: copy for position, copy in manifests.items() if copy}
        old = positions_to_prune(whole, keep)
        needed: set[str] = set()
        for position, copy in manifests.items():
            if copy is None or position in old:
                self.remove_manifest(position)
            else:
                needed |= _objects_of(copy)
        for key in present - needed:
            self._remove(key)

    def remove_manifest(self, position: Position) -> None:
        self._remove(f"{position.folder_name}.json")

    def fetch(self, copy: RemoteCopy, checkpoint: Path, run_files: Path) -> None:
        """Downloads a copy into two empty folders, and checks it. Raises `DamagedCopy`."""
        targets = {checkpoint / name: key for name, key in copy["checkpoint"].items()}
        targets |= {run_files / name: key for name, key in copy["run"].items()}
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(self._download, targets.values(), targets))
        for name, key in copy["run"].items():
            if key != _run_key(name, run_files / name):
                raise DamagedCopy(f"{key} has changed since it was written")
        if problem := damage(checkpoint):
            raise DamagedCopy(problem)

    def _send_run_file(self, root: Path, name: str, present: set[str]) -> str:
        """Uploads a file of the run's folder, unless its content is there already. Returns its key."""
        status = (root / name).stat()
        version = (root / name, status.st_size, status.st_mtime_ns)
        if self._keys.get(version) not in present:
            with tempfile.TemporaryDirectory() as scratch:
                frozen = Path(shutil.copyfile(root / name, Path(scratch, "file")))  # The run goes on writing.
                key = _run_key(name, frozen)
                if key not in present:
                    self._upload(frozen, key)
            self._keys[version] = key
        return self._keys[version]

    def _take_inventory(self) -> _Inventory:
        manifests = self.manifests()
        urls = io.list_directory(self.url, recurse=True, include_dirs=False)
        keys = (url.removeprefix(f"{self.url}/") for url in urls)
        return _Inventory(manifests, {key for key in keys if _OUR_OBJECT.fullmatch(key)})

    def _upload(self, path: Path, key: str) -> None:
        io.upload(path, f"{self.url}/{key}", save_overwrite=True, quiet=True)

    def _write(self, key: str, text: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            self._upload(Path(file.name), key)

    def _remove(self, key: str) -> None:
        io.remove_file(f"{self.url}/{key}")

    def _download(self, key: str, path: Path) -> None:
        """Downloads in ranges, since OLMo-core's `copy_file` would keep a second copy in its cache."""
        url = f"{self.url}/{key}"
        try:
            size = io.get_file_size(url)
        except FileNotFoundError:
            raise DamagedCopy(f"{key} is missing") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, size, _RANGE_BYTES):
                file.write(io.get_bytes_range(url, start, min(_RANGE_BYTES, size - start)))


def _parse_manifest(content: bytes, name: str) -> RemoteCopy | None:
    """Returns None for one that is damaged, and refuses one from a later release."""
    try:
        manifest = json.loads(content)
        version_of(manifest, name)
    except NewerFormat:
        raise
    except (ValueError, TypeError, AttributeError):
        return None
    return manifest if manifest.keys() >= RemoteCopy.__required_keys__ else None


def _objects_of(copy: RemoteCopy) -> set[str]:
    return {*copy["checkpoint"].values(), *copy["run"].values()}


def _run_key(name: str, path: Path) -> str:
    with path.open("rb") as file:
        return f"run/{name}.{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def _files_in(part: Path, root: Path) -> Iterator[str]:
    for path in [part, *sorted(part.rglob("*"))]:
        if path.is_file() and path.suffix != ".partial":
            yield str(path.relative_to(root))
