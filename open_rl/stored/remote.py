"""Copies of a run's checkpoints in object storage, through OLMo-core's I/O.

    step200.json                  lists one copy's objects. It is written last and removed first.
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

from olmo_core import io

from open_rl.errors import InputError
from open_rl.stored.checkpoints import Position, damage
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import AFTER_STEP, CHECKPOINT_RECORD, CHECKSUMS, FORMAT_VERSION, RemoteCopy, version_of

_OUR_OBJECT = re.compile(r"checkpoints/step[\d+]+-[0-9a-f]{16}/.+|run/.+\.[0-9a-f]{16}")
_RANGE_BYTES = 2**26
_DOWNLOADS_AT_ONCE = 8


class DamagedCopy(Exception):
    """An object of a listed copy is missing or has changed."""


class RemoteCheckpoints:
    """One `remote_checkpoint_dir`. Its methods raise whatever the store's client raises."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._keys: dict[tuple[Path, int, int], str] = {}
        """By a file's path, size and time, so that old traces are not read again for each copy."""

    def copies(self) -> dict[Position, RemoteCopy]:
        """Returns the whole copies, the oldest first."""
        found = {}
        for url in io.list_directory(self.url, include_dirs=False):
            name = url.rpartition("/")[2]
            if name.endswith(".json") and (position := Position.named(name.removesuffix(".json"))):
                found[position] = json.loads(io.get_bytes_range(url, 0, io.get_file_size(url)))
                version_of(found[position], Path(name))
        return dict(sorted(found.items()))

    def check_writable(self) -> None:
        self._write("probe.tmp", "")
        self._remove("probe.tmp")

    def send(self, checkpoint: Path, folder: RunFolder, run_id: str) -> None:
        if other := next((each for each in self.copies().values() if each["run_id"] != run_id), None):
            raise InputError(f"it now holds the run of {other['output_dir']}. Choose another remote_checkpoint_dir")
        present = self._objects()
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

    def prune(self, keep: int | None) -> None:
        """Follows the rule of `CheckpointFolder.prune`, and removes what unfinished copies have left."""
        copies = self.copies()
        unfinished = [position for position in list(copies)[:-1] if position.updates]
        old = [position for position in copies if not position.updates][:-keep] if keep else []
        for position in unfinished + old:
            self.unlist(position)
            del copies[position]
        needed = {key for copy in copies.values() for key in (*copy["checkpoint"].values(), *copy["run"].values())}
        for key in self._objects() - needed:
            self._remove(key)

    def unlist(self, position: Position) -> None:
        self._remove(f"{position.folder_name}.json")

    def fetch(self, copy: RemoteCopy, checkpoint: Path, run_files: Path) -> None:
        """Fills two empty folders. Raises `DamagedCopy`."""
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

    def _objects(self) -> set[str]:
        urls = io.list_directory(self.url, recurse=True, include_dirs=False)
        return set(filter(_OUR_OBJECT.fullmatch, (url.removeprefix(f"{self.url}/") for url in urls)))

    def _upload(self, path: Path, key: str) -> None:
        io.upload(path, f"{self.url}/{key}", save_overwrite=True, quiet=True)

    def _write(self, key: str, text: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            self._upload(Path(file.name), key)

    def _remove(self, key: str) -> None:
        io.remove_file(f"{self.url}/{key}")

    def _download(self, key: str, path: Path) -> None:
        """In ranges, since OLMo-core's `copy_file` would keep a second copy in its cache."""
        url = f"{self.url}/{key}"
        try:
            size = io.get_file_size(url)
        except FileNotFoundError:
            raise DamagedCopy(f"{key} is missing") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, size, _RANGE_BYTES):
                file.write(io.get_bytes_range(url, start, min(_RANGE_BYTES, size - start)))


def _run_key(name: str, path: Path) -> str:
    with path.open("rb") as file:
        return f"run/{name}.{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def _files_in(part: Path, root: Path) -> Iterator[str]:
    for path in [part, *sorted(part.rglob("*"))]:
        if path.is_file() and path.suffix != ".partial":
            yield str(path.relative_to(root))
