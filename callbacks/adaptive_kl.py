"""Steers the KL weight so that the KL to the reference stays near a target (Ziegler et al., 2019)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl import InputError
from open_rl.callbacks.base import RunCallback

_LARGEST_ERROR = 0.2


@dataclass
class AdaptiveKL(RunCallback):
    """Scales the KL weight after each step. It starts at the setting `beta`, and is logged as `beta`."""

    priority: ClassVar[int] = 11  # Before the checkpointer.

    target: float
    """The wanted value of `objective/kl_avg`, the mean KL of one token."""
    gain: float = 0.5
    """After a step the weight changes by this times the KL's relative error, which counts up to 20%."""

    _factor: float = 1.0

    def __post_init__(self) -> None:
        if self.target <= 0 or not 0 < self.gain < 1 / _LARGEST_ERROR:
            raise ValueError(f"target must be above 0, and gain between 0 and {1 / _LARGEST_ERROR:g}.")

    def post_attach(self) -> None:
        self._factor = 1.0
        if not self.rl.settings["beta"]:
            raise InputError("AdaptiveKL scales beta, which is 0. Set beta to the weight to start from.")

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._factor}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._factor = state_dict["factor"]

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.rl.train_module.set_beta(self._factor * self.rl.settings["beta"])

    def post_train_batch(self) -> None:
        self.rl.train_module.set_beta(None)  # A held weight would outlive this callback on a resume without it.
        kl = self.trainer.get_metric("objective/kl_avg")
        if kl is not None and kl.isfinite():  # A step that trains on nothing has none.
            error = kl.item() / self.target - 1
            self._factor *= 1 + self.gain * max(-_LARGEST_ERROR, min(_LARGEST_ERROR, error))
