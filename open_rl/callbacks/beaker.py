import threading
import time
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
        """OLMo-core's asks Beaker here, unguarded, and calls a method that W&B no longer has."""
        self._url = getattr(getattr(self.trainer.callbacks.get("wandb"), "_run", None), "url", None)
        if self.enabled and self.is_leader:
            self._update()

    def post_train(self) -> None:
        self.close()
        super().post_train()

    def close(self) -> None:
        if self._thread:
            self._thread.join(5)

    def _update(self) -> None:
        self._last_update = time.monotonic()
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self.failing_softly()(self._set_description), daemon=True)
            self._thread.start()
