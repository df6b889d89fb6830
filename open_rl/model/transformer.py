"""OLMo-core's Transformer, reading one flat row of tokens whose layout says which tokens see which."""

from typing import Any, cast

import torch
from olmo_core.nn.lm_head import LMHead
from olmo_core.nn.transformer import Transformer
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode as Checkpointing
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from open_rl.model.blocks import TwoHalves
from open_rl.model.interface import Layout, PictureInputs, Readout, TreeModel


class ReadoutHead(LMHead):
    """Runs the readout inside `forward`, which is where FSDP has the output layer's weights gathered."""

    def forward(self, x: Tensor, readout: Readout) -> Any:  # type: ignore[override]
        assert self.norm is not None
        return readout(self.norm(x).squeeze(0), self.w_out)


class TreeTransformer(Transformer, TreeModel):  # type: ignore[misc]
    """The families that OLMo-core can express, with its parallelism and with compiled blocks."""

    layer_types: list[str]
    rope_frequencies: dict[str, tuple[Tensor, float]]
    """For each layer type, RoPE's inverse frequencies and the factor on its sines and cosines."""

    def block_list(self) -> list[nn.Module]:
        return list(self.blocks.values())

    def checkpoint_blocks(self, enabled: bool, memory_budget: float) -> None:
        # The budget is a setting of the whole process, so it is also set back to 1.
        self.apply_activation_checkpointing(Checkpointing.budget, activation_memory_budget=memory_budget)
        if enabled and memory_budget == 1:
            self.apply_activation_checkpointing(Checkpointing.full)

    def split_layers(self, mesh: DeviceMesh) -> None:
        # Between these modules each rank holds the whole row, so rows need no padding to a multiple of the degree.
        for block in self.blocks.values():
            for module in (block.attention, block.feed_forward):
                cast(Any, module).apply_tp(mesh, input_layout=Replicate(), output_layout=Replicate())

    def shard(self, mesh: DeviceMesh) -> None:
        self.apply_fsdp(mesh, param_dtype=self.compute_dtype)

    def settle_on(self, device: torch.device) -> None:
        self._device = device
        if self.tie_word_embeddings:
            self._tie_weights()

    def compile_blocks(self, enabled: bool) -> None:
        self.is_compiled = enabled
        for block in self.modules():
            if isinstance(block, TwoHalves):
                block.is_compiled = enabled

    def forward(self, layout: Layout, readout: Readout, pictures: PictureInputs | None = None) -> Any:  # type: ignore[override]
        with self.autocast():
            tokens = layout.tokens.clamp(min=0) if pictures else layout.tokens
            h = self.embeddings(tokens.unsqueeze(0))
            if self.embed_scale is not None:
                h = h * self.embed_scale
            if pictures:
                h = pictures.put_into(h)
            rotations = {
                kind: _rotation(layout.positions, *rope, h.dtype) for kind, rope in self.rope_frequencies.items()
            }
            for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
                h = block(h, layout=layout, **rotations[kind])
            return self.lm_head(h, readout)


def _rotation(positions: Tensor, inverse_frequencies: Tensor, factor: float, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns RoPE's sines and cosines, (tokens, 1, head_dim). Sines carry the sign of the half that they multiply."""
    angles = positions[:, None, None].float() * inverse_frequencies.to(positions.device, non_blocking=True)
    sin = angles.sin() * factor
    cos = angles.cos() * factor
    return {"sin": torch.cat([-sin, sin], -1).to(dtype), "cos": torch.cat([cos, cos], -1).to(dtype)}
