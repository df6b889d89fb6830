"""Samples more often the prompts that the model sometimes solves and sometimes does not."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from open_rl.callbacks.base import RunCallback


@dataclass
class Curriculum(RunCallback):
    """Gives a row of pass rate p the weight 4p(1 - p), since a group that is all right or all wrong teaches nothing.

    A row keeps the full weight until it has been sampled, so this acts from the second pass over the data.
    """

    min_weight: float = 0.1
    """Even the easiest and the hardest rows come this often, since the model changes."""
    memory: float = 0.5
    """The share of a row's pass rate that comes from its earlier groups."""

    _pass_rates: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 <= self.min_weight <= 1 and 0 <= self.memory < 1):
            raise ValueError("min_weight must be from 0 to 1, and memory at least 0 and below 1.")

    def post_attach(self) -> None:
        self._pass_rates = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "data": self.rl.data_loader.prompts.fingerprint,
            "rows": np.fromiter(self._pass_rates, np.int64),  # The state is copied at each step, and arrays copy fast.
            "pass_rates": np.fromiter(self._pass_rates.values(), np.float64),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["data"] == self.rl.data_loader.prompts.fingerprint:  # A new stage may have other rows.
            self._pass_rates = dict(zip(state_dict["rows"].tolist(), state_dict["pass_rates"].tolist(), strict=True))

    def pre_step(self, batch: dict[str, Any]) -> None:
        if not self.is_leader:
            return
        weights = {}
        for group in batch["groups"]:
            passed = [sample.score.correct for sample in group.samples if sample.score.reward is not None]
            if passed:
                row = group.prompt.row
                earlier = self._pass_rates.get(row, fmean(passed))
                rate = self._pass_rates[row] = self.memory * earlier + (1 - self.memory) * fmean(passed)
                weights[row] = max(self.min_weight, 4 * rate * (1 - rate))
        self.rl.data_loader.set_prompt_weights(weights)
        if weights:
            self.record({"curriculum/batch_weight": fmean(weights.values())})
