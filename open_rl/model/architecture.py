"""Turns a Hugging Face config into an OLMo-core transformer, and refuses what that transformer would not honour."""

import dataclasses
from collections.abc import Collection
from typing import Any, cast

import torch
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.feed_forward import ActivationFunction, FeedForwardConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from open_rl.errors import InputError
from open_rl.model.blocks import BLOCKS, LayoutAttention
from open_rl.model.transformer import ReadoutHead, TreeTransformer

_OLMO = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
_HEAD_NORM = {"qk_norm": True, "use_head_qk_norm": True}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": _HEAD_NORM,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "gemma3_text": {"block_name": TransformerBlockType.peri_norm, **_HEAD_NORM},
}
_ACTIVATIONS = {
    "silu": ActivationFunction.silu,
    "swish": ActivationFunction.silu,
    "gelu_pytorch_tanh": ActivationFunction.gelu_tanh,
}
# The other kinds change their frequencies with the sequence's length, so a prefix could not be shared.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MUST_BE_OFF = (
    *("attention_dropout", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    *("quantization_config", "per_layer_config"),
)
# Fields that transformers reads outside the family's dataclass, and notes left by other tools.
_OTHER_KNOWN_FIELDS = {
    *("head_dim", "rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern"),
    *("model_type", "torch_dtype", "auto_map", "cache_implementation", "gradient_checkpointing", "is_llama_config"),
    *("transformers.js_config", "unsloth_fixed", "unsloth_version", "pretraining_tp", "partial_rotary_factor"),
}
_CLASSIFIER_FIELDS = ("num_labels", "classifier_dropout", "token_classification_bias")


def check_family(raw_config: dict[str, Any], name: str) -> None:
    if raw_config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{name} has model_type {raw_config.get('model_type')!r}, which is not supported. "
            f"Use a model of one of these families: {', '.join(FAMILIES)}."
        )


def check_config(
    config: PreTrainedConfig, raw_config: dict[str, Any], name: str, ignored: Collection[str], as_critic: bool
) -> None:
    def refuse(field: str, value: Any, fix: str) -> InputError:
        return InputError(f"The config of {name} sets {field} to {value!r}, which is not supported. {fix}")

    for field in _MUST_BE_OFF:
        if raw_config.get(field):
            raise refuse(field, raw_config[field], "Use a model without it.")
    known = (
        {field.name for field in dataclasses.fields(config)}
        | _OTHER_KNOWN_FIELDS
        | {*ignored, *(_CLASSIFIER_FIELDS if as_critic else ())}
    )
    for field, value in raw_config.items():
        if value and field not in known and not field.startswith("_"):
            raise refuse(field, value, f"If it changes nothing in the model, set ignore_config_fields {field}.")
    heads = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification") if as_critic else "ForCausalLM"
    if not all(architecture.endswith(heads) for architecture in config.architectures or []):
        raise refuse("architectures", config.architectures, "Use a causal language model.")
    if getattr(config, _activation_field(config)) not in _ACTIVATIONS:
        field = _activation_field(config)
        raise refuse(field, getattr(config, field), f"These are: {', '.join(_ACTIVATIONS)}.")
    for kind in set(layer_types(config)):
        if kind not in ("full_attention", "sliding_attention"):
            raise refuse("layer_types", kind, "Only full_attention and sliding_attention are.")
        rope = _rope_parameters(config, kind)
        if rope["rope_type"] not in _ROPE_TYPES:
            raise refuse("rope_type (in rope_scaling)", rope["rope_type"], f"These are: {', '.join(_ROPE_TYPES)}.")
        for factor in (rope.get("partial_rotary_factor"), raw_config.get("partial_rotary_factor")):
            if factor not in (None, 1):
                raise refuse("partial_rotary_factor", factor, "Use a model without it.")


def layer_types(config: PreTrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _activation_field(config: PreTrainedConfig) -> str:
    return "hidden_activation" if config.model_type == "gemma3_text" else "hidden_act"


def uses_yarn(config: PreTrainedConfig) -> bool:
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    return any(_rope_parameters(config, kind)["rope_type"] == "yarn" for kind in kinds)


def _rope_parameters(config: PreTrainedConfig, kind: str) -> dict[str, Any]:
    parameters = cast(dict[str, Any], config.rope_parameters)
    return parameters.get(kind, parameters)


def _rope_frequencies(config: PreTrainedConfig, kind: str) -> tuple[torch.Tensor, float]:
    rope = _rope_parameters(config, kind)
    dim = head_dim(config)
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    # OLMo-core's scalings lack some of transformers' options, so the frequencies come from the source.
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=None if rope is config.rope_parameters else kind)


def _olmo_config(config: PreTrainedConfig) -> TransformerConfig:
    olmo_config = TransformerConfig.llama_like(
        d_model=config.hidden_size,
        vocab_size=config.vocab_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        layer_norm_eps=config.rms_norm_eps,
        attn_backend=AttentionBackendName.torch,
        feed_forward=FeedForwardConfig(
            hidden_size=config.intermediate_size,
            bias=getattr(config, "mlp_bias", False),
            activation=_ACTIVATIONS[getattr(config, _activation_field(config))],
        ),
        **FAMILIES[config.model_type],
    )
    block = cast(Any, olmo_config.block)
    block.sequence_mixer.bias = config.model_type == "qwen2" or config.attention_bias
    return olmo_config


def build_transformer(config: PreTrainedConfig, compute_dtype: torch.dtype, as_critic: bool = False) -> TreeTransformer:
    """Returns the model on the meta device, without weights. A critic's output layer gives one value."""
    olmo_config = _olmo_config(config)
    is_gemma = config.model_type == "gemma3_text"
    model = TreeTransformer(
        d_model=olmo_config.d_model,
        vocab_size=olmo_config.vocab_size,
        n_layers=olmo_config.n_layers,
        block=olmo_config.block,
        lm_head=olmo_config.lm_head,
        embed_scale=config.hidden_size**0.5 if is_gemma else None,
        tie_word_embeddings=config.tie_word_embeddings and not as_critic,
        init_device="meta",
    )
    model.hf_config = config
    model.compute_dtype = compute_dtype
    if as_critic:
        model.lm_head.w_out = torch.nn.Linear(config.hidden_size, 1, device="meta")
    model.layer_types = layer_types(config)
    model.rope_frequencies = {kind: _rope_frequencies(config, kind) for kind in sorted(set(model.layer_types))}
    # OLMo-core's configs take no module class. These subclasses change only `forward`.
    model.lm_head.__class__ = ReadoutHead
    for layer, (block, kind) in enumerate(zip(model.blocks.values(), model.layer_types, strict=True)):
        block.__class__ = BLOCKS[type(block)]
        attention = cast(LayoutAttention, block.attention)
        attention.__class__ = LayoutAttention
        attention.layer = layer
        attention.scale = (config.query_pre_attn_scalar if is_gemma else head_dim(config)) ** -0.5
        attention.window_size = config.sliding_window if kind == "sliding_attention" else None
        if config.model_type == "qwen2":
            attention.w_out.register_parameter("bias", None)  # Qwen2 has biases on q, k and v only.
    return model
