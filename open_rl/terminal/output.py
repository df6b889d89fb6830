"""Keeps a run going when its terminal, or the pipe that reads its output, has gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _LastingStream:
    """Once a write fails, the stream's file descriptor is pointed at /dev/null. The run's log has all the same."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._muting_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._muting_on_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _muting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def outlasting_the_terminal() -> Iterator[None]:
    """Within this, printing cannot fail. Ctrl-C ends `tee` before it ends us, and we still have to save."""
    stdout: Any = _LastingStream(sys.stdout)
    stderr: Any = _LastingStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()
