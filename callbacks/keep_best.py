"""Keeps the model with the best eval in the run's `best` folder, with a `best.json` that gives step and value."""

import json
from dataclasses import dataclass
from pathlib import Path

from olmo_core.distributed.utils import broadcast_object

from open_rl import InputError
from open_rl.callbacks.watcher import MetricWatcher


@dataclass
class KeepBest(MetricWatcher):
    """The folder is its own record, so this needs no state in checkpoints."""

    @property
    def _note(self) -> Path:
        return self.trainer.work_dir / "best" / "best.json"

    def pre_train(self) -> None:
        if self._note.parent.exists() and not self._note.exists():
            raise InputError(f"{self._note.parent} is not KeepBest's and would be lost. Move it away.")

    def on_value(self, merit: float) -> None:
        sign = 1 if self.mode == "max" else -1
        kept = json.loads(self._note.read_text()).get(self.metric) if self.is_leader and self._note.exists() else None
        if broadcast_object(kept is None or merit > sign * kept):
            note = json.dumps({"step": self.step, self.metric: sign * merit})
            self.rl.export_model(self._note.parent, {self._note.name: note})
