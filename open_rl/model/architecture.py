"""Builds the model that a Hugging Face config describes."""

from typing import Any, cast

import torch
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.feed_forward import ActivationFunction, FeedForwardConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from open_rl.model.blocks import BLOCKS, LayoutAttention
from open_rl.model.families import head_dim, is_wrapped, layer_types, rope_parameters
from open_rl.model.interface import TreeModel
from open_rl.model.transformer import ReadoutHead, TreeTransformer
from open_rl.model.wrapped import WrappedModel

_OLMO = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
_HEAD_NORM = {"qk_norm": True, "use_head_qk_norm": True}
_BLOCKS_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": _HEAD_NORM,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "gemma3_text": {"block_name": TransformerBlockType.peri_norm, **_HEAD_NORM},
}
ACTIVATIONS = {
    "silu": ActivationFunction.silu,
    "swish": ActivationFunction.silu,
    "gelu_pytorch_tanh": ActivationFunction.gelu_tanh,
}


def activation_field(config: PreTrainedConfig) -> str:
    return "hidden_activation" if config.model_type == "gemma3_text" else "hidden_act"


def _rope_frequencies(config: PreTrainedConfig, kind: str) -> tuple[torch.Tensor, float]:
    rope = rope_parameters(config, kind)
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
            activation=ACTIVATIONS[getattr(config, activation_field(config))],
        ),
        **_BLOCKS_BY_FAMILY[config.model_type],
    )
    block = cast(Any, olmo_config.block)
    block.sequence_mixer.bias = config.model_type == "qwen2" or config.attention_bias
    return olmo_config


def build_transformer(config: PreTrainedConfig, compute_dtype: torch.dtype, as_critic: bool = False) -> TreeModel:
    """Returns the model on the meta device, without weights. A critic's output layer gives one value."""
    build = WrappedModel if is_wrapped(config) else _on_olmo_core
    return build(config, compute_dtype, as_critic)


def _on_olmo_core(config: PreTrainedConfig, compute_dtype: torch.dtype, as_critic: bool) -> TreeTransformer:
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
