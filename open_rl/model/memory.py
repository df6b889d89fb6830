"""A rough estimate of a learner's memory, for `open-rl check`."""

import torch
from transformers import PreTrainedConfig

from open_rl.model.architecture import build_transformer


def estimate_memory(config: PreTrainedConfig, row_tokens: int) -> tuple[int, dict[str, float]]:
    """The parameter count, and bytes by purpose."""
    parameters = sum(parameter.numel() for parameter in build_transformer(config, torch.float32).parameters())
    # What a block keeps of each token for the backward pass: its norms, attention and feed-forward.
    per_token = config.num_hidden_layers * (10 * config.hidden_size + 4 * config.intermediate_size) * 4
    return parameters, {"weights, gradients and Adam": 16 * parameters, "activations": per_token * row_tokens}
