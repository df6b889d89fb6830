"""Spreads a model over the learners with OLMo-core's parallelism."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from olmo_core.distributed import parallel
from olmo_core.distributed.parallel import MeshDimName, get_dp_model_mesh, get_dp_process_group, get_tp_mesh
from olmo_core.distributed.utils import get_world_size
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import FSDPModule

from open_rl.devices.device import default_device
from open_rl.learner.settings import LearnerSettings
from open_rl.model.divided_experts import EXPERTS
from open_rl.model.interface import TreeModel
from open_rl.processes.ranks import COLLECTIVE_TIMEOUT


@dataclass
class Parallelism:
    """The learners' device mesh, and how a model is laid out on it."""

    settings: LearnerSettings
    mesh: Any = None
    """None with a single learner."""
    row_mesh: Any = None
    """With sequence parallelism, the same learners by their rows and their stretch of those."""
    expert_mesh: Any = None
    """With expert parallelism, the same learners by their replica, their shard of some experts, and those experts."""

    @classmethod
    def build(cls, settings: LearnerSettings) -> "Parallelism":
        if get_world_size() == 1:
            return cls(settings)
        replicas, shards = settings.replicas_and_shards
        sizes = {MeshDimName.dp: shards}
        if replicas > 1:
            sizes = {MeshDimName.dp_replicate: replicas, MeshDimName.dp_shard: shards}
        if settings.tensor_parallel_degree > 1:
            sizes[MeshDimName.tp] = settings.tensor_parallel_degree
        # OLMo-core's builder allows one mesh a process, and each `fit` under torchrun needs its own.
        mesh = _make_mesh(tuple(sizes.values()), tuple(sizes))
        parallel._WORLD_MESH = mesh  # Where its callbacks look for it.
        built = cls(settings, mesh)
        if (stretches := settings.sequence_parallel_size) > 1:
            shape = (replicas * shards // stretches, stretches, settings.tensor_parallel_degree)
            built.row_mesh = _make_mesh(shape, ("rows", "stretch", "tp"))
        if (degree := settings.expert_parallel_degree) > 1:
            # Neighbouring ranks divide the experts, so that tokens travel within a node.
            of_experts = {"replicas": replicas} if replicas > 1 else {}
            of_experts |= {"shards": shards // degree, EXPERTS: degree}
            built.expert_mesh = _make_mesh(tuple(of_experts.values()), tuple(of_experts))
        return built

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        """The ranks that get different rows."""
        if self.row_mesh is not None:
            return self.row_mesh.get_group("rows")
        return None if self.mesh is None else _with_our_timeout(get_dp_process_group(self.mesh))

    def apply(self, model: TreeModel) -> None:
        """Splits, compiles, checkpoints and shards a model that is still on the meta device."""
        settings = self.settings
        if settings.tensor_parallel_degree > 1:
            model.split_layers(get_tp_mesh(self.mesh))
        model.compile_blocks(bool(settings.compile_model))
        model.checkpoint_blocks(settings.gradient_checkpointing, settings.activation_memory_budget)
        if self.expert_mesh is not None:
            model.divide_experts(self.expert_mesh)
        if self.mesh is not None:
            model.shard(get_dp_model_mesh(self.mesh))
        if self.row_mesh is not None:
            model.sequence_group = self.row_mesh.get_group("stretch")


def _make_mesh(shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    mesh = init_device_mesh(default_device().type, shape, mesh_dim_names=names)
    for group in mesh.get_all_groups():
        _with_our_timeout(group)
    return mesh


def _with_our_timeout(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Torch gives a mesh's groups only minutes, and their ranks may wait longer for the first one's export."""
    if dist.get_backend(group) != "fake":
        _set_pg_timeout(COLLECTIVE_TIMEOUT, group)
    return group


def reduce_across_replicas(model: nn.Module | None, enabled: bool) -> None:
    """Whether HSDP's next backward pass all-reduces. Until one does, each replica adds up its own gradients."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)


def average_gradients(parameters: list[nn.Parameter]) -> None:
    """Does for an adapter or a vision tower, which every rank holds whole, what FSDP does for a model."""
    for parameter in parameters:
        if parameter.grad is None:  # This rank's rows had no picture.
            parameter.grad = torch.zeros_like(parameter)
    if get_world_size() == 1:
        return
    gradients = [cast(torch.Tensor, parameter.grad) for parameter in parameters]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    flat /= get_world_size()
    for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient))
