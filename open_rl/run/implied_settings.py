"""Fills in the settings that follow from the model, the data and the machine."""

import dataclasses
import logging
from typing import Any

import numpy as np

from open_rl.config import Config
from open_rl.devices.device import default_dtype_name
from open_rl.model.lora import resolve_spec
from open_rl.model.source import ModelSource
from open_rl.run.model_limits import tell_what_lora_leaves_out
from open_rl.run.task_plan import TaskPlan

log = logging.getLogger(__name__)

# Tokens beside the prompt from which a row keeps the device busy.
_BUSY_ROW = {"cpu": 512, "cuda": 4096}
_SHORT_PROMPT = 512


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


def with_machine_and_lengths(config: Config, tasks: list[TaskPlan], on_gpu: bool) -> Config:
    """Fills in the settings that follow from the machine and the data. Nothing changes a setting after this."""
    return config.with_values(
        model_dtype=config.model.model_dtype or default_dtype_name(on_gpu),
        engine="vllm" if config.engine.uses_vllm else "embedded",
        compile_model=config.learner.compiles(on_gpu),
        pack_length=config.learner.pack_length or max(_row_length(task, on_gpu) for task in tasks),
    )


def _row_length(task: TaskPlan, on_gpu: bool) -> int:
    prompts = task.prompts
    # A few very long prompts get rows of their own, and must not make every row need their memory.
    usual = int(np.quantile(prompts.lengths, 0.9)) if len(prompts) else 0
    longest_prompt = min(prompts.longest, max(usual, _SHORT_PROMPT)) + task.header_tokens
    # Each row computes its prompt anew. This keeps that to a quarter of the row.
    return longest_prompt + max(task.sampling.max_tokens, 3 * longest_prompt, _BUSY_ROW["cuda" if on_gpu else "cpu"])
