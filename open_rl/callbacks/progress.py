import logging
import re
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean
from typing import ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_TEN_YEARS = 10 * 365 * 24 * 3600


@dataclass
class ProgressCallback(RunCallback):
    """Shows how the run is going: a live bar on a terminal, and a plain line for each step elsewhere."""

    priority: ClassVar[int] = -20

    _activity: Activity | None = None
    _recent_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=20))

    def pre_train(self) -> None:
        self._activity = Activity("Training", self.trainer.max_steps, quiet=True)
        self._activity.advance(self.step)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        assert self._activity is not None and self.trainer.max_steps is not None
        if outcome := _sampling_summary(metrics) or _demonstration_summary(metrics):
            parts = [f"step {step}/{self.trainer.max_steps}", *outcome, f"lr {metrics['lr']:.2g}"]
            if "time/total" in metrics:
                self._recent_seconds.append(metrics["time/total"])
                seconds = round(fmean(self._recent_seconds) * (self.trainer.max_steps - step))
                left = timedelta(seconds=seconds) if seconds < _TEN_YEARS else "over ten years"
                parts += [f"{metrics['time/total']:.1f} s/step", f"{left} left"]
            self._activity.advance(step - self._activity.done, note="  ".join(parts))
            log.info("  ".join(parts), extra={"is_on_screen": self._activity.is_live})
        if "eval/loss" in metrics:
            accuracy = f"  accuracy {metrics['eval/accuracy']:.3f}" if "eval/accuracy" in metrics else ""
            log.info("step %d  held-out loss %.4f%s", step, metrics["eval/loss"], accuracy)
        if "eval/scores" in metrics:
            error = f" ± {metrics['eval/scores_stderr']:.3f}" if "eval/scores_stderr" in metrics else ""
            log.info("step %d  eval %.3f%s%s", step, metrics["eval/scores"], error, _by_role(metrics, "eval/"))

    def close(self) -> None:
        if self._activity:
            self._activity.close()


def _sampling_summary(metrics: dict[str, float]) -> list[str]:
    if "val/sequence_lengths" not in metrics:
        return []
    reward = f"reward {metrics['scores']:.3f}{_by_role(metrics)}" if "scores" in metrics else "no reward"
    return [reward, f"length {metrics['val/sequence_lengths']:.0f}"]


def _demonstration_summary(metrics: dict[str, float]) -> list[str]:
    if "batch/rows" not in metrics:
        return []
    accuracy = [f"accuracy {metrics['rewards/accuracy']:.3f}"] if "rewards/accuracy" in metrics else []
    return [f"loss {metrics['loss/total_avg']:.4f}", *accuracy]


def _by_role(metrics: dict[str, float], prefix: str = "") -> str:
    """Lists each role's reward, since in a zero-sum game the mean says nothing."""
    rewards = []
    for name, value in metrics.items():
        if match := re.fullmatch(f"{prefix}roles/(.+)/scores", name):
            rewards.append(f"{match[1]} {value:.3f}")
    return f" ({', '.join(rewards)})" if rewards else ""
