"""A response length that changes at given steps."""

from dataclasses import dataclass
from typing import ClassVar

from open_rl import InputError
from open_rl.callbacks.base import RunCallback


@dataclass
class LengthSchedule(RunCallback):
    """Sets the response length before each step's sampling.

    With `async_steps`, a length applies to the groups that begin at its step, which are trained on later.
    """

    priority: ClassVar[int] = 5  # After the checkpointer's last save of the step before.

    points: list[list[int]]
    """(step, length) pairs. Each length holds from its step on; before the first, `response_length` does."""
    task: str | None = None
    """Unset, the lengths hold for every task."""

    def __post_init__(self) -> None:
        if not self.points or any(len(point) != 2 or min(point) < 1 for point in self.points):
            raise ValueError("points must be (step, length) pairs of numbers from 1 up, like [[1, 512], [100, 2048]].")
        steps = [step for step, _ in self.points]
        if steps != sorted(set(steps)):
            raise ValueError("the steps of points must rise.")

    def post_attach(self) -> None:
        """Tries every length now, rather than failing at its step."""
        try:
            for _, length in self.points:
                self.rl.data_loader.set_sampling(self.task, response_length=length)
        except ValueError as error:
            raise InputError(f"LengthSchedule: {error}") from None
        self._release()

    def pre_load_batch(self) -> None:
        lengths = [length for step, length in self.points if step <= self.step + 1]
        self.rl.data_loader.set_sampling(self.task, response_length=lengths[-1] if lengths else None)

    def pre_step(self, batch: dict) -> None:
        self._release()

    def _release(self) -> None:
        """Releases the length. A held one would be saved, and outlive this callback on a resume without it."""
        self.rl.data_loader.set_sampling(self.task, response_length=None)
