"""Has every rank checksum a share of a checkpoint, while the first rank alone decides what is read."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from olmo_core.distributed.utils import broadcast_object, get_rank, get_world_size

from open_rl.files import checksums
from open_rl.processes.ranks import from_first_rank, gather

T = TypeVar("T")
Checksums = Callable[[Path, list[Path]], dict[str, int]]
"""Like `open_rl.files.checksums`."""


def reading_together(decide: Callable[[Checksums], T]) -> T:
    """Calls `decide` on the first rank, and returns its result on every rank. The others read for it meanwhile."""

    def decide_and_release() -> T:
        try:
            return decide(_with_all_ranks)
        finally:
            broadcast_object(None)

    if get_rank() > 0:
        while job := broadcast_object(None):
            gather(_own_share(*job))
    return from_first_rank(decide_and_release)


def _with_all_ranks(folder: Path, files: list[Path]) -> dict[str, int]:
    by_size = sorted(files, key=lambda path: path.stat().st_size)  # Taken in turn, they make even shares.
    broadcast_object((folder, by_size))
    found: dict[str, int] = {}
    for share in gather(_own_share(folder, by_size)):
        found |= share
    return found | checksums(folder, [path for path in files if str(path.relative_to(folder)) not in found])


def _own_share(folder: Path, files: list[Path]) -> dict[str, int]:
    try:
        return checksums(folder, files[get_rank() :: get_world_size()])
    except OSError:
        return {}  # The fault may be this node's alone, so the first rank tries these files too.
