"""Mixtures of experts: how they are computed, and how evenly they are used.

Every token reaches all the experts that its router chooses. A limit on an expert's tokens would make a token's
log-prob depend on what else is in its row.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_world_size
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from open_rl.model.compiler import compiled, vary_length

IMPLEMENTATION = "open_rl"


def _run_experts(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    if torch.is_autocast_enabled(hidden.device.type):
        # The grouped product ignores autocast, and computes in the type of the weights.
        dtype = torch.get_autocast_dtype(hidden.device.type)
        stacks = {name: stack.to(dtype) for name, stack in experts.named_parameters(recurse=False)}
        experts = copy.copy(experts)
        vars(experts).update(stacks)
        hidden = hidden.to(dtype)
    if getattr(experts, "is_compiled", False):
        return compiled(_grouped_product)(experts, *(vary_length(each, 0) for each in (hidden, chosen, weights)))
    return _grouped_product(experts, hidden, chosen, weights)


def _grouped_product(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """transformers' grouped product, with a copy of each token for each of its experts.

    Left to index a token several times, it adds the gradients in the order in which a CPU's threads finish.
    """
    tokens, count = chosen.shape
    copies = hidden[:, None].expand(-1, count, -1).flatten(0, 1)
    outputs = grouped_mm_experts_forward(experts, copies, chosen.reshape(-1, 1), weights.reshape(-1, 1))
    return outputs.view(tokens, count, -1).sum(1)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _run_experts)


def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, torch loops over the experts, and the host waits for each one's number of tokens."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class ExpertLoad:
    """Counts the tokens that each expert of each layer gets."""

    def __init__(self, layers: list[nn.Module], experts: int) -> None:
        self.experts = experts
        self._layers = len(layers)
        self._counts: Tensor | None = None
        self._tokens: int | None = None
        for number, layer in enumerate(layers):
            layer.register_forward_pre_hook(functools.partial(self._count, number))

    @contextlib.contextmanager
    def counting(self, tokens: int) -> Iterator[None]:
        """Counts a row's first so many tokens. The rest are padding."""
        self._tokens = tokens
        try:
            yield
        finally:
            self._tokens = None

    def take_metrics(self) -> dict[str, float]:
        """Returns the load on all ranks since the last call. Every rank must call this."""
        counts, self._counts = self._counts, None
        if counts is None:
            return {}
        if get_world_size() > 1:
            dist.all_reduce(counts)
        busiest = counts.amax(1) / counts.float().mean(1)
        return {
            "experts/load_max": busiest.max().item(),
            "experts/load_avg": busiest.mean().item(),
            "experts/idle_share": (counts == 0).float().mean().item(),
        }

    def _count(self, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._tokens is None:
            return
        chosen = inputs[1][: self._tokens].flatten()
        if self._counts is None:
            self._counts = chosen.new_zeros(self._layers, self.experts)
        self._counts[layer].index_add_(0, chosen, torch.ones_like(chosen))
