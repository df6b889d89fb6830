"""Makes the copy of the model that the embedded engine samples from."""

import torch
from olmo_core.distributed.utils import get_full_tensor
from torch import nn
from torch.distributed.tensor import DTensor

from open_rl.engines.rounding import rounded_without_bias
from open_rl.model.architecture import build_transformer
from open_rl.model.fused import fuse
from open_rl.model.interface import TreeModel
from open_rl.model.lora import Adapter, applying
from open_rl.model.names import named_parameters


def sampling_copy(model: TreeModel, adapter: Adapter | None = None, dtype: torch.dtype | None = None) -> TreeModel:
    """Returns the model whole, unwrapped and fused, so that each rank samples at its own pace. Every rank must call."""
    dtype = dtype or model.compute_dtype
    whole = build_transformer(model.hf_config, dtype)
    for name, value in named_parameters(model).items():
        owner, _, kind = name.rpartition(".")
        tensor = value.detach()
        if dtype != model.compute_dtype and dtype == torch.bfloat16 and tensor.ndim > 1:
            tensor = rounded_without_bias(get_full_tensor(tensor))
            if isinstance(whole.get_submodule(owner), nn.Embedding):
                tensor = tensor.float()  # The sum between blocks takes this type.
        elif isinstance(tensor, DTensor):
            tensor = get_full_tensor(tensor.to(torch.float32 if tensor.ndim == 1 else dtype))
        elif dtype == torch.float32:  # An adapter's base may be held in bfloat16.
            tensor = tensor.float()
        setattr(whole.get_submodule(owner), kind, nn.Parameter(tensor, requires_grad=False))
    whole.settle_on(model.device)
    with applying(adapter, whole):
        fuse(whole)
    return whole
