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
        """Replaces OLMo-core's hook, which lets Beaker's errors through and calls a method that W&B no longer has."""
        wandb_run = getattr(self.trainer.callbacks.get("wandb"), "_run", None)
        self._url = getattr(wandb_run, "url", None)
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
            self._thread = threading.Thread(target=self._try_to_set_description, daemon=True)
            self._thread.start()

    def _try_to_set_description(self) -> None:
        with self.failing_softly():
            self._set_description()
