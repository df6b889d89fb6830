"""OLMo-core's transformer blocks, cut in two at attention.

Attention belongs to the row's layout, which the compiler cannot trace. Each half of a block is therefore compiled as
one whole graph, so a block that does not compile is an error and never a silent slowdown.
"""

from typing import Any

import torch
from olmo_core.nn.attention import Attention
from olmo_core.nn.transformer import TransformerBlock
from olmo_core.nn.transformer.block import PeriNormTransformerBlock, ReorderedNormTransformerBlock
from torch import Tensor

from open_rl.model.compiler import compiled, vary_length
from open_rl.model.interface import Layout, without_autocast


class LayoutAttention(Attention):
    """OLMo-core's projections and norms. The layout does the attending, since its backends know no trees."""

    layer: int
    scale: float

    def forward(self, x: Tensor, *, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """Returns the queries, keys and values, each (tokens, heads, head_dim)."""
        q, k, v = self._prepare_qkv(x, pos_sin=sin, pos_cos=cos)
        return q.squeeze(0).to(v.dtype), k.squeeze(0).to(v.dtype), v.squeeze(0)

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns the input of `w_out`: (1, tokens, heads x head_dim)."""
        with without_autocast(q.device):
            return layout.attend(self.layer, q, k, v, self.scale, self.window_size).flatten(1).unsqueeze(0)

    def _apply_rope(self, q: Tensor, k: Tensor, _: Any, sin: Tensor, cos: Tensor, *__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return rotate(q, sin, cos), rotate(k, sin, cos)


def rotate(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """Returns the same rotation as OLMo-core's RoPE, in half the operations."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class TwoHalves(torch.nn.Module):
    """A block whose parts before and after attention can be compiled."""

    is_compiled = False


class PreNormBlock(TransformerBlock, TwoHalves):
    """Llama's and Qwen's block, with a norm before attention and before the feed-forward."""

    attention: LayoutAttention

    def forward(self, x: Tensor, *, layout: Layout, sin: Tensor, cos: Tensor) -> Tensor:  # type: ignore[override]
        if not self.is_compiled:
            q, k, v = self.before_attention(x, sin, cos)
            return self.after_attention(x, self.attention.attend(layout, q, k, v))
        q, k, v = compiled(_before_attention)(self, vary_length(x, 1), vary_length(sin, 0), vary_length(cos, 0))
        attended = self.attention.attend(layout, q, k, v)
        return compiled(_after_attention)(self, x, vary_length(attended, 1))

    def before_attention(self, x: Tensor, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.attention(self.attention_norm(x), sin=sin, cos=cos)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        h = x + self.attention.w_out(attended)
        return h + self.feed_forward(self.feed_forward_norm(h))


class PostNormBlock(PreNormBlock):
    """OLMo's block, with a norm after attention and after the feed-forward."""

    def before_attention(self, x: Tensor, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.attention(x, sin=sin, cos=cos)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        h = x + self.attention_norm(self.attention.w_out(attended))
        return h + self.feed_forward_norm(self.feed_forward(h))


class PeriNormBlock(PreNormBlock):
    """Gemma's block, with norms on both sides."""

    post_attention_norm: torch.nn.Module
    post_feed_forward_norm: torch.nn.Module

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        h = x + self.post_attention_norm(self.attention.w_out(attended))
        return h + self.post_feed_forward_norm(self.feed_forward(self.feed_forward_norm(h)))


def _before_attention(block: PreNormBlock, x: Tensor, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return block.before_attention(x, sin, cos)


def _after_attention(block: PreNormBlock, x: Tensor, attended: Tensor) -> Tensor:
    return block.after_attention(x, attended)


BLOCKS: dict[type, type[PreNormBlock]] = {
    TransformerBlock: PreNormBlock,
    ReorderedNormTransformerBlock: PostNormBlock,
    PeriNormTransformerBlock: PeriNormBlock,
}
"""Our class for each of OLMo-core's."""
