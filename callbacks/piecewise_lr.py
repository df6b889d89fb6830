"""A learning rate that changes at given steps."""

from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.base import RunCallback


@dataclass
class PiecewiseLR(RunCallback):
    priority: ClassVar[int] = 11  # Before the checkpointer.

    points: list[list[float]]
    """(step, rate) pairs. Each rate holds from its step on; before the first, the run's own schedule does."""

    def __post_init__(self) -> None:
        if not self.points or any(len(point) != 2 or min(point) < 0 for point in self.points):
            raise ValueError("points must be (step, rate) pairs of numbers from 0 up, like [[1, 1e-5], [100, 1e-6]].")
        steps = [step for step, _ in self.points]
        if steps != sorted(set(steps)):
            raise ValueError("the steps of points must rise.")

    def pre_step(self, batch: dict[str, Any]) -> None:
        rates = [rate for step, rate in self.points if step <= self.step]
        self.rl.train_module.set_lr(rates[-1] if rates else None)

    def post_train_batch(self) -> None:
        """Releases the rate. A held one would be saved, and outlive this callback on a resume without it."""
        self.rl.train_module.set_lr(None)
