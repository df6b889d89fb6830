"""Makes the import of torch and its companions quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing_many() -> Iterator[None]:
    """Pauses the garbage collector, which would search the new objects again and again for a seventh of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
