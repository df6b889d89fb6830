"""Keeps the model with the best eval, as a Hugging Face folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_rl import RunError
from open_rl.callbacks.base import RunCallback


@dataclass
class KeepBest(RunCallback):
    metric: str = "eval/scores"
    mode: str = "max"
    folder: str = "best"
    """Within the run's folder. `best.json` in it gives the step and the value."""

    _best: float | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise ValueError("mode must be max or min.")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]

    def pre_train(self) -> None:
        self.require_eval(self.metric)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Metrics are passed on at the end of their own step, so the weights are still the ones that were scored."""
        if self.metric in metrics:
            value = metrics[self.metric] if self.mode == "max" else -metrics[self.metric]
            if self._best is None or value > self._best:
                self._best = value
                folder = Path(self.trainer.work_dir, self.folder)
                self.rl.export_model(folder)
                if self.is_leader:
                    (folder / "best.json").write_text(json.dumps({"step": step, self.metric: metrics[self.metric]}))
        elif "eval/stop_rate" in metrics and (step > 0 or self.metric.startswith("eval/")):
            raise RunError(f"KeepBest watches {self.metric}, which is not logged. Choose one of {', '.join(metrics)}.")
