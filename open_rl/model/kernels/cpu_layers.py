"""OLMo-core's embedding, norm and feed-forward with fewer passes over memory, and less kept for the backward pass.

They apply to whole float32 tensors on a CPU. For others, and under the compiler, OLMo-core's own code runs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from olmo_core.nn.feed_forward import FeedForward
from olmo_core.nn.layer_norm import RMSNorm
from torch import Tensor, nn

from open_rl.model.kernels.cpu_products import (
    FastLinear,
    is_float32_cpu,
    is_plain_cpu,
    product,
    running_gradient,
    weight_gradient,
)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        tokens, weight = ctx.saved_tensors
        running = running_gradient(weight)
        total = torch.zeros_like(weight) if running is None else running
        total.index_add_(0, tokens.flatten(), grad.flatten(0, -2))
        return None, total if running is None else None


class LeanEmbedding(nn.Embedding):
    """An embedding that adds into its gradient in place."""

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_idx is not None or not is_float32_cpu(self.weight.detach(), self.weight):
            return super().forward(input)
        return _Lookup.apply(input, self.weight)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        both = grad * normed
        along = (both @ weight).unsqueeze(-1) / x.shape[-1]
        return normed.mul_(-along).addcmul_(grad, weight).mul_(scale), both.flatten(0, -2).sum(0), None


class LeanNorm(RMSNorm):
    """An RMS norm that keeps only its input and scale for the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not is_float32_cpu(x, weight):
            return super().forward(x)
        return _Norm.apply(x, weight, self.eps)


class _GatedOutput(torch.autograd.Function):
    """`silu(gate) * up` is cheap to compute again, so only its inputs are kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(F.silu(gate).mul_(up), weight).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        grad = grad.contiguous()
        activated = F.silu(gate)
        grad_inner = product(grad, weight.T)
        grad_weight = weight_gradient(weight, activated * up, grad)
        grad_up = activated.mul_(grad_inner)
        return torch.ops.aten.silu_backward(grad_inner.mul_(up), gate), grad_up, grad_weight


class LeanFeedForward(FeedForward):
    """A feed-forward with SiLU that keeps less for the backward pass.

    It multiplies by its layers' weights itself, so the usual code runs once one of them is wrapped or has a hook.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (all(map(_is_bare_matrix, (self.w1, self.w2, self.w3))) and is_plain_cpu(x, self.w2.weight)):
            return super().forward(x)
        rows = x.flatten(0, -2)
        return _GatedOutput.apply(self.w1(rows), self.w3(rows), self.w2.weight).view_as(x)


def _is_bare_matrix(layer: nn.Module) -> bool:
    return type(layer) is FastLinear and layer.bias is None and not (layer._forward_hooks or layer._forward_pre_hooks)


def use_cpu_kernels(model: nn.Module) -> None:
    """Gives the model's layers the classes for a CPU, which change only `forward`."""
    faster: dict[type, type] = {nn.Linear: FastLinear, nn.Embedding: LeanEmbedding, RMSNorm: LeanNorm}
    for module in model.modules():
        if type(module) is FeedForward and module.activation_fn is F.silu:
            module.__class__ = LeanFeedForward
        else:
            module.__class__ = faster.get(type(module), type(module))
