"""Mixtures of experts: how they are computed, and how evenly they are used.

Every token reaches all the experts that its router chooses. A limit on an expert's tokens would make a token's
log-prob depend on what else is in its row.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_world_size
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from open_rl.model.compiler import compiled, vary_length
from open_rl.model.divided_experts import own_stacks, run_on_owners

IMPLEMENTATION = "open_rl"


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's sum of its chosen experts' outputs, times their weights."""
    group = getattr(experts, "expert_group", None)
    is_autocast = torch.is_autocast_enabled(hidden.device.type)
    stacks = own_stacks(experts, group) if group else dict(experts.named_parameters(recurse=False))
    if is_autocast:
        # The grouped product ignores autocast, and computes in the type of the weights.
        dtype = torch.get_autocast_dtype(hidden.device.type)
        stacks = {name: stack.to(dtype) for name, stack in stacks.items()}
        hidden = hidden.to(dtype)
    own = _with_stacks(experts, stacks) if group or is_autocast else experts
    if group:
        outputs = run_on_owners(functools.partial(_one_expert_each, own), hidden, chosen, experts.num_experts, group)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)
    if getattr(experts, "is_compiled", False):
        return compiled(_grouped_product)(own, *(vary_length(each, 0) for each in (hidden, chosen, weights)))
    return _grouped_product(own, hidden, chosen, weights)


def _with_stacks(experts: nn.Module, stacks: dict[str, Tensor]) -> nn.Module:
    """Returns a shallow copy with these weights. FSDP's classes do not allow `copy.copy`."""
    other = object.__new__(type(experts))
    vars(other).update(vars(experts), **stacks, num_experts=len(stacks["down_proj"]))
    return other


def _one_expert_each(experts: nn.Module, hidden: Tensor, chosen: Tensor) -> Tensor:
    return grouped_mm_experts_forward(experts, hidden, chosen[:, None], hidden.new_ones(len(hidden), 1))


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
        """Counts only the first `tokens` of a row. The rest are padding."""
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
