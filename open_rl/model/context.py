"""How many tokens a model reads at once, where that is more than its config's `max_position_embeddings`."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from open_rl.errors import InputError
from open_rl.model.families import layer_types, rope_parameters

_ORIGINAL = "original_max_position_embeddings"


def longest_context(config: PreTrainedConfig, wanted: int | None, name: str) -> int:
    """Returns the most tokens that the model may read. `wanted` is the setting `max_position_embeddings`."""
    stretched = _yarn_context(config)
    context = max(config.max_position_embeddings, stretched or 0)
    if wanted is None or wanted <= context:
        return context
    if stretched:
        raise InputError(
            f"{name} has YaRN, which fixes its context at {context} tokens. Lower max_position_embeddings, or raise "
            "the factor of rope_scaling (or rope_parameters) in its config.json."
        )
    return wanted


def _yarn_context(config: PreTrainedConfig) -> int | None:
    """Returns the context that YaRN gives the model, or None without YaRN.

    Model cards have users add YaRN's factor to config.json, and leave max_position_embeddings as it was.
    """
    contexts = []
    for kind in layer_types(config):
        rope = rope_parameters(config, kind)
        if rope.get("rope_type") == "yarn":
            # Without a factor, transformers derives it from max_position_embeddings.
            contexts.append(int(rope[_ORIGINAL] * rope["factor"]) if rope["factor"] else config.max_position_embeddings)
    return min(contexts, default=None)


def context_fields(config: PreTrainedConfig, raw_config: dict[str, Any], context: int) -> dict[str, Any]:
    """Returns the fields with which a config.json states a longer context, and gives the same rotations as before."""
    fields: dict[str, Any] = {"max_position_embeddings": context}
    for field in ("rope_scaling", "rope_parameters"):
        if not raw_config.get(field):
            continue
        fields[field] = copy.deepcopy(raw_config[field])
        for kind in layer_types(config):
            # Where the original context is left out, transformers would take the new one for it.
            if original := rope_parameters(config, kind).get(_ORIGINAL):
                rope = fields[field].get(kind, fields[field])  # It is given for each kind of layer, or for all.
                rope.setdefault(_ORIGINAL, original)
    return fields
