"""What a confined program may use, and what is said of it when it has ended."""

from typing import NamedTuple

MIB = 2**20
FILE_BYTES = 32 * MIB
"""The most that a program may write to one file, and so to its output."""
WRITTEN_BYTES = 128 * MIB
"""The most that a program may write in all."""
FOLDER_ENTRIES = 1000
OPEN_FILES = 64
THREADS = 64

READY = b"ready in "
"""What a zygote says when it has started, followed by its folder."""
PROGRAM = 3
"""The descriptor of a confined process's source text. 0 to 2 are its standard streams."""
CHANNEL = 4
"""The descriptor over which a solution and its tests talk."""
VERDICTS = 5
"""The descriptor to which the tests' process writes 1 or 0 for each. The solution has none such."""
TURN = 6
"""The descriptor of a file whose first byte the tests' process keeps at 1 while it waits for the solution."""


class Limits(NamedTuple):
    """The limits that settings choose."""

    seconds: float = 1.0
    """Time to compute or sleep. Waiting for a core or for its test does not count, so load changes no verdict."""
    memory_mib: int = 1024


class Ending(NamedTuple):
    """How a confined process has ended."""

    status: int
    """Its exit status, or minus the signal that killed it."""
    seconds: float
    exceeded: str | None = None
    """The limit that it went beyond: time, disk or threads."""

    @property
    def is_clean(self) -> bool:
        return self.status == 0 and self.exceeded is None
