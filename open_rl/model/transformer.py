"""OLMo-core's Transformer, reading one flat row of tokens whose layout says which tokens see which."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.nn.lm_head import LMHead
from olmo_core.nn.transformer import Transformer
from torch import Tensor, nn
from transformers import PreTrainedConfig

from open_rl.model.blocks import Layout, PreNormBlock

Readout = Callable[[Tensor, nn.Linear], Any]
"""Turns the final hidden states (tokens, d_model) and the output layer into what the caller needs."""


class ReadoutHead(LMHead):
    """Runs the readout inside `forward`, which is where FSDP has the output layer's weights gathered."""

    def forward(self, x: Tensor, readout: Readout) -> Any:  # type: ignore[override]
        assert self.norm is not None
        return readout(self.norm(x).squeeze(0), self.w_out)


class TreeTransformer(Transformer):
    """The model that is trained, and that the embedded engine samples from."""

    hf_config: PreTrainedConfig
    compute_dtype: torch.dtype
    is_compiled = False
    sequence_group: dist.ProcessGroup | None = None
    """The ranks that split each training row."""
    layer_types: list[str]
    rope_frequencies: dict[str, tuple[Tensor, float]]
    """For each layer type, RoPE's inverse frequencies and the factor on its sines and cosines."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    def compile_blocks(self, enabled: bool) -> None:
        self.is_compiled = enabled
        for block in self.modules():
            if isinstance(block, PreNormBlock):
                block.is_compiled = enabled

    def forward(self, layout: Layout, readout: Readout) -> Any:  # type: ignore[override]
        with self.autocast():
            h = self.embeddings(layout.tokens.unsqueeze(0))
            if self.embed_scale is not None:
                h = h * self.embed_scale
            rotations = {
                kind: _rotation(layout.positions, *rope, h.dtype) for kind, rope in self.rope_frequencies.items()
            }
            for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
                h = block(h, layout=layout, **rotations[kind])
            return self.lm_head(h, readout)


def _rotation(positions: Tensor, inverse_frequencies: Tensor, factor: float, dtype: torch.dtype) -> dict[str, Tensor]:
    """(tokens, 1, head_dim). The sines carry the sign of the half that they multiply."""
    angles = positions[:, None, None].float() * inverse_frequencies.to(positions.device, non_blocking=True)
    sin = angles.sin() * factor
    cos = angles.cos() * factor
    return {"sin": torch.cat([-sin, sin], -1).to(dtype), "cos": torch.cat([cos, cos], -1).to(dtype)}
