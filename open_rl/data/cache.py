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


def code_digest(*patterns: str) -> str:
    """Returns a digest of this package's files that match the patterns, such as `data/*.py`."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for pattern in patterns:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


READER = code_digest("data/*.py", "pictures/*.py")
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
    """Returns the table that is cached under `key`. If it is missing, damaged or not current, it is made of `rows`."""
    path = cache_path(f"{key}.arrow")
    with FileLock(path.with_suffix(".lock")):  # The other ranks wait for the first.
        with contextlib.suppress(OSError, pa.ArrowInvalid):
            if is_current(table := _map(path)):
                return table
        partial = path.with_suffix(".partial")
        try:
            with pa.ipc.new_file(str(partial), schema) as writer:
                for batch in in_batches(rows(), _row_size):
                    columns = [list(column) for column in zip(*batch, strict=True)]
                    writer.write_batch(pa.record_batch(columns, schema=schema))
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
