import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from olmo_core.train.callbacks import BeakerCallback

from open_rl.callbacks.tracker import Tracker


@dataclass
class BeakerProgress(BeakerCallback, Tracker):
    """OLMo-core's callback, which shows progress in the job's description. Here it cannot hold up or stop training."""

    label: ClassVar[str] = "Updating the Beaker description"
    priority: ClassVar[int] = -14

    enabled: bool | None = True

    _thread: threading.Thread | None = None

    def pre_train(self) -> None:
        self.result_dir = str(self.trainer.work_dir)
        self._in_background(super().pre_train)

    def post_train(self) -> None:
        self.close()
        super().post_train()

    def close(self) -> None:
        if self._thread:
            self._thread.join(5)

    def _update(self) -> None:
        self._last_update = time.monotonic()
        if threading.current_thread() is self._thread:
            self._set_description()
        else:
            self._in_background(self._set_description)

    def _in_background(self, call: Callable[[], None]) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self.failing_softly()(call), daemon=True)
            self._thread.start()
