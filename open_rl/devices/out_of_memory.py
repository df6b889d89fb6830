"""Says which setting to lower when memory runs out."""

import contextlib
from collections.abc import Iterator

import torch

from open_rl.errors import RunError, first_line


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def needing_memory(phase: str, fix: str) -> Iterator[None]:
    """Notes `fix` on an out-of-memory error, for `explaining_out_of_memory` to give once the run has unwound."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            vars(error).setdefault("advice", f" while {phase}. {fix}")
        raise


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turns an out-of-memory error into a `RunError` that says what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = getattr(error, "advice", ". Lower pack_length, or add learners.")
        raise RunError(
            f"Out of memory{advice} `open-rl check` estimates the need. ({first_line(error):.200})"
        ) from error
