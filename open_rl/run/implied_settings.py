"""Fills in the settings that follow from the model, the data and the machine."""

import dataclasses
import logging
from typing import Any

from open_rl.config import Config
from open_rl.devices.device import default_dtype_name
from open_rl.model.lora import resolve_spec
from open_rl.model.source import ModelSource
from open_rl.run.feed import Feed
from open_rl.run.model_limits import tell_what_lora_leaves_out

log = logging.getLogger(__name__)


def with_lora(config: Config, source: ModelSource) -> tuple[Config, ModelSource]:
    """Fills in the adapter's settings. Without use_peft, an adapter that was named as the model is merged into it."""
    if not config.lora.use_peft:
        if source.adapter:
            log.info("%s is merged into %s. use_peft would keep it an adapter.", source.adapter.folder, source.name)
        return config, source.as_merged()
    tell_what_lora_leaves_out(source)
    settings = config.lora
    if source.adapter:  # Its own shape wins over a peer's default one.
        unset: dict[str, Any] = dict.fromkeys(config.defaults.keys() & {"lora_r", "lora_alpha", "lora_target_modules"})
        settings = dataclasses.replace(settings, **unset)
    spec = resolve_spec(settings, source.config, source.adapter.spec if source.adapter else None)
    return config.with_values(lora_r=spec.rank, lora_alpha=spec.alpha, lora_target_modules=spec.targets), source


def with_machine_and_lengths(config: Config, feed: Feed, on_gpu: bool) -> Config:
    """Fills in the settings that follow from the machine and the data. Nothing changes a setting after this."""
    return config.with_values(
        model_dtype=config.model.model_dtype or default_dtype_name(on_gpu),
        engine="vllm" if config.engine.uses_vllm else "embedded",
        compile_model=config.learner.compiles(on_gpu),
        pack_length=config.learner.pack_length or feed.row_length(on_gpu),
    )
