import logging
from collections.abc import Iterable
from dataclasses import dataclass

from olmo_core.train.callbacks import Callback

from open_rl.callbacks.base import RunCallback
from open_rl.errors import InputError, RunError, suggest
from open_rl.files import read_jsonl, short_digest
from open_rl.training.demonstration_loader import DemonstrationLoader
from open_rl.training.hooks import is_built_in, overrides

log = logging.getLogger(__name__)


@dataclass
class MetricWatcher(RunCallback):
    """A base for callbacks that act on one metric. A metric that never comes is an error."""

    metric: str = "eval/scores"
    mode: str = "max"

    _was_seen: bool = False
    _has_warned: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise InputError("mode must be max or min.")

    def on_value(self, merit: float) -> None:
        """Gets the metric, negated under `min`, so that more is better. The weights are the ones that earned it."""

    @property
    def measured_on(self) -> str:
        """A fingerprint of the eval sets behind the metric. Values with different ones cannot be compared."""
        if not self.metric.startswith("eval/"):
            return ""
        if len(self.rl.eval_prompts):
            return self.rl.eval_prompts.fingerprint
        return short_digest(" ".join(self._held_out_fingerprints()))

    def _held_out_fingerprints(self) -> list[str]:
        """Returns one for each set on which SFT or DPO measures its loss. RL has none."""
        loader = self.trainer.data_loader
        if not isinstance(loader, DemonstrationLoader):
            return []
        return [batches.rows.fingerprint for batches in loader.held_out.values()]

    def post_attach(self) -> None:
        self._was_seen = False
        if not self.metric.startswith("eval/"):
            return
        watches = f"{type(self).__name__} watches {self.metric}"
        samples_answers = len(self.rl.eval_prompts) > 0
        if "eval" not in self.trainer.callbacks or not (samples_answers or self._held_out_fingerprints()):
            raise InputError(f"{watches}, but this run has no eval. Set dataset_mixer_eval_list.")
        if self.metric == "eval/scores" and not samples_answers:
            raise InputError(f"{watches}, but this run's eval samples no answers. Watch eval/loss, with mode min.")

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self.metric in metrics:
            self._was_seen = True
            self.on_value(metrics[self.metric] * (1 if self.mode == "max" else -1))
        elif not self._was_seen and self._should_be_among(metrics):
            self._fail(metrics)
        elif not (self._was_seen or self._has_warned or self.metric.startswith("eval/")) and "val/stop_rate" in metrics:
            self._has_warned = True
            log.warning(
                "%s watches %s, which has not come yet.%s",
                type(self).__name__,
                self.metric,
                suggest(self.metric, metrics),
            )

    def post_train(self) -> None:
        if not (self._was_seen or self.rl.halt.agreed):
            # A resumed run may have seen it before.
            names = {name for row in read_jsonl(self.rl.folder.metrics) for name in row}
            if self.is_leader and self.metric not in names and self.trainer.get_metric(self.metric) is None:
                self._fail(names)

    def _should_be_among(self, metrics: dict[str, float]) -> bool:
        """Whether the metric's absence from these shows a wrong name. Some metrics come only now and then."""
        if "eval/stop_rate" in metrics:
            return self.metric.startswith("eval/") or "val/stop_rate" in metrics
        # Built-in metrics without a slash come at every step. A user's callback could log such a name later, though.
        callbacks = self.trainer.callbacks.values()
        has_only_built_in_metrics = all(is_built_in(each) or _only_watches(each) for each in callbacks)
        return has_only_built_in_metrics and "scores" in metrics and "/" not in self.metric

    def _fail(self, logged: Iterable[str]) -> None:
        problem = f"{type(self).__name__} watches {self.metric}, which is not logged."
        self.rl.halt.request(RunError(f"{problem}{suggest(self.metric, logged)} See metrics.jsonl for the names."))


def _only_watches(callback: Callback) -> bool:
    """Whether a callback is a watcher with no hook in which it could record a metric."""
    hooks = (
        "pre_load_batch",
        "post_score",
        "pre_step",
        "pre_optim_step",
        "post_train_batch",
        "post_step",
        "pre_log_metrics",
    )
    return isinstance(callback, MetricWatcher) and not any(overrides(callback, hook) for hook in hooks)
