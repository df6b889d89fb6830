"""What the user sees: our own messages and progress on standard error. Everything else goes to the run's log."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from open_rl.errors import Failure, Stopped
from open_rl.files import write_failure
from open_rl.secrecy import for_people

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_OURS = logging.getLogger("open_rl")
_PLAIN_REPORT_SECONDS = 30
_live: Progress | None = None
_plain_activities: list["Activity"] = []


class Activity:
    """A long wait: a bar on a terminal, and elsewhere a plain line every half minute."""

    def __init__(self, description: str, total: int | None, quiet: bool = False) -> None:
        self.description = description = for_people(description)
        self.total = total
        self.done = 0
        self.note = ""
        self.reported = time.monotonic()
        self._live = _live
        if self._live:
            self._id = self._live.add_task(description, total=total, note="")
        elif not quiet:
            _plain_activities.append(self)

    @property
    def is_live(self) -> bool:
        return self._live is not None

    @property
    def summary(self) -> str:
        if self.note:
            return self.note
        if self.total:
            return f"{self.done:,} of {self.total:,}"
        return f"{self.done:,} so far" if self.done else "still going"

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done = self.done + count
        self.note = note
        if live := self._live:
            with contextlib.suppress(KeyError):  # Another thread has just closed it.
                live.update(self._id, completed=self.done, total=self.total, note=note)

    def close(self) -> None:
        live = self._live
        self._live = None
        if live:
            live.remove_task(self._id)
        elif self in _plain_activities:
            _plain_activities.remove(self)

    def __enter__(self) -> "Activity":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Bars(Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        """Notes go on lines of their own: beside the bars, they would leave those no room in 80 columns."""
        yield self.make_tasks_table(self.tasks)
        yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])


def _report_plainly(leaving: threading.Event) -> None:
    while not leaving.wait(_PLAIN_REPORT_SECONDS / 10):
        for task in _plain_activities[-1:]:  # The innermost, if any. Another thread may close it meanwhile.
            if time.monotonic() - task.reported > _PLAIN_REPORT_SECONDS:
                task.reported = time.monotonic()
                log.info("%s: %s", task.description, task.summary)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (
            record.name.startswith("open_rl")
            and record.levelno > logging.DEBUG
            and not getattr(record, "is_on_screen", False)
        ):
            if record.levelno >= logging.WARNING:
                console.print(f"Warning: {record.getMessage()}", style="yellow")
            else:
                console.print(record.getMessage())


class _LogFile(logging.FileHandler):
    """Says once that it cannot be written. The standard one prints a traceback for each line."""

    _has_warned = False

    def format(self, record: logging.LogRecord) -> str:
        return for_people(super().format(record))  # For the traceback.

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_warned:
            self._has_warned = True
            console.print(f"Warning: {self.baseFilename} will lack lines: {error.strerror}.", style="yellow")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # What is left to write has failed before, with that warning.
            super().close()


class RunLog(MemoryHandler):
    """Holds records until there is a folder for them."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno > logging.DEBUG or record.name.startswith("open_rl")

    def write_to(self, path: Path) -> None:
        try:
            file = _LogFile(path, encoding="utf-8")
        except OSError as error:
            raise write_failure(path, error) from error
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.setTarget(file)
        self.flush()

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            file.close()


@contextlib.contextmanager
def reporting(show: bool = True) -> Iterator[RunLog]:
    """Takes over logging and the terminal, and gives both back afterwards."""
    global _live
    run_log = RunLog()
    root = logging.getLogger()
    with contextlib.ExitStack() as stack:
        stack.callback(run_log.close)
        stack.callback(root.setLevel, root.level)
        root.setLevel(logging.INFO)
        stack.callback(_OURS.setLevel, _OURS.level)
        _OURS.setLevel(logging.DEBUG)
        for handler in [run_log, _ConsoleHandler()] if show else [run_log]:
            root.addHandler(handler)
            stack.callback(root.removeHandler, handler)
        stack.enter_context(_scrubbing_records())
        logging.captureWarnings(True)
        stack.callback(logging.captureWarnings, False)
        _send_libraries_to_the_log(stack)
        if show and console.is_terminal:
            description = TextColumn("{task.description}", markup=False)
            columns = (description, BarColumn(24), TaskProgressColumn(), TimeElapsedColumn())
            _live = stack.enter_context(_Bars(*columns, console=console, transient=True, refresh_per_second=2))
        elif show:
            leaving = threading.Event()
            threading.Thread(target=_report_plainly, args=(leaving,), daemon=True).start()
            stack.callback(leaving.set)
        try:
            yield run_log
        except (Exception, Stopped) as error:
            # The caller shows it. The log would otherwise end with the Trainer's "Training complete".
            cause = f"it got {error.signal.name}" if isinstance(error, Stopped) else error
            is_explained = isinstance(error, Failure)
            log.error("The run ends early: %s", cause, exc_info=not is_explained, extra={"is_on_screen": True})
            raise
        finally:
            _live = None


@contextlib.contextmanager
def _scrubbing_records() -> Iterator[None]:
    """Hides secrets as log records are made, so that users' and libraries' handlers get none either."""
    make = logging.getLogRecordFactory()

    def make_scrubbed(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        with contextlib.suppress(Exception):  # A message that cannot be formatted is for logging itself to report.
            if (text := for_people(message := record.getMessage())) != message:
                record.msg, record.args = text, ()
        return record

    logging.setLogRecordFactory(make_scrubbed)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)


def _send_libraries_to_the_log(stack: contextlib.ExitStack) -> None:
    """Turns off the log handlers and progress bars that Hugging Face's libraries print through."""
    for name in ("datasets", "huggingface_hub", "transformers"):
        if name in sys.modules:
            logger = logging.getLogger(name)
            stack.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
            logger.handlers = []
            logger.propagate = True
    for library in filter(None, (sys.modules.get(f"{name}.utils.logging") for name in ("datasets", "transformers"))):
        if library.is_progress_bar_enabled():
            library.disable_progress_bar()
            stack.callback(library.enable_progress_bar)
