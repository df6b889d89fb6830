"""Spreads a model over the learners with OLMo-core's parallelism, and gathers it again for sampling."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import (
    DataParallelConfig,
    DataParallelType,
    TensorParallelConfig,
    build_world_mesh,
    get_dp_model_mesh,
    get_dp_process_group,
    get_tp_mesh,
    get_world_mesh,
)
from olmo_core.distributed.utils import get_full_tensor, get_world_size
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode as Checkpointing
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Replicate

from open_rl.model.architecture import build_transformer
from open_rl.model.settings import LearnerSettings
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import named_parameters


@dataclass
class Parallelism:
    settings: LearnerSettings
    mesh: Any = None
    """None with a single learner."""

    @classmethod
    def build(cls, settings: LearnerSettings) -> "Parallelism":
        if get_world_size() == 1:
            return cls(settings)
        replicas, shards = settings.replicas_and_shards
        dp = DataParallelConfig(name=DataParallelType.fsdp)
        if replicas > 1:
            dp = DataParallelConfig(name=DataParallelType.hsdp, num_replicas=replicas, shard_degree=shards)
        tp = (
            TensorParallelConfig(degree=settings.tensor_parallel_degree)
            if settings.tensor_parallel_degree > 1
            else None
        )
        # A process can build only one mesh, so a second `fit` under torchrun uses the first one's.
        return cls(settings, get_world_mesh() or build_world_mesh(dp=dp, tp=tp))

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        return None if self.mesh is None else get_dp_process_group(self.mesh)

    def apply(self, model: TreeTransformer) -> None:
        """To a model on the meta device."""
        settings = self.settings
        if settings.tensor_parallel_degree > 1:
            # Between these modules each rank holds the whole row, so rows need no padding to a multiple of the degree.
            for block in model.blocks.values():
                for module in (block.attention, block.feed_forward):
                    cast(Any, module).apply_tp(
                        get_tp_mesh(self.mesh), input_layout=Replicate(), output_layout=Replicate()
                    )
        # The budget is a setting of the whole process, so it is also set back to 1.
        model.apply_activation_checkpointing(
            Checkpointing.budget, activation_memory_budget=settings.activation_memory_budget
        )
        recomputes = settings.gradient_checkpointing and settings.activation_memory_budget == 1
        if recomputes:
            model.apply_activation_checkpointing(Checkpointing.full)
        if settings.compile_model:
            for block in model.blocks.values():
                block.compile(dynamic=True)  # Rows differ in length.
        if self.mesh is not None:
            model.apply_fsdp(get_dp_model_mesh(self.mesh), param_dtype=model.compute_dtype)
        model.is_plain = self.mesh is None and not recomputes and not settings.compile_model


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass. FSDP keeps some weights gathered for it, and they would go stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextlib.contextmanager
def unsharded(model: TreeTransformer) -> Iterator[TreeTransformer]:
    """The model, whole and unwrapped, so that each rank can sample at its own pace. Every rank must enter.

    Weights that are not sharded are shared, not copied.
    """
    if model.is_plain:
        yield model
        return
    whole = build_transformer(model.hf_config, model.compute_dtype)
    for name, value in named_parameters(model).items():
        owner, _, kind = name.rpartition(".")
        tensor = value.detach().to(model.compute_dtype if "norm" not in name else torch.float32)
        setattr(whole.get_submodule(owner), kind, nn.Parameter(get_full_tensor(tensor), requires_grad=False))
    if whole.tie_word_embeddings:
        whole._tie_weights()
    try:
        yield whole
    finally:
        whole.to_empty(device="meta")
