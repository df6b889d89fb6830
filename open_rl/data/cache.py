"""Arrow tables on disk, made once and mapped into memory, so that a million rows are not a million Python objects."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from filelock import FileLock

from open_rl.files import cache_folder, write_failure

log = logging.getLogger(__name__)

T = TypeVar("T")
_BATCH_ROWS = 4096
_BATCH_SIZE = 2**20

_CODE = [path for name in ("data", "pictures") for path in sorted((Path(__file__).parents[1] / name).glob("*.py"))]
READER = hashlib.sha256(b"".join(path.read_bytes() for path in _CODE)).hexdigest()
"""A digest of the code that reads rows. A change to that code makes the cached tables anew."""


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(repr((READER, parts)).encode()).hexdigest()[:32]


def _folder() -> Path:
    folder = cache_folder() / "data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning(
            "Cannot cache data in %s (%s). Set OPEN_RL_CACHE to a folder that can be written.", folder, error.strerror
        )
        return Path(tempfile.mkdtemp(prefix="open_rl"))
    return folder


def cache_path(name: str) -> Path:
    return _folder() / name


def cached_table(
    key: str,
    schema: pa.Schema,
    rows: Callable[[], Iterable[tuple]],
    is_current: Callable[[pa.Table], bool] = lambda table: True,
) -> pa.Table:
    path = cache_path(f"{key}.arrow")
    with FileLock(path.with_suffix(".lock")):  # The other ranks wait for the first.
        with contextlib.suppress(OSError, pa.ArrowInvalid):
            if is_current(table := _map(path)):
                return table
        partial = path.with_suffix(".partial")
        try:
            with pa.ipc.new_file(str(partial), schema) as writer:
                for batch in in_batches(rows(), _row_size):
                    writer.write_batch(pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=schema))
            return _map(partial.replace(path))
        except OSError as error:
            raise write_failure(path, error) from error
        finally:
            partial.unlink(missing_ok=True)


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields the items in lists that are bounded in count and in size, so that long rows need no more memory."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _row_size(row: tuple) -> int:
    return sum(len(cell) for cell in row if isinstance(cell, bytes | str | list))


def _map(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
