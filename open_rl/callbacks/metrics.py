import json
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.files import read_jsonl, write_failure, write_jsonl


@dataclass
class MetricsCallback(RunCallback):
    """Keeps metrics.jsonl: one line for each step, in order, whatever stops and resumes the run."""

    priority: ClassVar[int] = -10

    _last_row: dict[str, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return {"last_row": self._last_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_row = state_dict["last_row"]

    def post_attach(self) -> None:
        self._last_row = {}

    def pre_train(self) -> None:
        if self.is_leader:
            self._rewrite()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        is_new = self._last_row.get("step") != step
        if is_new:
            self._last_row = {"step": step}
        self._last_row = self._last_row | _as_json(metrics)
        if not self.is_leader:
            return
        if not is_new:
            self._rewrite()
            return
        try:
            with self.rl.folder.metrics.open("a") as file:
                file.write(json.dumps(self._last_row) + "\n")
        except OSError as error:
            raise write_failure(self.rl.folder.metrics, error) from error

    def _rewrite(self) -> None:
        """Ends the file with the last row. Later ones are from steps that will be trained again."""
        path = self.rl.folder.metrics
        step = self._last_row.get("step", 0)
        earlier = [row for row in read_jsonl(path) if row["step"] < step]
        write_jsonl(path, [*earlier, self._last_row] if self._last_row else earlier)


def _as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    """Sorts the metrics by name. Values that are not finite become None, since JSON cannot hold them."""
    return {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
