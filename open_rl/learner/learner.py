"""The Learner: forward passes, gradients and updates of one model, on any number of ranks.

Its methods are collective: every rank calls them, in the same order. Only the first rank's `data` counts. That rank
packs them into rows and sends each rank its own, so the others may pass an empty list.

    learner = Learner(model, row_tokens=4096)
    data = [Datum.of(prompt, completion).with_inputs(weights=1 / len(completion))]
    learner.forward_backward(data, lambda batch: Losses(-batch.logprobs()))
    learner.optim_step(AdamParams(learning_rate=1e-5))
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_rank, get_world_size
from torch import Tensor, nn

from open_rl.errors import InputError
from open_rl.learner.micro_batch import Loss, MicroBatch, Read
from open_rl.learner.optimizer import AdamParams, Optimizer
from open_rl.learner.packer import CostModel, Packer
from open_rl.learner.parallelism import average_gradients, reduce_across_replicas
from open_rl.learner.trunk import find_trunk, micro_batches
from open_rl.model.interface import TreeModel
from open_rl.model.kernels.cpu_products import accumulating_in_place
from open_rl.model.lora import Adapter, applying
from open_rl.model.names import named_parameters
from open_rl.model.tree import sort_key
from open_rl.model.weights import hf_tensors, hf_weights
from open_rl.processes.ranks import gather, scatter
from open_rl.types import Datum, pictures_of

RowData = dict[int, Datum]
"""The data of one row, by their index in the call."""


@dataclass
class Output:
    """What `forward_backward` measured, over all ranks."""

    loss: float
    """The weighted sum."""
    metrics: dict[str, float]
    """The loss' own sums and maxima, and the load on any experts."""
    packed_tokens: int
    reported: list[np.ndarray] = field(default_factory=list)
    """On the first rank, what the loss has reported for each datum's targets, if anything."""


class StepResult(NamedTuple):
    """What `optim_step` did."""

    gradient_norm: float
    """Before clipping."""
    is_skipped: bool
    """Whether the gradient was not finite, and so changed nothing."""


class Learner:
    """Trains the model's weights, or those of an adapter on it. Several learners may share one frozen model.

    Where nothing requires a gradient, as in a KL reference, there is no optimizer, and only `forward` works.
    """

    optimizer: Optimizer
    replays_routing = False
    """Whether it uses the data's `routing`, which only the model that has sampled them should."""

    def __init__(
        self,
        model: TreeModel,
        row_tokens: int,
        dp_group: dist.ProcessGroup | None = None,
        adapter: Adapter | None = None,
        optimizer: type[Optimizer] = Optimizer,
    ) -> None:
        """`dp_group` holds the ranks that get different rows. The ranks that work on one row are neighbours."""
        self.model = model
        self.adapter = adapter
        self._trained_tower = model.vision if model.vision and model.vision.trained else None
        self._unsharded: dict[str, nn.Parameter] = {}
        """The trained parameters that FSDP does not manage, and that every rank holds whole."""
        if adapter:
            self._unsharded = adapter.parameters
        elif self._trained_tower:
            self._unsharded = self._trained_tower.trained
        self.parameters = ({} if adapter else named_parameters(model)) | self._unsharded
        """What is trained and saved."""
        self.dp_group = dp_group
        ranks = get_world_size(dp_group)
        # One rank has nobody to wait for, and rows of equal length keep its memory lowest.
        self.packer = Packer(row_tokens, ranks, CostModel.of(model.hf_config) if ranks > 1 else CostModel())
        self._ranks_per_row = get_world_size() // ranks
        self._averaged_ranks = ranks * (model.sequence_group.size() if model.sequence_group else 1)
        """Gradients are averaged over this many ranks. Losses are multiplied by it, which makes that a sum."""
        if any(parameter.requires_grad for parameter in self.parameters.values()):
            self.optimizer = optimizer(self.parameters)

    @torch.no_grad()
    def forward(self, data: Sequence[Datum], read: Read = MicroBatch.logprobs) -> list[np.ndarray]:
        """Returns, on the first rank, what `read` gives for each datum's targets. The other ranks get an empty list."""
        on_device: dict[int, Tensor] = {}
        share = self._scatter_rows(data)
        with applying(self.adapter, self.model):
            for row, batch in share.with_batches(self.model):
                found = read(batch)
                by_datum = found.split(batch.lengths) if isinstance(found, Tensor) else found
                on_device.update(zip(row, by_datum, strict=False))  # A filler has no datum.
        self.model.reshard_all()
        return self._gather_by_datum(on_device)

    def forward_backward(self, data: Sequence[Datum], loss: Loss, whole_episodes: bool = False) -> Output:
        """Adds the gradient of the sum of losses times the input `weights`. To average, put the divisor in those.

        No split into rows or ranks changes the result, and neither does a split of the data over several calls.
        `whole_episodes` keeps each episode's data in one row, however long that gets, for a loss that compares them.
        """
        totals = _Totals()
        share = self._scatter_rows(data, needed="weights", whole_episodes=whole_episodes)
        rows = share.rows
        reported: dict[int, Tensor] = {}
        with applying(self.adapter, self.model):
            for number, (row, batch) in enumerate(share.with_batches(self.model), 1):
                reduce_across_replicas(self.model, enabled=number == len(rows))
                with batch.counting_experts():
                    losses = loss(batch)
                weighted = batch.weighted_sum(losses.per_target)
                with accumulating_in_place():
                    (weighted * self._averaged_ranks).backward()
                if self._trained_tower:
                    later_data = (datum for later in rows[number:] for datum in later.values())
                    self._trained_tower.backward(still_needed=pictures_of(later_data))
                totals.add(weighted, losses.sums, losses.maxima, batch.packed_tokens)
                if losses.reported is not None:
                    reported.update(zip(row, losses.reported.detach().split(batch.lengths), strict=False))
        output = totals.over_ranks(self.dp_group)
        if self.model.expert_load:
            output.metrics |= self.model.expert_load.take_metrics()
        if self.model.routers and self.replays_routing:
            output.metrics |= self.model.routers.take_metrics(self.model.device)
        if rows and self._unsharded:
            average_gradients(list(self._unsharded.values()))
        if rows and losses.reported is not None:
            output.reported = self._gather_by_datum(reported)
        return output

    def gradient_norm(self) -> float:
        return self.optimizer.gradient_norm().item()

    def optim_step(self, adam: AdamParams, gradient_norm: float | None = None) -> StepResult:
        """Takes one update from the gradient so far, and clears that. Pass `gradient_norm` if it is known already."""
        if gradient_norm is None:
            gradient_norm = self.gradient_norm()
        is_finite = math.isfinite(gradient_norm)
        if is_finite:
            self.optimizer.step(adam, gradient_norm)
        if self._trained_tower:
            self._trained_tower.note_an_update()
        self.zero_grads()
        return StepResult(gradient_norm, is_skipped=not is_finite)

    def zero_grads(self) -> None:
        self.optimizer.adamw.zero_grad(set_to_none=True)

    def weights(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """Yields each weight whole, as Hugging Face names and stores it. Every rank must go through all of them.

        An adapter is merged into them.
        """
        if self.adapter is None:
            return hf_tensors(self.parameters.items(), self.model.hf_config.model_type, dtype)
        merged = self.adapter.merge_into(hf_weights(self.model), self.model.hf_config)
        return ((name, weight.to(dtype)) for name, weight in merged)

    def state_dict(self, with_optimizer: bool = True) -> dict[str, Any]:
        """Returns this rank's live tensors, so that loading into them is all that a resume needs."""
        state: dict[str, Any] = {"model": {name: value.detach() for name, value in self.parameters.items()}}
        if with_optimizer:
            state["optim"] = self.optimizer.state_dict()
        return state

    def _gather_by_datum(self, on_device: dict[int, Tensor]) -> list[np.ndarray]:
        """Gathers the ranks' results on the first rank, in the order of the data. They are keyed by datum index."""
        own = {}
        if get_rank() % self._ranks_per_row == 0:  # The other ranks of a row have the same results.
            own = {index: values.cpu().numpy() for index, values in on_device.items()}
        found: dict[int, np.ndarray] = {}
        for of_rank in gather(own):
            found |= of_rank
        return [found[index] for index in range(len(found))]

    def _scatter_rows(self, data: Sequence[Datum], needed: str | None = None, whole_episodes: bool = False) -> "_Share":
        """Checks and packs the data on the first rank, and returns this rank's rows. `needed` names an input."""

        def deal() -> list[_Share]:
            for index, datum in enumerate(data):
                check_datum(datum, index, self.model.vocab_size, needed)
            sent = data if self.replays_routing else [_without_routing(datum) for datum in data]
            by_rank = shares_by_rank(sent, self.packer, self._ranks_per_row, whole_episodes)
            if self._trained_tower:
                # A picture's activations are kept until its last row, so its rows must follow one another.
                by_rank = [sorted(rows, key=_first_sort_key) for rows in by_rank]
            trunk = find_trunk(data, len(by_rank[0]), self.model)
            return [_Share(rows, trunk) for rows in by_rank]

        return scatter(deal)


class _Share(NamedTuple):
    """What a rank computes."""

    rows: list[RowData]
    trunk: np.ndarray | None

    def with_batches(self, model: TreeModel) -> Iterator[tuple[RowData, MicroBatch]]:
        batches = micro_batches([list(row.values()) for row in self.rows], model, self.trunk)
        return zip(self.rows, batches, strict=True)


def _without_routing(datum: Datum) -> Datum:
    return datum if datum.routing is None else replace(datum, routing=None)


def _first_sort_key(row: RowData) -> bytes:
    """Returns the key that sorts rows back into the dictionary order in which the packer cut them."""
    return min((sort_key(datum.tokens) for datum in row.values()), default=b"")


def shares_by_rank(
    data: Sequence[Datum], packer: Packer, ranks_per_row: int = 1, whole_episodes: bool = False
) -> list[list[RowData]]:
    """Returns each rank's rows."""
    shares = []
    episodes = [datum.episode for datum in data] if whole_episodes else None
    for rows in packer.deal([datum.tokens for datum in data], episodes):
        share = [{index: data[index] for index in members} for members in rows]
        shares += [share] * ranks_per_row
    return shares


def check_datum(datum: Datum, index: int, vocab_size: int, needed: str | None) -> None:
    """Refuses ids and positions that are out of range. On a GPU, they would end the process without saying why."""
    limits = {"tokens": vocab_size, "targets": vocab_size, "positions": len(datum.tokens)}
    for name, limit in limits.items():
        values = getattr(datum, name)
        if name == "tokens" and datum.pictures:
            values = values.clip(min=0)  # A picture's tokens are negative.
        if values.dtype.kind not in "iu" or not len(values) or values.min() < 0 or values.max() >= limit:
            raise InputError(f"The {name} of datum {index} must be integers from 0 to {limit - 1}.")
    if needed and needed not in datum.inputs:
        raise InputError(f"Datum {index} lacks the input {needed}. Add it with `with_inputs({needed}=...)`.")


class _Totals:
    """Keeps the micro-batches' numbers on the device, so that the host waits for them once and not in each row."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._names: list[tuple[str, str]] = []
        """Each value's kind, which is loss, sum or max, and its name."""
        self._packed_tokens = 0

    def add(self, loss: Tensor, sums: dict[str, Tensor], maxima: dict[str, Tensor], packed_tokens: int) -> None:
        self._names += [("loss", ""), *(("sum", name) for name in sums), *(("max", name) for name in maxima)]
        self._values.append(torch.stack([each.detach().float() for each in (loss, *sums.values(), *maxima.values())]))
        self._packed_tokens += packed_tokens

    def over_ranks(self, group: dist.ProcessGroup | None) -> Output:
        if not self._values:  # Then no rank had any.
            return Output(0.0, {}, 0)
        shares = all_gather_object((self._names, torch.cat(self._values).tolist(), self._packed_tokens), group)
        by_name = defaultdict(list)
        packed_tokens = 0
        for names, values, tokens in shares:
            packed_tokens += tokens
            for kind_and_name, value in zip(names, values, strict=True):
                by_name[kind_and_name].append(value)
        loss = float(np.sum(by_name.pop(("loss", ""))))
        metrics = {}
        for (kind, name), values in by_name.items():
            metrics[name] = float(np.max(values) if kind == "max" else np.sum(values))
        return Output(loss, metrics, packed_tokens)
