"""Reads the config.json of an OLMo-core checkpoint as a Hugging Face config. What that cannot say is refused."""

import dataclasses
import importlib
from collections.abc import Collection
from typing import Any, NamedTuple

from olmo_core.config import Config
from olmo_core.nn.attention import AttentionConfig
from olmo_core.nn.transformer import TransformerBlockConfig, TransformerConfig

from open_rl.errors import InputError, first_line

# By the kind of block, and whether queries and keys are normalised: not, as a whole, or head by head.
_FAMILIES = {
    ("default", "none"): "llama",
    ("default", "head"): "qwen3",
    ("reordered_norm", "whole"): "olmo2",
    ("peri_norm", "head"): "gemma3_text",
}
_ARCHITECTURES = {"llama": "Llama", "qwen3": "Qwen3", "olmo2": "Olmo2", "olmo3": "Olmo3", "gemma3_text": "Gemma3"}
_RMS_NORMS = ("rms", "qwen_rms", "fused_rms", "cute_rms")
# These choose kernels, precision or starting weights, and leave the function that the weights compute as it is.
_WITHOUT_EFFECT = (
    *("dtype", "backend", "use_flash", "full_precision", "loss_implementation", "use_recompute_qkv_prep", "dropout"),
    *("init_method", "init_seed", "init_std", "embedding_init_std", "freeze_params"),
)


class _Layer(NamedTuple):
    """One block, in Hugging Face's terms."""

    shared: dict[str, Any]
    """What must be the same in every block."""
    window: int | None
    rope_theta: float
    rope_scaling: dict[str, Any] | None


def as_hf_config(experiment: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns Hugging Face's config.json for the one that OLMo-core's `ConfigSaverCallback` writes."""
    try:
        _refuse_foreign_classes(experiment["model"])
        model = TransformerConfig.from_dict(experiment["model"])
    except Exception as error:
        raise InputError(
            f"Cannot read the model in the config.json of {name} ({first_line(error)}). Use a checkpoint that is built "
            "from OLMo-core's own classes, or convert it to a Hugging Face model."
        ) from error
    try:
        config = _model_fields(model)
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"The OLMo-core checkpoint {name} is of no supported family: {first_line(error)}. "
            f"Use one that is built like {', '.join(_ARCHITECTURES)}."
        ) from None
    dataset = experiment.get("dataset") or {}
    context = (experiment.get("train_module") or {}).get("max_sequence_length") or dataset.get("sequence_length")
    if not context:
        raise InputError(
            f"The config.json of {name} does not give the model's context. Add train_module.max_sequence_length to it."
        )
    ids = {key: _tokenizer(experiment).get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {**config, **ids, "max_position_embeddings": context}


def _refuse_foreign_classes(value: Any) -> None:
    """OLMo-core imports and calls whatever a config names as its class, so a downloaded one could run code."""
    if isinstance(value, dict):
        if (name := value.get(Config.CLASS_NAME_FIELD)) is not None and not _is_config_of_a_layer(str(name)):
            raise ValueError(f"it names {name}, which is not the config of one of OLMo-core's layers")
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            _refuse_foreign_classes(each)


def _is_config_of_a_layer(name: str) -> bool:
    if not name.startswith("olmo_core.nn."):
        return False
    module, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(module), attribute, None)
    # A class that OLMo-core no longer has is not called. Its fields are read as a plain mapping.
    return found is None or (isinstance(found, type) and issubclass(found, Config))


def tokenizer_name(experiment: dict[str, Any]) -> str | None:
    return _tokenizer(experiment).get("identifier")


def _tokenizer(experiment: dict[str, Any]) -> dict[str, Any]:
    return (experiment.get("dataset") or {}).get("tokenizer") or experiment.get("tokenizer") or {}


def _model_fields(model: TransformerConfig) -> dict[str, Any]:
    known = ("d_model", "vocab_size", "n_layers", "block", "block_pattern", "block_overrides", "lm_head")
    _refuse_other_fields(model, (*known, "embed_scale", "tie_word_embeddings"))
    _refuse_other_fields(model.lm_head, ("layer_norm",))
    layers = [_layer(block, number, model) for number, block in enumerate(model.resolved_block_configs)]
    fields = dict(_common_value([layer.shared for layer in layers], "blocks"))
    _common_value([fields["rms_norm_eps"], _norm_eps(model.lm_head.layer_norm)], "norms' eps")
    family = fields["model_type"]
    if model.embed_scale != (model.d_model**0.5 if family == "gemma3_text" else None):
        raise ValueError(f"its embed_scale is {model.embed_scale}")

    sliding = [layer for layer in layers if layer.window]
    full = [layer for layer in layers if not layer.window] or sliding
    theta, scaling = _common_value([(layer.rope_theta, layer.rope_scaling) for layer in full], "RoPE settings")
    fields |= {"rope_theta": theta, "rope_scaling": scaling}
    if sliding or family == "gemma3_text":
        fields["layer_types"] = ["sliding_attention" if layer.window else "full_attention" for layer in layers]
    if sliding:
        fields |= _sliding_fields(sliding, family, theta, scaling)
    return {
        **fields,
        "architectures": [f"{_ARCHITECTURES[fields['model_type']]}ForCausalLM"],
        "vocab_size": model.vocab_size,
        "hidden_size": model.d_model,
        "num_hidden_layers": model.n_layers,
        "tie_word_embeddings": model.tie_word_embeddings,
    }


def _sliding_fields(layers: list[_Layer], family: str, theta: float, scaling: dict[str, Any] | None) -> dict[str, Any]:
    own = _common_value(layers, "sliding-window blocks")
    fields: dict[str, Any] = {"sliding_window": own.window}
    if family == "qwen3" and (own.rope_theta, own.rope_scaling) == (theta, scaling):
        return {**fields, "use_sliding_window": True}
    if family == "gemma3_text" and not own.rope_scaling:
        return {**fields, "rope_local_base_freq": own.rope_theta}
    if family == "olmo2" and not own.rope_scaling and own.rope_theta == theta:
        # transformers 5 gives `rope_theta` to the full layers alone.
        by_kind = {
            kind: {"rope_type": "default", "rope_theta": theta} for kind in ("sliding_attention", "full_attention")
        }
        return {**fields, "model_type": "olmo3", "rope_parameters": by_kind}
    raise ValueError("no such family has its sliding windows, or their RoPE settings")


def _layer(block: TransformerBlockConfig, number: int, model: TransformerConfig) -> _Layer:
    _refuse_other_fields(block, ("name", "sequence_mixer", "layer_norm", "feed_forward"))
    attention = block.sequence_mixer
    if not isinstance(attention, AttentionConfig) or attention.rope is None or block.feed_forward is None:
        raise ValueError(f"block {number} lacks attention with RoPE, or a dense feed-forward layer")
    sizes = ("n_heads", "n_kv_heads", "head_dim")
    _refuse_other_fields(attention, (*sizes, "bias", "rope", "qk_norm", "use_head_qk_norm", "sliding_window"))
    _refuse_other_fields(attention.rope, ("theta", "scaling"))
    _refuse_other_fields(block.feed_forward, ("hidden_size", "activation", "bias"))

    qk_norm = "none"
    if attention.qk_norm is not None:
        qk_norm = "head" if attention.use_head_qk_norm else "whole"
    family = _FAMILIES.get((str(block.name), qk_norm))
    if family is None:
        raise ValueError(f"it has {block.name} blocks whose QK-norm is {qk_norm}")
    head_dim = attention.head_dim or model.d_model // attention.n_heads
    norms = [norm for norm in (block.layer_norm, attention.qk_norm) if norm]
    activation = (
        "gelu_pytorch_tanh" if block.feed_forward.activation == "gelu_tanh" else str(block.feed_forward.activation)
    )
    shared = {
        "model_type": family,
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": head_dim,
        "attention_bias": attention.bias is not False,
        "intermediate_size": block.feed_forward.hidden_size,
        "rms_norm_eps": _common_value([_norm_eps(norm) for norm in norms], "norms' eps"),
        **({"mlp_bias": True} if block.feed_forward.bias is not False else {}),
    }
    if family == "gemma3_text":
        shared |= {"hidden_activation": activation, "query_pre_attn_scalar": head_dim}
    else:
        shared["hidden_act"] = activation

    window = None
    if attention.sliding_window and attention.sliding_window.should_use_swa(number, model.n_layers):
        window = attention.sliding_window.get_window_size(number, model.n_layers)
    scaling: Any = attention.rope.scaling
    if getattr(scaling, "attention_rescale_factor", 1) != 1:
        raise ValueError("its RoPE scaling has an attention_rescale_factor")
    return _Layer(shared, window, float(attention.rope.theta), scaling.to_hf_config() if scaling else None)


def _norm_eps(norm: Any) -> float:
    if norm is None or norm.name not in _RMS_NORMS or norm.bias is not False or norm.elementwise_affine is False:
        raise ValueError("one of its norms is no RMS norm with a gain and without a bias")
    return norm.eps or 1e-5


def _common_value(values: list[Any], subject: str) -> Any:
    """Returns the value that all have, and raises `ValueError` if they differ."""
    if any(value != values[0] for value in values):
        raise ValueError(f"its {subject} differ from each other")
    return values[0]


def _refuse_other_fields(config: Any, known: Collection[str]) -> None:
    """Refuses any field that is set and not known, so also one that a later OLMo-core adds."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_off = value is None or value is False or value == field.default
        if not is_off and field.name not in (*known, *_WITHOUT_EFFECT):
            raise ValueError(f"it sets {field.name} to {value!r:.60}")
