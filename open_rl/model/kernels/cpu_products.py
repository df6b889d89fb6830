"""Matrix products in float32 on a CPU, each through the library that is fastest for it, and their gradients.

The choice depends on the processor and on shapes, never on timing, so a resumed run computes the same bits.
With AVX2 alone, MKL's packed weights, OpenBLAS and oneDNN's convolutions gain too little to be worth a further path.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = 96
_SMALL_WEIGHT = 2**15  # Below this, oneDNN's overhead for each call and each new shape outweighs its speed.
_TALL_WEIGHT = 4096  # With few rows against this many outputs, oneDNN wins on any processor.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# MKL, torch's default, leaves AMD's AVX-512 unused, so oneDNN is twice as fast there. Elsewhere MKL is the faster.
_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)

_in_place = ContextVar("in_place", default=False)


def is_float32_cpu(rows: Tensor, weight: Tensor) -> bool:
    """Whether these are whole float32 tensors on a CPU, outside the compiler."""
    return (
        not torch.compiler.is_compiling()
        and type(rows) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and rows.is_cpu
        and rows.dtype == weight.dtype == torch.float32
    )


def is_plain_cpu(rows: Tensor, weight: Tensor) -> bool:
    """Whether they are also multiplied in float32, which under autocast they are not."""
    return is_float32_cpu(rows, weight) and not torch.is_autocast_enabled("cpu")


def onednn_is_faster(rows: Tensor, weight: Tensor) -> bool:
    """Whether it beats MKL on large products of these tensors' kind."""
    return _PREFERS_ONEDNN and _HAS_ONEDNN and is_plain_cpu(rows, weight)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    # oneDNN needs `left` in one piece. Torch copies a transposed matrix on one core, but a stack of them on all.
    left = left[None].contiguous()[0]
    if not right.T.is_contiguous():
        right = right.contiguous()  # With gaps in it, oneDNN takes a plain loop that is hundreds of times slower.
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


def _multiply(left: Tensor, right: Tensor, prefers_onednn: bool) -> Tensor:
    return onednn_product(left, right) if prefers_onednn and _HAS_ONEDNN else F.linear(left, right)


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without autograd. For few rows, the result lies in memory column by column."""
    if weight.numel() < _SMALL_WEIGHT or not is_plain_cpu(rows, weight):
        return rows @ weight.T
    # Both libraries rearrange the second operand in every call, so that should be the small one.
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():
        prefers_onednn = _PREFERS_ONEDNN or len(weight) >= _TALL_WEIGHT
        return _multiply(weight, rows, prefers_onednn).T
    return _multiply(rows, weight, _PREFERS_ONEDNN)


def prepack(weight: Tensor) -> Tensor:
    """Returns the weight in the order in which oneDNN reads it, or as it is where that would not be faster."""
    if not (weight.is_cpu and _HAS_ONEDNN) or weight.numel() < _SMALL_WEIGHT:
        return weight
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, _FEW_ROWS)


def packed_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a weight that `prepack` has rearranged."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def add_product_(total: Tensor, rows: Tensor, weight: Tensor) -> None:
    """`total += rows @ weight.T`."""
    if total.dtype != rows.dtype or (_PREFERS_ONEDNN and total.is_cpu):
        total += product(rows, weight)
    else:
        total.addmm_(rows, weight.T)


@contextlib.contextmanager
def accumulating_in_place() -> Iterator[None]:
    """Lets `backward()` add straight into the gradients that earlier rows left, without a temporary for each weight."""
    token = _in_place.set(True)
    try:
        yield
    finally:
        _in_place.reset(token)


def running_gradient(weight: Tensor) -> Tensor | None:
    """Returns the gradient to add into, or None where autograd must be handed a new one."""
    if _in_place.get() and type(weight) is nn.Parameter and weight.requires_grad and not weight._backward_hooks:
        return weight.grad
    return None


def weight_gradient(weight: Tensor, rows: Tensor, grad: Tensor) -> Tensor | None:
    """Returns what a backward pass returns for `weight`, given the gradient of `rows @ weight.T`."""
    if not weight.requires_grad:
        return None
    if (total := running_gradient(weight)) is None:
        return product(grad.T, rows.T)
    add_product_(total, grad.T, rows.T)
    return None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return product(grad, weight.T), weight_gradient(weight, rows, grad)


class FastLinear(nn.Linear):
    """A linear layer that multiplies through `product`."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_plain_cpu(input, self.weight):
            return super().forward(input)
        multiply = _Product.apply if torch.is_grad_enabled() else product
        output = multiply(input.reshape(-1, input.shape[-1]), self.weight).contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias
