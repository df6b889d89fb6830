"""OLMo-core's Transformer, reading one flat row of tokens whose layout says which tokens see which."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from olmo_core.nn.attention import Attention
from olmo_core.nn.lm_head import LMHead
from olmo_core.nn.transformer import Transformer
from torch import Tensor, nn
from transformers import PreTrainedConfig


class Layout(Protocol):
    """A row of tokens: a training row, a stretch of prompts to prefill, or one new token per running sample."""

    tokens: Tensor
    positions: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Tensors are (tokens, heads, head_dim)."""


Readout = Callable[[Tensor, nn.Linear], Any]
"""Turns the final hidden states (tokens, d_model) and the output layer into what the caller needs."""


class LayoutAttention(Attention):
    """OLMo-core's projections and norms. The layout does the attending, since its backends know no trees."""

    layer: int
    scale: float

    def forward(self, x: Tensor, *, layout: Layout, pos_sin: Tensor, pos_cos: Tensor) -> Tensor:  # type: ignore[override]
        q, k, v = self._prepare_qkv(x, pos_sin=pos_sin, pos_cos=pos_cos)
        return self.w_out(self._attend(layout, q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0))

    def _apply_rope(self, q: Tensor, k: Tensor, _: Any, sin: Tensor, cos: Tensor, *__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The same rotation as OLMo-core's, in half the operations, which decoding feels."""
        return _rotate(q, sin, cos), _rotate(k, sin, cos)

    @torch.compiler.disable
    def _attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            return layout.attend(self.layer, q.to(v.dtype), k.to(v.dtype), v, self.scale, self.window_size).flatten(1)


class ReadoutHead(LMHead):
    """Runs the readout inside `forward`, which is where FSDP has the output layer's weights gathered."""

    def forward(self, x: Tensor, readout: Readout) -> Any:  # type: ignore[override]
        assert self.norm is not None
        return readout(self.norm(x).squeeze(0), self.w_out)


class TreeTransformer(Transformer):
    hf_config: PreTrainedConfig
    compute_dtype: torch.dtype
    is_plain: bool = True
    """Whether it is neither sharded, compiled nor checkpointed."""
    layer_types: list[str]
    rope_frequencies: dict[str, tuple[Tensor, float]]
    """For each layer type, RoPE's inverse frequencies and the factor on its sines and cosines."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    def forward(self, layout: Layout, readout: Readout) -> Any:  # type: ignore[override]
        rotations = {kind: _rotation(layout.positions, *rope) for kind, rope in self.rope_frequencies.items()}
        with self.autocast():
            h = self.embeddings(layout.tokens.unsqueeze(0))
            if self.embed_scale is not None:
                h = h * self.embed_scale
            for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
                h = block(h, layout=layout, **rotations[kind])
            return self.lm_head(h, readout)


def _rotation(positions: Tensor, inverse_frequencies: Tensor, factor: float) -> dict[str, Tensor]:
    """(tokens, 1, head_dim). The sines carry the sign of the half that they multiply."""
    angles = positions[:, None, None].float() * inverse_frequencies.to(positions.device)
    sin, cos = angles.sin() * factor, angles.cos() * factor
    return {"pos_sin": torch.cat([-sin, sin], -1), "pos_cos": torch.cat([cos, cos], -1)}


def _rotate(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)
