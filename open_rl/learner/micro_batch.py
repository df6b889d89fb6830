"""One forward pass' worth of data on the device, as a loss sees it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.model.interface import TreeModel
from open_rl.model.rows import Row, TrunkUse
from open_rl.model.split_rows import SplitRow
from open_rl.types import Datum

_FILLER = Datum.of([0], [0])


class MicroBatch:
    """The data of one row. Every tensor has an entry for each target, datum after datum.

    FSDP needs every rank in every pass, so a rank without data gets a filler: one target, whose inputs are all zero.
    """

    def __init__(self, data: list[Datum], model: TreeModel, trunk: TrunkUse | None = None) -> None:
        self.data = data
        self._model = model
        group = model.sequence_group
        filled = data or [_FILLER]
        self._row = SplitRow(filled, model.device, group, trunk) if group else Row(filled, model.device, trunk)
        self.lengths = [len(datum.targets) for datum in filled]
        self._uploaded: dict[str, Tensor] = {}

    @property
    def packed_tokens(self) -> int:
        """How many tokens are computed, counting a shared prefix once."""
        return len(self._row) if self.data else 0

    def counting_experts(self) -> contextlib.AbstractContextManager:
        load = self._model.expert_load
        return load.counting(self._row.own_length if self.data else 0) if load else contextlib.nullcontext()

    def __contains__(self, name: str) -> bool:
        return any(name in datum.inputs for datum in self.data)

    def __getitem__(self, name: str) -> Tensor:
        """Returns one of the data's inputs. Floats are float32."""
        if name not in self._uploaded:
            values = np.concatenate([datum.per_target(name) for datum in self.data] or [np.zeros(1)])
            if values.dtype.kind == "f":
                values = values.astype(np.float32, copy=False)
            self._uploaded[name] = upload(values, self._model.device)
        return self._uploaded[name]

    def episode_numbers(self) -> Tensor:
        """Returns each target's episode, numbered from 0 within this micro-batch."""
        numbers: dict[int, int] = {}
        of_data = [numbers.setdefault(datum.episode, len(numbers)) for datum in self.data or [_FILLER]]
        return upload(np.repeat(of_data, self.lengths), self._model.device)

    def logprobs(self) -> Tensor:
        """Runs the model. So do the next two, and a loss calls only one of the three.

        The logits are divided by the input `temperature`, if the data have it.
        """
        return self._row.logprobs(self._model, self._temperature())

    def logprobs_and_entropy(self) -> tuple[Tensor, Tensor]:
        return self._row.logprobs_and_entropy(self._model, self._temperature())

    def values(self) -> Tensor:
        return self._row.values(self._model)

    def run_blocks(self) -> None:
        """Runs the model without its output layer."""
        self._model(self._row.layout, lambda hidden, output_layer: None)

    def weighted_sum(self, values: Tensor, weights: str = "weights") -> Tensor:
        """Returns the sum of `values` times an input. A target of weight 0 adds nothing, even if its value is NaN."""
        return (torch.where(self[weights] != 0, values, 0) * self[weights]).sum()

    def _temperature(self) -> float | Tensor:
        if "temperature" not in self:
            return 1.0
        distinct = np.unique(np.concatenate([datum.inputs["temperature"].ravel() for datum in self.data]))
        return float(distinct[0]) if len(distinct) == 1 else self["temperature"]


@dataclass
class Losses:
    """What a loss makes of a micro-batch. It must give the same names, in the same order, for every one."""

    per_target: Tensor
    """The learner multiplies these by the input `weights`, and takes the gradient of the sum."""
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Single numbers, to be added up over all micro-batches."""
    maxima: dict[str, Tensor] = field(default_factory=dict)
    """Single numbers, of which the largest is kept."""
    reported: Tensor | None = None
    """A value for each target, such as its log-prob, to be handed back by datum."""


Loss = Callable[[MicroBatch], Losses]
