"""The ways a run can end early. Each has its own exit status."""

import contextlib
import difflib
import signal
from collections.abc import Iterable, Iterator

from open_rl.secrecy import for_people


class _Printable(Exception):
    """An error whose message is safe to print, even if it quotes a secret or a model's escape sequences."""

    def __init__(self, message: str) -> None:
        super().__init__(for_people(message))


class InputError(_Printable, ValueError):
    """Bad settings or data. The message names the cause and the fix."""


class RunError(_Printable, RuntimeError):
    """A failure while running that its message explains without a traceback."""


class RankCrashed(RunError):
    """A learner raised an unexpected exception. The cause may just be that another learner has died."""


class RankDied(RunError):
    """A learner's process ended without reporting an error."""


class LeaderGone(RunError):
    """The first node has ended without reporting an error."""


class Stopped(SystemExit):
    """A signal stopped the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)

    def __reduce__(self) -> tuple:
        return Stopped, (self.signal.value,)


Failure = InputError | RunError | Stopped
"""An early end that explains itself, without a traceback."""


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts the subject, if there is one, before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        if not subject:
            raise
        raise InputError(f"{subject}: {error}") from error.__cause__


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns a library's error, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
