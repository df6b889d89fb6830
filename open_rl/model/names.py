"""What a model's parameters are called: by OLMo-core, and by Hugging Face.

OLMo-core's converters need the whole state at once and have no names for Qwen2's biases, hence the table here.
"""

from torch import nn

from open_rl.model.interface import TreeModel
from open_rl.model.stored_form import VISION

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head"
_TOP_NAMES = {"embeddings": "model.embed_tokens", "lm_head.norm": "model.norm", "lm_head.w_out": "lm_head"}
_BLOCK_NAMES = {
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
}
_OLMO_NORMS = {"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}
_FAMILY_NAMES = {
    "olmo2": _OLMO_NORMS,
    "olmo3": _OLMO_NORMS,
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "post_feed_forward_norm": "post_feedforward_layernorm",
    },
}


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by OLMo-core's names, whatever wraps the blocks. A tied output layer is not listed."""
    return {_unwrapped(name): value for name, value in model.named_parameters()}


def linear_layers(model: TreeModel) -> dict[str, nn.Linear]:
    """Returns the linear layers by Hugging Face's names, such as `model.layers.0.mlp.up_proj`."""
    family = model.hf_config.model_type
    return {
        hf_name(f"{_unwrapped(name)}.weight", family).removesuffix(".weight"): module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }


def _unwrapped(name: str) -> str:
    return name.replace("._checkpoint_wrapped_module", "")


def hf_name(name: str, family: str) -> str:
    """Returns Hugging Face's name for one of OLMo-core's. Any other name, such as an adapter's, stays as it is."""
    module, _, kind = name.rpartition(".")
    if module in _TOP_NAMES:
        return f"{_TOP_NAMES[module]}.{kind}"
    if not name.startswith("blocks."):
        return name
    _, layer, module = module.split(".", 2)
    return f"model.layers.{layer}.{(_BLOCK_NAMES | _FAMILY_NAMES.get(family, {}))[module]}.{kind}"


def norm_offset(name: str, family: str) -> float:
    """Returns what to add to a stored parameter to get ours. Gemma stores a norm's gain minus one."""
    return 1.0 if family == "gemma3_text" and name.endswith("norm.weight") and not name.startswith(VISION) else 0.0
