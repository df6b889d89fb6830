"""Finishes a run whose eval has stopped improving."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from open_rl.callbacks.watcher import MetricWatcher

log = logging.getLogger("open_rl.early_stop")


@dataclass
class EarlyStop(MetricWatcher):
    patience: int = 3
    """Values in a row without improvement that finish the run."""
    min_delta: float = 0.0
    """An improvement is larger than this."""

    _best: float | None = None
    _misses: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patience < 1 or self.min_delta < 0:
            raise ValueError("patience must be at least 1, and min_delta at least 0.")

    def post_attach(self) -> None:
        super().post_attach()
        self._best = None
        self._misses = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "misses": self._misses,
            "planned_steps": self.trainer.max_steps,
            "measured_on": self.measured_on,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("measured_on", self.measured_on) != self.measured_on:
            log.info("The eval sets have changed, so the best %s so far no longer counts.", self.metric)
            return
        self._best = state_dict["best"]
        self._misses = state_dict["misses"]
        if self._misses >= self.patience and state_dict["planned_steps"] != self.trainer.max_steps:
            self._misses = 0  # The user has extended a run that this callback had finished.

    def pre_train(self) -> None:
        self._stop_if_due()  # The process may have died between the decision and the run's end.

    def on_value(self, merit: float) -> None:
        is_better = self._best is None or merit > self._best + self.min_delta
        if is_better and not math.isnan(merit):  # No later value could beat NaN.
            self._best = merit
            self._misses = 0
        else:
            self._misses += 1
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        if self._misses >= self.patience and not self.trainer.is_canceled:
            log.info("Stopping early: %s has not improved %d times in a row.", self.metric, self._misses)
            self.trainer.cancel_run("early stop", no_sync=True)
