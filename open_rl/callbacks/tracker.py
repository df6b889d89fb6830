import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.errors import first_line

log = logging.getLogger(__name__)


@dataclass
class Tracker(RunCallback):
    """A callback that reports on the run, and whose failure must never stop it."""

    label: ClassVar[str]

    _has_warned: bool = False

    @contextlib.contextmanager
    def failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.debug("%s failed:", self.label, exc_info=True)
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s failed (%s). Training goes on; train.log has each failure.", self.label, first_line(error)
                )
