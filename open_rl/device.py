"""What depends on the device: where to compute, and in which precision."""

import torch


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def default_dtype_name() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"
