"""Writes that leave either the old content or the new, wherever the process is killed."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from open_rl.errors import InputError, RunError, first_line


def check_path(path: str | Path | None, subject: str) -> None:
    """Refuses what can name no local file. As a path, s3://bucket/run would be a local folder named `s3:`."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", str(path)):  # A `Path` has already made one slash of the two.
        raise InputError(
            f"{subject} is a URL, {path}, and only local paths work. Mount or copy it, and give that path."
        )
    try:
        Path(path or "").expanduser().stat()
    except (OSError, RuntimeError, ValueError) as error:
        # Whether it must exist is for its user to say.
        if not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG:
            raise InputError(
                f"{subject} cannot be a path ({first_line(error):.40}), but is {str(path)!r:.80}. Mend it."
            ) from None


def write_failure(path: Path, error: BaseException) -> RunError:
    if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None):
        return RunError(f"Cannot write {path}: {first_line(error)}. Mend that, and run the same command again.")
    existing = next(folder for folder in [path, *path.absolute().parents] if folder.exists())
    return RunError(
        f"Cannot write {path}: {first_line(error)}. The disk may be full: it has "
        f"{shutil.disk_usage(existing).free / 2**30:.2f} GiB free. Earlier checkpoints are whole; "
        "make room and run the same command again."
    )


def write_file(path: Path, content: str | bytes) -> None:
    _write_pieces(path, [content.encode() if isinstance(content, str) else content])


def partial_file(path: Path) -> Path:
    """Returns where the file is until it is whole."""
    return path.with_name(f".{path.name}.partial")


def _write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    partial = partial_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise write_failure(path, error) from error


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Writes a line of JSON for each row. NumPy arrays are written as lists."""
    _write_pieces(path, map(_json_line, rows))


def _json_line(row: dict[str, Any]) -> bytes:
    # msgspec is far faster on arrays, but would write some of what users' data holds otherwise, such as NaN.
    fields = {
        name: value.tolist() if hasattr(value, "ndim") else msgspec.Raw(json.dumps(value, default=_as_json))
        for name, value in row.items()
    }
    return msgspec.json.encode(fields) + b"\n"


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "ndim") else str(value)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of a model's files."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or fetch the model again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Mend it, or fetch the model again.")
    return content


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a file of ours; none if it is missing. A last line that a kill cut short is left out."""
    if not path.exists():
        return []
    rows = []
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    for number, line in enumerate(whole_lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise InputError(f"{path}, line {number} is damaged. Mend or remove that line.") from None
    return rows


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `folder`'s place once the block has succeeded."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def set_aside(path: Path, label: str) -> Path:
    """Renames a folder that is in the way, and is not ours to delete."""
    names = (f"{path.name}-{label}{number or ''}" for number in itertools.count())
    return path.rename(next(path.with_name(name) for name in names if not path.with_name(name).exists()))


def copy_folder(source: Path, target: Path, left_out: Collection[str] = ()) -> None:
    """Copies content alone. `shutil.copytree` also copies modes, so its copy of a protected folder is protected."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.name in left_out:
            continue
        if path.is_dir():
            copy_folder(path, target / path.name)
        elif path.exists():  # A link may lead nowhere.
            shutil.copyfile(path, target / path.name)


def short_digest(content: str | bytes) -> str:
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    return hashlib.sha256(content).hexdigest()[:16]


def checksums(folder: Path, files: list[Path]) -> dict[str, int]:
    """Returns each file's CRC-32, by its path within `folder`."""

    def checksum(path: Path) -> int:
        value = 0
        with path.open("rb") as file:
            while block := file.read(2**24):
                value = zlib.crc32(block, value)
        return value

    with ThreadPoolExecutor() as pool:
        return {
            str(path.relative_to(folder)): value for path, value in zip(files, pool.map(checksum, files), strict=True)
        }


def changed_file(
    folder: Path, expected: dict[str, int], read: Callable[[Path, list[Path]], dict[str, int]] = checksums
) -> str | None:
    """Returns the first file that no longer has its checksum. Raises OSError if one is missing."""
    found = read(folder, [folder / name for name in expected])
    return next((name for name in expected if found[name] != expected[name]), None)


def cache_folder() -> Path:
    check_path(os.environ.get("OPEN_RL_CACHE"), "OPEN_RL_CACHE")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OPEN_RL_CACHE") or home / "open_rl")
