from dataclasses import dataclass

from open_rl.callbacks.base import RunCallback
from open_rl.errors import InputError, RunError, suggest


@dataclass
class MetricWatcher(RunCallback):
    """A base for callbacks that act on one metric. A metric that never comes is an error."""

    metric: str = "eval/scores"
    mode: str = "max"

    _was_seen: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise InputError("mode must be max or min.")

    def on_value(self, merit: float) -> None:
        """Gets the metric, negated under `min`, so that more is better. The weights are the ones that earned it."""

    def post_attach(self) -> None:
        self._was_seen = False
        if self.metric.startswith("eval/") and not (
            "eval" in self.trainer.callbacks and len(self.rl.plan.eval_prompts)
        ):
            raise InputError(
                f"{type(self).__name__} watches {self.metric}, but this run has no eval. Set dataset_mixer_eval_list."
            )

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        is_expected = ("eval/stop_rate" if self.metric.startswith("eval/") else "val/stop_rate") in metrics
        if self.metric in metrics:
            self._was_seen = True
            self.on_value(metrics[self.metric] * (1 if self.mode == "max" else -1))
        elif is_expected and "eval/stop_rate" in metrics and not self._was_seen:
            problem = f"{type(self).__name__} watches {self.metric}, which is not logged."
            self.rl.halt.request(RunError(f"{problem}{suggest(self.metric, metrics)} See metrics.jsonl for the names."))
