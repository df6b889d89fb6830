"""Refuses, before any weights are read, a config with something that the model would not honour."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from open_rl.errors import InputError
from open_rl.model.architecture import ACTIVATIONS, activation_field
from open_rl.model.families import RECURRENT, TESTED, is_wrapped, layer_types, rope_parameters

log = logging.getLogger(__name__)

# The other kinds change their frequencies with the sequence's length, so a prefix could not be shared.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MUST_BE_OFF = (
    *("attention_dropout", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    *("quantization_config", "per_layer_config", "transformers_weights"),
)
# Fields that transformers reads outside the family's dataclass, and notes left by other tools.
_OTHER_KNOWN_FIELDS = {
    *("head_dim", "rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern"),
    *("model_type", "torch_dtype", "auto_map", "cache_implementation", "gradient_checkpointing", "is_llama_config"),
    *("transformers.js_config", "unsloth_fixed", "unsloth_version", "pretraining_tp", "partial_rotary_factor"),
}
# SmolVLM's config has these from the code that trained it. transformers reads none of them.
_LEFT_IN_SMOLVLM = ("perceiver_config", "pixel_shuffle_factor", "use_resampler", "neftune_noise_alpha")
# Earlier versions of transformers wrote these defaults into the config of each part of a model.
_OF_GENERATION = (
    *("max_length", "length_penalty", "num_beams", "num_beam_groups", "num_return_sequences", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "typical_p"),
)
_CLASSIFIER_FIELDS = ("num_labels", "classifier_dropout", "token_classification_bias")
_NEEDED_FIELDS = ("hidden_size", "num_key_value_heads", "num_hidden_layers", "max_position_embeddings")


def check_family(raw_config: dict[str, Any], name: str, tries_untested: bool) -> None:
    family = raw_config.get("model_type")
    if family in TESTED:
        return
    if not tries_untested:
        raise InputError(
            f"{name} has model_type {family!r}, which is not supported. Use a model of one of these families: "
            f"{', '.join(TESTED)}. try_untested_family tries another, under a check against transformers."
        )
    log.warning(
        "%s is of the untested family %s. A short check against transformers is all that guards it.", name, family
    )


def refuse_what_must_be_off(raw_config: dict[str, Any], name: str) -> None:
    if raw_config.get("is_causal") is False:
        raise _refusal(name, "is_causal", False, "Use a causal language model.")
    for field in _MUST_BE_OFF:
        if raw_config.get(field):
            raise _refusal(name, field, raw_config[field], "Use a model without it.")


def check_config(
    config: PreTrainedConfig, raw_config: dict[str, Any], name: str, ignored: Collection[str], as_critic: bool
) -> None:
    refuse_what_must_be_off(raw_config, name)
    heads = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification") if as_critic else "ForCausalLM"
    if not all(architecture.endswith(heads) for architecture in config.architectures or []):
        raise _refusal(name, "architectures", config.architectures, "Use a causal language model.")
    if missing := [field for field in _NEEDED_FIELDS if not getattr(config, field, None)]:
        raise InputError(f"The config of {name} has no {missing[0]}. Use a model that is built like a Llama.")
    kinds = ("full_attention", "sliding_attention", *([RECURRENT] if is_wrapped(config) else []))
    for kind in set(layer_types(config)):
        if kind not in kinds:
            raise _refusal(name, "layer_types", kind, f"These are: {', '.join(kinds)}.")
        if (rope_type := rope_parameters(config, kind).get("rope_type", "default")) not in _ROPE_TYPES:
            raise _refusal(name, "rope_type (in rope_scaling)", rope_type, f"These are: {', '.join(_ROPE_TYPES)}.")
    if not is_wrapped(config):
        _check_for_olmo_core(config, raw_config, name, {*ignored, *(_CLASSIFIER_FIELDS if as_critic else ())})


def _check_for_olmo_core(config: PreTrainedConfig, raw_config: dict[str, Any], name: str, ignored: set[str]) -> None:
    """transformers' own modules read a config for themselves. For OLMo-core's we do, so we must know every field."""
    known = {field.name for field in dataclasses.fields(config)} | _OTHER_KNOWN_FIELDS | ignored
    known |= {*_LEFT_IN_SMOLVLM, *_OF_GENERATION}
    for field, value in raw_config.items():
        if value and field not in known and not field.startswith("_"):
            raise _refusal(name, field, value, f"If it changes nothing in the model, set ignore_config_fields {field}.")
    field = activation_field(config)
    if getattr(config, field) not in ACTIVATIONS:
        raise _refusal(name, field, getattr(config, field), f"These are: {', '.join(ACTIVATIONS)}.")
    for fields in (raw_config, *(rope_parameters(config, kind) for kind in layer_types(config))):
        if (factor := fields.get("partial_rotary_factor")) not in (None, 1):
            raise _refusal(name, "partial_rotary_factor", factor, "Use a model without it.")


def _refusal(name: str, field: str, value: Any, fix: str) -> InputError:
    return InputError(f"The config of {name} sets {field} to {value!r}, which is not supported. {fix}")
