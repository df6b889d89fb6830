"""Sequence parallelism (Ulysses): each rank of a group holds one stretch of a row.

Only attention needs the whole row. For it the ranks trade their stretch of all heads for all of some heads, so the
tree's own layout runs unchanged.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from olmo_core.distributed.parallel.context_parallel import all_to_all_single_cp2hp, all_to_all_single_hp2cp
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.model.interface import Layout, TreeModel
from open_rl.model.rows import Row, TargetSummary, TrunkUse
from open_rl.model.vision import VisionTower
from open_rl.types import Datum


class SplitLayout:
    """This rank's stretch of a layout. The row is padded so that all stretches are equally long."""

    def __init__(self, whole: Layout, group: dist.ProcessGroup) -> None:
        self._whole = whole
        self._group = group
        size = math.ceil(len(whole.tokens) / group.size())
        self._padding = size * group.size() - len(whole.tokens)
        self.own = slice(size * group.rank(), size * (group.rank() + 1))
        self.tokens = F.pad(whole.tokens, (0, self._padding))[self.own]
        self.positions = F.pad(whole.positions, (0, self._padding))[self.own]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        ranks = self._group.size()
        heads = q.shape[1]
        # Each rank needs whole key-value heads. Too few are repeated, and if they still do not divide, padded.
        copies = math.gcd(heads // k.shape[1], ranks // math.gcd(k.shape[1], ranks))
        if copies > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        if missing := -k.shape[1] % ranks:
            q, k, v = (F.pad(x, (0, 0, 0, missing * x.shape[1] // k.shape[1])) for x in (q, k, v))
        length = len(self._whole.tokens)
        q, k, v = (all_to_all_single_cp2hp(x.contiguous()[None], self._group)[0, :length] for x in (q, k, v))
        attended = F.pad(self._whole.attend(layer, q, k, v, scale, window), (0, 0, 0, 0, 0, self._padding))
        return all_to_all_single_hp2cp(attended.contiguous()[None], self._group)[0, :, :heads]


class SplitRow(Row):
    """A row that several ranks split between them.

    Each rank predicts from its own tokens, and gets all results, so that any loss sees the whole row.
    The gradient reaches only a rank's own results. The ranks' gradients therefore add up to the row's.
    """

    def __init__(
        self,
        data: Sequence[Datum],
        device: torch.device,
        group: dist.ProcessGroup,
        trunk: TrunkUse | None = None,
        tower: VisionTower | None = None,
    ) -> None:
        self._group = group
        self._device = device
        super().__init__(data, device, trunk, tower)

    def logprobs(self, model: TreeModel, temperature: float | Tensor) -> Tensor:
        return self._of_all_ranks(super().logprobs(model, self._own_temperature(temperature)))

    def logprobs_and_entropy(self, model: TreeModel, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropy = super().logprobs_and_entropy(model, self._own_temperature(temperature))
        return self._of_all_ranks(logprobs), self._of_all_ranks(entropy)

    def summarise(self, model: TreeModel, temperature: float | Tensor, summary: TargetSummary) -> Tensor:
        return self._of_all_ranks(super().summarise(model, self._own_temperature(temperature), summary))

    def values(self, critic: TreeModel) -> Tensor:
        return self._of_all_ranks(super().values(critic))

    def _own_share(self, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Narrows the layout to this rank's stretch, and returns its predictors and the indices of their targets."""
        self.layout = layout = SplitLayout(self.layout, self._group)
        self._first_token += layout.own.start
        self.own_length = len(range(len(self))[layout.own])
        places = np.flatnonzero((layout.own.start <= predictors) & (predictors < layout.own.stop))
        self._count = len(predictors)
        # A rank without a target must still run the backward pass, so each has a spare one, placed after the last.
        self._places = upload(np.append(places, self._count), self._device)
        return np.append(predictors[places] - layout.own.start, 0), np.append(places, 0)

    def _own_temperature(self, temperature: float | Tensor) -> float | Tensor:
        return F.pad(temperature, (0, 1), value=1)[self._places] if isinstance(temperature, Tensor) else temperature

    def _of_all_ranks(self, values: Tensor) -> Tensor:
        """Returns the values of all the row's targets, given this rank's. Only those keep their gradient."""
        own = values.new_zeros(self._count + 1, *values.shape[1:]).index_copy(0, self._places, values)[:-1]
        total = own.detach().clone()
        dist.all_reduce(total, group=self._group)
        return own + (total - own.detach())
