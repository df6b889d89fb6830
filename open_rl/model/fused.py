"""Layers for sampling: no gradients, one product for the matrices that read the same input, and weights cast once.

On a CPU, each product pushes everything else out of the caches, after which even a view or a module's call takes many
microseconds. So a block's parts are plain objects, and do as few operations as they can.

They are not compiled on a CPU: the compiler refuses prepacked weights, and without those it gains nothing.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from olmo_core.nn.layer_norm import RMSNorm
from torch import Tensor, nn

from open_rl.model.blocks import PeriNormBlock, PostNormBlock, PreNormBlock, TwoHalves, rotate
from open_rl.model.compiler import compiled, vary_length
from open_rl.model.interface import Layout, TreeModel, without_autocast
from open_rl.model.kernels.cpu_products import packed_product, prepack
from open_rl.model.logprobs import float32_product
from open_rl.model.lora import LowRank, low_rank_of
from open_rl.model.names import linear_layers
from open_rl.model.transformer import TreeTransformer

Part = Callable[[Tensor], Tensor]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


class FrozenLinear:
    """Linear layers with the same input. Their outputs come side by side."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        # Merging an adapter is exact in float32. In bfloat16 it stays a product of its own.
        adapted = [low_rank_of(layer) for layer in layers]
        merges = dtype == torch.float32
        weights = [
            low_rank.added_to(layer.weight) if low_rank and merges else layer.weight
            for layer, low_rank in zip(layers, adapted, strict=True)
        ]
        self.weight = self._prepared(_joined(weights, dtype))
        self.dtype = dtype
        self.bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers], dtype)
        self.factors = _joined_factors(layers, dtype) if any(adapted) and not merges else None

    def __call__(self, x: Tensor) -> Tensor:
        x = _cast(x, self.dtype)
        output = self._multiply(x)
        if self.factors is None:
            return output
        a, b = self.factors
        return output + F.linear(F.linear(x, a), b)

    def _prepared(self, weight: Tensor) -> Tensor:
        return prepack(weight)

    def _multiply(self, x: Tensor) -> Tensor:
        return (packed_product if self.weight.is_mkldnn else F.linear)(x, self.weight, self.bias)


class FrozenHead(FrozenLinear):
    """The output layer, whose logits are float32, as the trainer's are."""

    def _prepared(self, weight: Tensor) -> Tensor:
        return prepack(weight.float()) if weight.is_cpu else weight

    def _multiply(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return float32_product(x, self.weight)
        with without_autocast(x.device):
            return super()._multiply(x.float())


def _joined_factors(layers: list[nn.Linear], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns one A and one scaled B for all the layers. A layer without an adapter has rank 0 in them."""
    a, b = [], []
    for layer in layers:
        outputs, inputs = layer.weight.shape
        own = low_rank_of(layer) or LowRank(layer.weight.new_zeros(0, inputs), layer.weight.new_zeros(outputs, 0), 1.0)
        a.append(own.a)
        b.append((own.b.detach() * own.scale).to(dtype))
    return _joined(a, dtype), torch.block_diag(*b)


def _joined(tensors: list, dtype: torch.dtype) -> Tensor:
    parts = [tensor.detach().to(dtype) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class FrozenNorm:
    """An RMS norm in four operations."""

    def __init__(self, source: RMSNorm) -> None:
        assert source.weight is not None
        size = len(source.weight)
        # The root of (mean square + eps) is the hypotenuse of the vector's length and this, over the root of the size.
        self.least_length = source.weight.new_full((), (size * source.eps) ** 0.5)
        self.gain = source.weight.detach() * size**0.5

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return _cast((x / length.hypot_(self.least_length)).mul_(self.gain), x.dtype)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _frozen_norm(norm: nn.Module | None) -> Part:
    return _unchanged if norm is None else FrozenNorm(cast(RMSNorm, norm))


def _norms_of(block: PreNormBlock) -> list[nn.Module | None]:
    """Returns the norms before and after attention, and those before and after the feed-forward."""
    if isinstance(block, PostNormBlock):
        return [None, block.attention_norm, None, block.feed_forward_norm]
    if isinstance(block, PeriNormBlock):
        return [block.attention_norm, block.post_attention_norm, block.feed_forward_norm, block.post_feed_forward_norm]
    return [block.attention_norm, None, block.feed_forward_norm, None]


class FusedBlock(TwoHalves):
    """Computes what the block that it is made from does, and is cut in two at attention in the same way."""

    def __init__(self, block: PreNormBlock, dtype: torch.dtype) -> None:
        super().__init__()
        attention = block.attention
        self.layer = attention.layer
        self.scale = attention.scale
        self.window = attention.window_size
        self.head_dim = attention.head_dim
        self.heads = attention.w_q.out_features // self.head_dim
        self.key_heads = attention.w_k.out_features // self.head_dim

        norms = [_frozen_norm(norm) for norm in _norms_of(block)]
        self.pre_attention, self.post_attention, self.pre_feed_forward, self.post_feed_forward = norms
        self.has_qk_norm = attention.q_norm is not None
        self.norms_each_head = attention.use_head_qk_norm
        self.q_norm = _frozen_norm(attention.q_norm)
        self.k_norm = _frozen_norm(attention.k_norm)

        self.qkv = FrozenLinear([attention.w_q, attention.w_k, attention.w_v], dtype)
        self.out = FrozenLinear([attention.w_out], dtype)
        self.gate_and_up = FrozenLinear([block.feed_forward.w1, block.feed_forward.w3], dtype)
        self.down = FrozenLinear([block.feed_forward.w2], dtype)
        self.activation = block.feed_forward.activation_fn

    def forward(self, x: Tensor, *, layout: Layout, sin: Tensor, cos: Tensor) -> Tensor:
        x = x[0]
        before: Callable = FusedBlock._before_attention
        after: Callable = FusedBlock._after_attention
        if self.is_compiled:
            before, after = _for_any_length(before), _for_any_length(after)
        q, k, v = before(self, x, sin, cos)
        with without_autocast(q.device):
            attended = layout.attend(self.layer, q, k, v, self.scale, self.window)
        return after(self, x, attended.flatten(1))[None]

    def _before_attention(self, x: Tensor, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        by_head = self.qkv(self.pre_attention(x)).view(x.shape[0], -1, self.head_dim)
        qk, v = by_head.split_with_sizes([self.heads + self.key_heads, self.key_heads], 1)
        if self.has_qk_norm:
            q, k = qk.split_with_sizes([self.heads, self.key_heads], 1)
            qk = torch.cat([self._normed(q, self.q_norm), self._normed(k, self.k_norm)], 1)
        q, k = rotate(qk, sin, cos).split_with_sizes([self.heads, self.key_heads], 1)
        return q, k, v

    def _normed(self, by_head: Tensor, norm: Part) -> Tensor:
        return norm(by_head) if self.norms_each_head else norm(by_head.flatten(1)).view_as(by_head)

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.post_attention(self.out(attended))
        gate, up = self.gate_and_up(self.pre_feed_forward(x)).chunk(2, dim=-1)
        return x + self.post_feed_forward(self.down(self.activation(gate).mul_(up)))


def _for_any_length(half: Callable) -> Callable:
    return lambda block, *tensors: compiled(half)(block, *(vary_length(tensor, 0) for tensor in tensors))


class _AsModule(nn.Module):
    """A part in the place of a module."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor) -> Tensor:
        return self.part(x)


def fuse(model: TreeModel) -> None:
    """Replaces the model's layers with those for sampling, after which it cannot be trained."""
    if isinstance(model, TreeTransformer):
        _fuse_blocks(model)
        return
    # transformers' modules call each of their layers by its name, so none can be joined.
    for name, layer in linear_layers(model).items():
        kind = FrozenHead if name == "lm_head" else FrozenLinear
        model.set_submodule(name, _AsModule(kind([layer], model.compute_dtype)))
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stack.data = stack.data.to(model.compute_dtype)


def _fuse_blocks(model: TreeTransformer) -> None:
    dtype = model.compute_dtype
    for name in list(model.blocks):
        model.blocks[name] = FusedBlock(cast(PreNormBlock, model.blocks[name]), dtype)
    model.lm_head.add_module("norm", _AsModule(_frozen_norm(model.lm_head.norm)))
    model.lm_head.add_module("w_out", _AsModule(FrozenHead([model.lm_head.w_out], dtype)))
    # A CUDA graph cannot copy them from the host.
    model.rope_frequencies = {
        kind: (frequencies.to(model.device), factor) for kind, (frequencies, factor) in model.rope_frequencies.items()
    }
