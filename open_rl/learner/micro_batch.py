"""One forward pass' worth of data on the device, as a loss sees it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.learner.sampling_masks import SamplingMasks, is_truncated
from open_rl.model.interface import TreeModel
from open_rl.model.rows import Row, TrunkUse
from open_rl.model.split_rows import SplitRow
from open_rl.model.truncation import as_sampling_mask, list_kept
from open_rl.types import Datum

_FILLER = Datum.of([0], [0])


class Reading(NamedTuple):
    """What the model makes of a micro-batch's targets."""

    logprobs: Tensor
    """Among the tokens that the sampler kept."""
    entropy: Tensor | None
    """Over the whole vocabulary."""
    log_kept_mass: Tensor
    """The log of the probability of all kept tokens together. It is 0 without a sampling mask."""
    others: dict[str, Tensor]
    """The log-probs (targets, k) over the whole vocabulary of further tokens, by the input that holds their ids."""


class MicroBatch:
    """The data of one row. Every tensor has an entry for each target, datum after datum.

    FSDP needs every rank in every pass, so a rank without data gets a filler: one target, whose inputs are all zero.
    """

    def __init__(self, data: list[Datum], model: TreeModel, trunk: TrunkUse | None = None) -> None:
        self.data = data
        self._model = model
        group = model.sequence_group
        self._data_or_filler = data or [_FILLER]
        if group:
            self._row: Row = SplitRow(self._data_or_filler, model.device, group, trunk, model.vision)
        else:
            self._row = Row(self._data_or_filler, model.device, trunk, model.vision)
        self.lengths = [len(datum.targets) for datum in self._data_or_filler]
        self._uploaded: dict[str, Tensor] = {}

    @property
    def packed_tokens(self) -> int:
        """How many tokens are computed, counting a shared prefix once."""
        return len(self._row) if self.data else 0

    @contextlib.contextmanager
    def counting_experts(self) -> Iterator[None]:
        """Has the forward passes within it count towards the metrics of experts and routers."""
        with contextlib.ExitStack() as stack:
            if load := self._model.expert_load:
                stack.enter_context(load.counting(self._row.own_length if self.data else 0))
            if routers := self._model.routers:
                stack.enter_context(routers.counting())
            yield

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

    @functools.cached_property
    def episode_numbers(self) -> Tensor:
        """Each target's episode, numbered from 0 within this micro-batch."""
        numbers: dict[int, int] = {}
        for datum in self._data_or_filler:
            numbers.setdefault(datum.episode, len(numbers))
        of_data = [numbers[datum.episode] for datum in self._data_or_filler]
        return upload(np.repeat(of_data, self.lengths), self._model.device)

    def read(self, with_entropy: bool = False, others: Sequence[str] = ()) -> Reading:
        """Runs the model, and returns the targets' log-probs.

        `logprobs`, `likeliest`, `sampling_masks` and `values` run it too, and a loss calls only one of the five.
        The logits are divided by the input `temperature`, if the data have it. `others` names inputs that hold ids.
        """
        if others or any(map(is_truncated, self.data)):
            return self._read_whole_vocabulary(with_entropy, others)
        if with_entropy:
            logprobs, entropy = self._row.logprobs_and_entropy(self._model, self._temperature())
        else:
            logprobs, entropy = self._row.logprobs(self._model, self._temperature()), None
        return Reading(logprobs, entropy, torch.zeros_like(logprobs), {})

    def logprobs(self) -> Tensor:
        return self.read().logprobs

    def likeliest(self, count: int, among: int) -> Tensor:
        """Returns (targets, 2 x count): the likeliest ids below `among`, as floats, and then their log-probs."""

        def summary(logprobs: Tensor, indices: np.ndarray) -> Tensor:
            largest = logprobs[:, :among].topk(count)
            return torch.cat([largest.indices.float(), largest.values], dim=1)

        return self._row.summarise(self._model, self._temperature(), summary)

    def sampling_masks(self) -> list[Tensor]:
        """Returns each datum's `sampling_mask`, filled in from this model's logits where the sampler gave none."""
        masks = SamplingMasks(self._data_or_filler)

        def summary(logprobs: Tensor, indices: np.ndarray) -> Tensor:
            return list_kept(masks.kept(logprobs, indices).float())

        listed = self._row.summarise(self._model, self._temperature(), summary).cpu()
        return [torch.from_numpy(as_sampling_mask(own.numpy())) for own in listed.split(self.lengths)]

    def values(self) -> Tensor:
        return self._row.values(self._model)

    def run_blocks(self) -> None:
        """Runs the model without its output layer."""
        self._row.run(self._model, lambda hidden, output_layer: None)

    def weighted_sum(self, values: Tensor, weights: str = "weights") -> Tensor:
        """Returns the sum of `values` times an input. A target of weight 0 adds nothing, even if its value is NaN."""
        return (torch.where(self[weights] != 0, values, 0) * self[weights]).sum()

    def _read_whole_vocabulary(self, with_entropy: bool, others: Sequence[str]) -> Reading:
        masks = SamplingMasks(self.data) if any(map(is_truncated, self.data)) else None
        asked = [np.concatenate([datum.targets for datum in self.data])[:, None]]
        asked += [np.concatenate([datum.inputs[name] for datum in self.data]) for name in others]
        ids = np.concatenate(asked, axis=1, dtype=np.int64)

        def summary(logprobs: Tensor, indices: np.ndarray) -> Tensor:
            log_mass = entropy = logprobs.new_zeros(len(logprobs))
            if masks:
                log_mass = torch.where(masks.kept(logprobs, indices), logprobs, -torch.inf).logsumexp(dim=-1)
            if with_entropy:
                entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
            chosen = logprobs.gather(1, upload(ids[indices], logprobs.device))
            return torch.cat([log_mass[:, None], entropy[:, None], chosen], dim=1)

        columns = self._row.summarise(self._model, self._temperature(), summary)
        widths = [1, 1] + [each.shape[1] for each in asked]
        log_mass, entropy, of_targets, *of_others = columns.split(widths, dim=1)
        return Reading(
            logprobs=(of_targets - log_mass)[:, 0],
            entropy=entropy[:, 0] if with_entropy else None,
            log_kept_mass=log_mass[:, 0],
            others=dict(zip(others, of_others, strict=True)),
        )

    def _temperature(self) -> float | Tensor:
        if "temperature" not in self:
            return 1.0
        distinct = np.unique(np.concatenate([datum.inputs["temperature"].ravel() for datum in self.data]))
        return float(distinct[0]) if len(distinct) == 1 else self["temperature"]


@dataclass
class Losses:
    """What a loss makes of a micro-batch."""

    per_target: Tensor
    """The learner multiplies these by the input `weights`, and takes the gradient of the sum."""
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Single numbers, to be added up over all micro-batches."""
    maxima: dict[str, Tensor] = field(default_factory=dict)
    """Single numbers, of which the largest is kept."""
    reported: Tensor | None = None
    """A value for each target, such as its log-prob, to be handed back by datum."""


Loss = Callable[[MicroBatch], Losses]
Read = Callable[[MicroBatch], Tensor | list[Tensor]]
"""Returns something for each target of a micro-batch, or a list with a tensor for each of its data."""
