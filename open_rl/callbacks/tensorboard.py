from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.tracker import Tracker


@dataclass
class TensorBoardTracker(Tracker):
    label: ClassVar[str] = "TensorBoard"
    priority: ClassVar[int] = -12

    _writer: Any = None

    def pre_train(self) -> None:
        if self.is_leader:
            with self.failing_softly():
                from torch.utils.tensorboard import SummaryWriter

                # Hides what an earlier attempt logged for steps that will be trained again.
                redone = self.step + 1 if self.trainer.checkpoint_loaded else 0
                self._writer = SummaryWriter(self.rl.folder.path / "tensorboard", purge_step=redone, flush_secs=20)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if not self._writer:
            return
        with self.failing_softly():
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        writer = self._writer
        self._writer = None
        if writer:
            with self.failing_softly():
                writer.close()
