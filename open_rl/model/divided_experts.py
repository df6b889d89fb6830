"""Expert parallelism: each rank of a group computes some of the experts, and tokens travel to them and back.

FSDP alone gathers all of a block's experts on every rank, and they are nearly all of a large mixture's weights. The
products are still transformers' own. Its exchange of tokens is too recent for the version that vLLM needs.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

EXPERTS = "experts"
"""The last dimension of the mesh. Along the others, FSDP shards and replicates a rank's experts."""


def shardable_dimension(shape: tuple[int, ...], shards: int) -> int | None:
    """Returns a dimension of a stack of experts that FSDP can shard evenly. The first is divided already."""
    return next((dimension for dimension in (1, 2) if shape[dimension] % shards == 0), None)


def divide(experts: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
    """Leaves this rank only its own experts, and has FSDP shard those over the mesh's other dimensions."""
    for name, stack in list(experts.named_parameters()):
        own = distribute_tensor(stack.detach(), mesh[EXPERTS], [Shard(0)], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(own, stack.requires_grad))
    others = mesh[tuple(name for name in mesh.mesh_dim_names or () if name != EXPERTS)]

    def placement(stack: nn.Parameter) -> Shard:
        return Shard(cast(int, shardable_dimension(stack.shape, others.size(-1))))

    fully_shard(experts, mesh=others, mp_policy=policy, shard_placement_fn=placement)
    vars(experts)["expert_group"] = mesh.get_group(EXPERTS)


def own_stacks(experts: nn.Module, group: dist.ProcessGroup) -> dict[str, Tensor]:
    """Returns the weights of this rank's experts, as plain tensors."""
    stacks = {name: cast(DTensor, stack).to_local() for name, stack in experts.named_parameters()}
    for stack in stacks.values():
        if stack.requires_grad:
            # Gradients are averaged over all ranks. FSDP does that over the others, and this group's are added here.
            stack.register_hook(lambda gradient: gradient / group.size())
    return stacks


def run_on_owners(
    product: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, chosen: Tensor, experts: int, group: dist.ProcessGroup
) -> Tensor:
    """Sends each token to the ranks that own its experts, and returns the outputs: (tokens, experts per token, width).

    `product` gets the tokens that have arrived, and each one's expert among this rank's.
    """
    ranks = group.size()
    tokens, per_token = chosen.shape
    order = chosen.flatten().argsort(stable=True)
    sent = torch.bincount(chosen.flatten(), minlength=experts)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    to_rank, from_rank = torch.stack([sent, received]).view(2, ranks, -1).sum(-1).tolist()

    # Each copy is indexed once, or a CPU would add the gradients in the order in which its threads finish.
    copies = hidden[:, None].expand(-1, per_token, -1).flatten(0, 1)
    arrived = _Exchange.apply(copies[order], to_rank, from_rank, group)
    own = torch.arange(experts // ranks, device=chosen.device).repeat(ranks)
    own = own.repeat_interleave(received, output_size=sum(from_rank))
    # With one spare token, a rank that has got none still takes part in the backward pass.
    results = product(F.pad(arrived, (0, 0, 0, 1)), F.pad(own, (0, 1)))[:-1]
    return _Exchange.apply(results, from_rank, to_rank, group)[order.argsort()].view(tokens, per_token, -1)


class _Exchange(torch.autograd.Function):
    """Sends `to_rank[r]` rows to each rank r. Their gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_rank: list[int], from_rank: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (from_rank, to_rank, group)
        arrived = rows.new_empty(sum(from_rank), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), from_rank, to_rank, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None
