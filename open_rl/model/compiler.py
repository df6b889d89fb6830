"""How `torch.compile` is used: whole graphs, in which only the length of the row varies.

A function then has one variant for each model (policy, reference, critic) with and without gradients, whatever rows
come. Past its limit of variants torch would run the function uncompiled, which for attention means dense. For a whole
graph it raises instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Torch's 8 is too near the five variants of a run with a reference and a critic: Inductor adds some for huge rows,
# and on a CPU, where rows are not padded, a row of one token has its own.
_MOST_VARIANTS = 32
# On a GPU, this fusion in the norms' backward pass has a variant for each of several ranges of length.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


@functools.cache
def compiled(function: Callable) -> Callable:
    whole = torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(whole)


def vary_length(tensor: Tensor, *dims: int) -> Tensor:
    """Marks the dimensions of a compiled function's input that grow with the row."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def forget_compiled() -> None:
    """Drops an earlier run's variants. They count towards the limit, and hold that run's memory budget."""
    if compiled.cache_info().currsize:
        compiled.cache_clear()
        torch.compiler.reset()
