"""Gathers a sharded model for sampling."""

import contextlib
from collections.abc import Iterator

import torch
from olmo_core.distributed.utils import get_full_tensor
from torch import nn
from torch.distributed.tensor import DTensor

from open_rl.model.architecture import build_transformer
from open_rl.model.kernels.cpu_layers import use_cpu_kernels
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import named_parameters


@contextlib.contextmanager
def unsharded(model: TreeTransformer) -> Iterator[TreeTransformer]:
    """Yields the model, whole and unwrapped, so that each rank can sample at its own pace. Every rank must enter.

    Weights that are not sharded are shared, not copied.
    """
    if model.is_plain:
        yield model
        return
    whole = build_transformer(model.hf_config, model.compute_dtype)
    if model.device.type == "cpu":
        use_cpu_kernels(whole)
    for name, value in named_parameters(model).items():
        owner, _, kind = name.rpartition(".")
        tensor = value.detach()
        if isinstance(tensor, DTensor):
            tensor = get_full_tensor(tensor.to(torch.float32 if "norm" in name else model.compute_dtype))
        # Autocast keeps its cast of a weight only if that requires a gradient.
        setattr(whole.get_submodule(owner), kind, nn.Parameter(tensor))
    if whole.tie_word_embeddings:
        whole._tie_weights()
    try:
        yield whole
    finally:
        whole.to_empty(device="meta")
