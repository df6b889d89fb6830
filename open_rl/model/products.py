"""Matrix products in float32 on a CPU, through oneDNN. On AMD processors that is twice as fast as torch's default.

The choice depends on shapes alone and never on timing, so a resumed run computes the same bits.
"""

from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = 96
_SMALL_WEIGHT = 2**15  # Below this, oneDNN's overhead for each call and each new shape outweighs its speed.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def is_plain_cpu(rows: Tensor, weight: Tensor) -> bool:
    """Whether these are whole float32 tensors on a CPU, outside the compiler and autocast."""
    return (
        not torch.compiler.is_compiling()
        and type(rows) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and rows.is_cpu
        and rows.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without autograd."""
    if not (_HAS_ONEDNN and weight.numel() >= _SMALL_WEIGHT and is_plain_cpu(rows, weight)):
        return rows @ weight.T
    # oneDNN rearranges its second operand in every call, so while decoding that should be the small one.
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "").T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return product(grad, weight.T), product(grad.T, rows.T)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not is_plain_cpu(input, self.weight):
            return super().forward(input)
        multiply = _Product.apply if torch.is_grad_enabled() else product
        output = multiply(input.reshape(-1, input.shape[-1]), self.weight).view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias
