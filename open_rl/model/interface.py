"""What the Learner and the embedded engine need of a model, and what a model needs of a row of tokens."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from open_rl.model.experts import ExpertLoad
from open_rl.model.routing import Routers

if TYPE_CHECKING:
    from open_rl.model.vision import VisionTower

Readout = Callable[[Tensor, nn.Linear], Any]
"""Turns the final hidden states (tokens, d_model) and the output layer into what the caller needs."""


class Layout(Protocol):
    """A row of tokens: a training row, a stretch of prompts to prefill, or one new token per running sample."""

    tokens: Tensor
    positions: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Returns attention's output. Tensors are (tokens, heads, head_dim). `layer` counts only attention layers."""


class PictureInputs:
    """What pictures change in a layout's row. It is no tuple or dataclass, since FSDP would rebuild those."""

    def __init__(
        self, places: Tensor | None = None, embeddings: Tensor | None = None, rotary_positions: Tensor | None = None
    ) -> None:
        self.places = places
        self.embeddings = embeddings
        """(places, d_model)"""
        self.rotary_positions = rotary_positions
        """(3, tokens), in place of the layout's positions, for a family with M-RoPE."""

    def put_into(self, of_tokens: Tensor) -> Tensor:
        """Returns the row's embeddings, (1, tokens, d_model), with those of the pictures in their places."""
        if self.places is None or self.embeddings is None:
            return of_tokens
        return of_tokens.index_copy(1, self.places, self.embeddings[None].to(of_tokens.dtype))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


class TreeModel(nn.Module):
    """A language model that reads one flat row of tokens, whose layout says which tokens see which.

    It is built on the meta device, then perhaps spread over ranks, then given memory and weights.
    """

    hf_config: PreTrainedConfig
    compute_dtype: torch.dtype
    vocab_size: int
    tie_word_embeddings: bool
    is_compiled = False
    sequence_group: dist.ProcessGroup | None = None
    """The ranks that split each training row."""
    expert_load: ExpertLoad | None = None
    routers: Routers | None = None
    vision: "VisionTower | None" = None
    _device: torch.device | None = None

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("meta")

    def forward(self, layout: Layout, readout: Readout, pictures: PictureInputs | None = None) -> Any:
        raise NotImplementedError

    def block_list(self) -> list[nn.Module]:
        raise NotImplementedError

    def checkpoint_blocks(self, enabled: bool, memory_budget: float) -> None:
        """Has the backward pass compute the blocks again."""
        raise NotImplementedError

    def split_layers(self, mesh: DeviceMesh) -> None:
        """Applies tensor parallelism."""
        raise NotImplementedError

    def divide_experts(self, mesh: DeviceMesh) -> None:
        """Applies expert parallelism, if it has any experts. FSDP comes after it."""

    def shard(self, mesh: DeviceMesh) -> None:
        """Applies FSDP."""
        raise NotImplementedError

    def settle_on(self, device: torch.device) -> None:
        """Sets up all that is no weight, once the parameters are on the device."""
        raise NotImplementedError

    def compile_blocks(self, enabled: bool) -> None:
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    def reshard_all(self) -> None:
        """Frees the weights that FSDP keeps gathered for a backward pass. Call it if none follows, or they go stale."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def training_flop(self) -> float:
        """Returns a token's cost without attention: 6 FLOP for each weight that it meets, or 4 if that is frozen."""
        share = self.hf_config.num_experts_per_tok / self.expert_load.experts if self.expert_load else 1
        return sum(
            value.numel() * (6 if value.requires_grad else 4) * (share if ".experts." in name else 1)
            for name, value in self.named_parameters()
        )
