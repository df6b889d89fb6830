"""Layers for sampling: no gradients, one product for the matrices that read the same input, and weights cast once."""

from typing import cast

import torch
import torch.nn.functional as F
from olmo_core.nn.attention import FusedAttentionV2
from olmo_core.nn.feed_forward import FeedForward
from olmo_core.nn.layer_norm import RMSNorm
from torch import Tensor, nn

from open_rl.model.blocks import LayoutAttention, PreNormBlock
from open_rl.model.interface import TreeModel
from open_rl.model.kernels.cpu_products import packed_product, prepack
from open_rl.model.logprobs import float32_product
from open_rl.model.lora import LowRank, low_rank_of
from open_rl.model.names import linear_layers
from open_rl.model.transformer import TreeTransformer


class FrozenLinear(nn.Module):
    """Linear layers with the same input. Their outputs come side by side."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        # Merging an adapter is exact in float32. In bfloat16 it stays a product of its own.
        adapted = [low_rank_of(layer) for layer in layers]
        merges = dtype == torch.float32
        weights = [
            low_rank.added_to(layer.weight) if low_rank and merges else layer.weight
            for layer, low_rank in zip(layers, adapted, strict=True)
        ]
        self.weight = prepack(_joined(weights, dtype))
        self.bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers], dtype)
        self.factors = _joined_factors(layers, dtype) if any(adapted) and not merges else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        output = self._multiply(x)
        if self.factors is None:
            return output
        a, b = self.factors
        return output + F.linear(F.linear(x, a), b)

    def _multiply(self, x: Tensor) -> Tensor:
        return (packed_product if self.weight.is_mkldnn else F.linear)(x, self.weight, self.bias)


class FrozenHead(FrozenLinear):
    """The output layer, whose logits are rounded no more than the trainer's."""

    def _multiply(self, x: Tensor) -> Tensor:
        return super()._multiply(x) if x.is_cpu else float32_product(x, self.weight)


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


class FrozenNorm(nn.Module):
    """An RMS norm in four operations. Between the products of decoding, their number is what takes a CPU's time."""

    def __init__(self, source: RMSNorm) -> None:
        super().__init__()
        assert source.weight is not None
        size = len(source.weight)
        # The root of (mean square + eps) is the hypotenuse of the vector's length and this, over the root of the size.
        self.least_length = source.weight.new_full((), (size * source.eps) ** 0.5)
        self.gain = source.weight.detach() * size**0.5

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return (x / length.hypot_(self.least_length)).mul_(self.gain).to(x.dtype)


class FusedAttention(LayoutAttention):
    """Queries, keys and values from one product, as OLMo-core's fused attention makes them."""

    _prepare_qkv = FusedAttentionV2._prepare_qkv  # type: ignore[assignment]


class FusedFeedForward(nn.Module):
    """Gate and up from one product."""

    def __init__(self, source: FeedForward, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate_and_up = FrozenLinear([source.w1, source.w3], dtype)
        self.down = FrozenLinear([source.w2], dtype)
        self.activation_fn = source.activation_fn

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x).chunk(2, dim=-1)
        return self.down(self.activation_fn(gate) * up)


def fuse(model: TreeModel) -> None:
    """Gives the model these layers, after which it cannot be trained."""
    if isinstance(model, TreeTransformer):
        _fuse_blocks(model)
        return
    # transformers' modules call each of their layers by its name, so none can be joined.
    for name, layer in linear_layers(model).items():
        kind = FrozenHead if name == "lm_head" else FrozenLinear
        model.set_submodule(name, kind([layer], model.compute_dtype))
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stack.data = stack.data.to(model.compute_dtype)


def _fuse_blocks(model: TreeTransformer) -> None:
    dtype = model.compute_dtype
    for module in model.blocks.values():
        block = cast(PreNormBlock, module)
        attention = block.attention
        attention.__class__ = FusedAttention
        attention.q_dim = attention.w_q.out_features  # type: ignore[assignment]
        attention.kv_dim = attention.w_k.out_features  # type: ignore[assignment]
        attention.add_module("w_qkv", FrozenLinear([attention.w_q, attention.w_k, attention.w_v], dtype))
        attention.add_module("w_out", FrozenLinear([attention.w_out], dtype))
        del attention.w_q, attention.w_k, attention.w_v
        block.add_module("feed_forward", FusedFeedForward(block.feed_forward, dtype))
    model.lm_head.add_module("w_out", FrozenHead([model.lm_head.w_out], dtype))
    for name, norm in list(model.named_modules()):
        if isinstance(norm, RMSNorm):
            model.set_submodule(name, FrozenNorm(norm))
    # A CUDA graph cannot copy them from the host.
    model.rope_frequencies = {
        kind: (frequencies.to(model.device), factor) for kind, (frequencies, factor) in model.rope_frequencies.items()
    }
