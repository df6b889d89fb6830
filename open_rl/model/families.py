"""The tested families of models, by the `model_type` of their config.json, and the shapes that their configs imply."""

from typing import Any, cast

import torch
from transformers import PreTrainedConfig

ON_OLMO_CORE = ("llama", "qwen2", "qwen3", "olmo2", "olmo3", "gemma3_text")
WRAPPED = (
    "mistral",
    "olmo_hybrid",
    "olmoe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
)
"""These run as transformers' own modules."""
TEXT_PARTS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""For each multimodal family, the family that its text part runs as. `vision.py` has the rest."""
WITH_EXPERTS = ("olmoe", "qwen3_5_moe_text", "qwen3_moe")
TESTED = (*ON_OLMO_CORE, *WRAPPED, *TEXT_PARTS)

RECURRENT = "linear_attention"


def is_wrapped(config: PreTrainedConfig) -> bool:
    return config.model_type not in ON_OLMO_CORE


def layer_types(config: PreTrainedConfig) -> list[str]:
    all_slide = is_wrapped(config) and getattr(config, "sliding_window", None)
    usual = "sliding_attention" if all_slide else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def attention_layers(config: PreTrainedConfig) -> list[int]:
    return [layer for layer, kind in enumerate(layer_types(config)) if kind != RECURRENT]


def recurrent_layers(config: PreTrainedConfig) -> list[int]:
    return [layer for layer, kind in enumerate(layer_types(config)) if kind == RECURRENT]


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    return config.sliding_window if layer_types(config)[layer] == "sliding_attention" else None


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def has_experts(config: PreTrainedConfig) -> bool:
    return is_wrapped(config) and bool(getattr(config, "num_experts_per_tok", None))


def feed_forward_width(config: PreTrainedConfig) -> int:
    """Returns the hidden units that one token passes in one block."""
    if not has_experts(config):
        return config.intermediate_size
    expert = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    return config.num_experts_per_tok * expert + getattr(config, "shared_expert_intermediate_size", 0)


def block_weights(config: PreTrainedConfig) -> int:
    """Returns the weights that one token is multiplied with in one block of attention and feed-forward."""
    queries = config.num_attention_heads * head_dim(config)
    keys = config.num_key_value_heads * head_dim(config)
    return config.hidden_size * (2 * queries + 2 * keys + 3 * feed_forward_width(config))


def rope_parameters(config: PreTrainedConfig, kind: str) -> dict[str, Any]:
    """Returns RoPE's parameters for this kind of layer. They are empty for a model without RoPE."""
    parameters = cast(dict[str, Any], getattr(config, "rope_parameters", None) or {})
    return parameters.get(kind, parameters)


def kv_bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """Returns the size of a token's keys and values in all layers."""
    return 2 * max(1, len(attention_layers(config))) * config.num_key_value_heads * head_dim(config) * dtype.itemsize
