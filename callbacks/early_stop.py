"""Ends a run whose eval has stopped improving."""

import logging
from dataclasses import dataclass
from typing import Any

from open_rl import RunError
from open_rl.callbacks.base import RunCallback

log = logging.getLogger("open_rl.early_stop")


@dataclass
class EarlyStop(RunCallback):
    metric: str = "eval/scores"
    patience: int = 3
    """Evals in a row without improvement that end the run."""
    min_delta: float = 0.0
    """An improvement is larger than this."""
    mode: str = "max"

    _best: float | None = None
    _misses: int = 0
    _planned_steps: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min") or self.patience < 1 or self.min_delta < 0:
            raise ValueError("mode must be max or min, patience at least 1, and min_delta at least 0.")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses, "planned_steps": self.trainer.max_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best, self._misses = state_dict["best"], state_dict["misses"]
        self._planned_steps = state_dict["planned_steps"]

    def pre_train(self) -> None:
        self.require_eval(self.metric)
        # The process may have died between the decision and the run's end. A longer plan is a new chance.
        if self._misses >= self.patience and self._planned_steps != self.trainer.max_steps:
            self._misses = 0
        self._stop_if_due()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self.metric in metrics:
            value = metrics[self.metric] if self.mode == "max" else -metrics[self.metric]
            if self._best is None or value > self._best + self.min_delta:
                self._best, self._misses = value, 0
            else:
                self._misses += 1
            self._stop_if_due()
        elif "eval/stop_rate" in metrics and (step > 0 or self.metric.startswith("eval/")):
            raise RunError(f"EarlyStop watches {self.metric}, which is not logged. Choose one of {', '.join(metrics)}.")

    def _stop_if_due(self) -> None:
        if self._misses >= self.patience and not self.trainer.is_canceled:
            log.info("Stopping early: %s has not improved for %d evals.", self.metric, self._misses)
            self.trainer.cancel_run("early stop", no_sync=True)
