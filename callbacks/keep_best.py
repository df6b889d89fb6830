"""Keeps the model with the best eval in the run's `best` folder, with a `best.json` that gives step and value."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from olmo_core.distributed.utils import barrier, broadcast_object

from open_rl import InputError
from open_rl.callbacks.watcher import MetricWatcher
from open_rl.files import set_aside

log = logging.getLogger("open_rl.keep_best")

_MEASURED_ON = "measured_on.txt"


@dataclass
class KeepBest(MetricWatcher):
    """Exports the model at each new best value. `best.json` has that value, so checkpoints need no state of this."""

    @property
    def _best_json(self) -> Path:
        return self.trainer.work_dir / "best" / "best.json"

    def pre_train(self) -> None:
        if self._best_json.parent.exists() and not self._best_json.exists():
            raise InputError(f"{self._best_json.parent} is not KeepBest's and would be lost. Move it away.")
        earlier = self._best_json.with_name(_MEASURED_ON)
        barrier()  # The other ranks have looked at the folder before it moves.
        if self.is_leader and earlier.exists() and earlier.read_text() != self.measured_on:
            moved = set_aside(self._best_json.parent, "earlier")
            log.warning("The eval sets have changed. The model that was best on the earlier ones is now in %s.", moved)

    def on_value(self, merit: float) -> None:
        sign = 1 if self.mode == "max" else -1
        kept = None
        if self.is_leader and self._best_json.exists():
            kept = json.loads(self._best_json.read_text()).get(self.metric)
        is_better = kept is None or merit > sign * kept
        if broadcast_object(is_better and not math.isnan(merit)):  # No later value could beat NaN.
            note = json.dumps({"step": self.step, self.metric: sign * merit})
            self.rl.export_model(self._best_json.parent, {self._best_json.name: note, _MEASURED_ON: self.measured_on})
