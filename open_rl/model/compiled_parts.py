"""Compiles the parts of transformers' blocks that work token by token: norms, feed-forwards and experts.

A whole block cannot be one graph, since its attention belongs to the row's layout. What is left between the parts is
matrix products, the router and RoPE.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from open_rl.model.compiler import compiled, vary_length

# How transformers' names for these classes end.
_PARTS = ("RMSNorm", "RMSNormGated", "MLP")


class _Compilable(nn.Module):
    """A mixin for one of transformers' classes, which compiles its `forward` while `is_compiled` is set."""

    is_compiled = False
    plain_forward: Callable

    def forward(self, *inputs: Tensor, **options: Any) -> Tensor:
        if not self.is_compiled:
            return self.plain_forward(*inputs, **options)
        # Inputs are (tokens, width), or (1, tokens, ...).
        varying = [vary_length(tensor, 0 if tensor.ndim == 2 else 1) for tensor in inputs]
        return compiled(type(self).plain_forward)(self, *varying, **options)


@functools.cache
def _compilable(original: Any) -> type:
    return type(original.__name__, (_Compilable, original), {"plain_forward": original.forward})


def compile_parts(blocks: nn.Module, enabled: bool) -> None:
    for name, module in blocks.named_modules():
        if name.endswith(".experts"):
            vars(module)["is_compiled"] = enabled  # `open_rl.model.experts` reads it.
        elif type(module).__name__.endswith(_PARTS):
            if enabled and not isinstance(module, _Compilable):
                original: type = type(module)
                module.__class__ = _compilable(original)
            vars(module)["is_compiled"] = enabled
