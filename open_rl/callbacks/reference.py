from dataclasses import dataclass
from typing import ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.errors import InputError


@dataclass
class ReferenceCallback(RunCallback):
    """Moves the reference towards the policy. It runs before the checkpointer, which therefore saves the result."""

    priority: ClassVar[int] = 30

    ref_policy_update_freq: int | None = None
    alpha: float = 0.6

    def __post_init__(self) -> None:
        if not 0 < self.alpha <= 1:
            raise InputError("alpha must be above 0 and at most 1.")

    def post_train_batch(self) -> None:
        if self.is_due(self.ref_policy_update_freq):
            with self.rl.stopwatch.measure("training"):
                self.rl.train_module.move_reference(self.alpha)
