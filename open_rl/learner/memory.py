"""Estimates of the memory that a learner needs."""

import torch
from transformers import PreTrainedConfig

from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer

STATE = "weights, gradients and Adam"


def estimate_memory(
    config: PreTrainedConfig, row_tokens: int, settings: LearnerSettings
) -> tuple[int, dict[str, float]]:
    """Returns the parameter count, and bytes by purpose."""
    parameters = sum(parameter.numel() for parameter in build_transformer(config, torch.float32).parameters())
    # What a block keeps of each token for the backward pass: its norms, attention and feed-forward.
    layers = config.num_hidden_layers
    split = settings.tensor_parallel_degree
    block = 10 * config.hidden_size + 4 * config.intermediate_size / split
    kept = settings.activation_memory_budget
    kept = 0 if settings.gradient_checkpointing and kept == 1 else kept
    per_token = 4 * (max(1, layers * kept) * block + layers * config.hidden_size)
    state = 16 * parameters / (settings.replicas_and_shards[1] * split)
    return parameters, {STATE: state, "activations": per_token * row_tokens}
