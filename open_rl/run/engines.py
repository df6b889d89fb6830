"""Starts the engine that a command samples with."""

import functools
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from olmo_core.distributed.utils import get_rank

from open_rl.config import Config
from open_rl.engines.embedded.decoder import Decoder
from open_rl.engines.embedded.engine import EmbeddedEngine
from open_rl.engines.extra_arguments import extra_words
from open_rl.engines.interface import Engine
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.engines.vllm.lora_engine import AdapterSender, LoraEngine
from open_rl.engines.vllm.model_arguments import lora_target_arguments, sequence_limit_arguments
from open_rl.engines.vllm.process import (
    PICTURE_ARGUMENTS,
    lora_arguments,
    mask_arguments,
    routing_arguments,
    serve_arguments,
)
from open_rl.engines.vllm.server import Requirements
from open_rl.engines.vllm.start import start_engine
from open_rl.model.families import recurrent_layers
from open_rl.model.interface import TreeModel
from open_rl.model.lora import Adapter
from open_rl.model.model_files import files_for_vllm
from open_rl.model.source import ModelSource
from open_rl.model.vision import VisionTower
from open_rl.model.weights import hf_weights
from open_rl.processes.halt import Halt
from open_rl.run.plan import Plan
from open_rl.stored.folder import RunFolder
from open_rl.types import Sampling


class VLLMNeeds(NamedTuple):
    """What vLLM must be able to do."""

    context: int
    temperature: float
    """Any but 1 means that its log-probs must follow the temperature."""
    stops_at_text: bool
    lora_rank: int = 0
    adapters_at_once: int = 0
    lora_targets: tuple[str, ...] = ()
    """With none, an adapter may change any linear layer."""
    samplings: tuple[Sampling, ...] = ()
    """Each task's. An eval has its task's top-k."""
    tower: VisionTower | None = None
    """If it is shown pictures."""


def build_engine(
    plan: Plan, model: TreeModel, adapter: Adapter | None, folder: RunFolder, halt: Halt, stack: ExitStack
) -> Engine:
    config = plan.config
    if not config.engine.uses_vllm:
        decoder = Decoder(
            model,
            plan.source.tokenizer,
            plan.kv_cache_tokens,
            lambda: halt.cause is not None,
            config.engine.cuda_graphs,
            adapter,
            dtype=plan.sampler_dtype,
        )
        return EmbeddedEngine(decoder, halt)

    temperatures = {task.sampling.temperature for task in plan.tasks}
    needs = VLLMNeeds(
        plan.least_context if config.engine.vllm_server_urls else plan.context,
        temperature=min(temperatures - {1.0}, default=1.0),
        stops_at_text=any(task.sampling.stop_strings or task.settings.episodes.has_own_loop for task in plan.tasks),
        lora_rank=adapter.spec.rank if adapter else 0,
        # Samples of several steps may be running, each with its own version.
        adapters_at_once=config.rollout.most_steps_stale + 2,
        lora_targets=adapter.spec.targets if adapter else (),
        samplings=tuple(task.sampling for task in plan.tasks),
        tower=model.vision if plan.vllm_shows_pictures else None,
    )
    engine = start_vllm(config, plan.source, needs, folder, model.device, halt, stack)
    if adapter is None:
        return engine
    prefix = plan.source.as_base.text_prefix if needs.tower else None
    adapters = stack.enter_context(closing(AdapterSender(engine.pool, folder.path, prefix))) if engine.pool else None
    return LoraEngine(engine, functools.partial(hf_weights, model), adapter, adapters)


def start_vllm(
    config: Config,
    source: ModelSource,
    needs: VLLMNeeds,
    folder: RunFolder,
    device: torch.device,
    halt: Halt,
    stack: ExitStack,
) -> VLLMEngine:
    """Starts or joins the vLLM servers. The model's files must be in `folder`. Every rank must call this."""
    files = files_for_vllm(source, folder.model_files) if get_rank() == 0 and not needs.tower else folder.model_files
    is_hybrid = bool(recurrent_layers(source.config))
    dtype = str(config.model.model_dtype)
    needs_tokenizer = needs.stops_at_text or needs.tower is not None
    arguments = serve_arguments(config.engine, files, dtype, needs.context, needs_tokenizer, is_hybrid)
    arguments += PICTURE_ARGUMENTS if needs.tower else []
    arguments += sequence_limit_arguments(source.config, config.engine, dtype)
    arguments += mask_arguments(needs.samplings) + routing_arguments(needs.samplings)
    required = Requirements(
        source.config, needs.context, needs.temperature, samplings=needs.samplings, tower=needs.tower
    )
    required.rounds_without_bias = dtype == "float32" and config.engine.compute_dtype(dtype) == "bfloat16"
    if needs.lora_rank:
        arguments += lora_arguments(needs.lora_rank, needs.adapters_at_once)
        arguments += lora_target_arguments(source.config, needs.lora_targets)
        required.lora_rank = needs.lora_rank
    arguments += extra_words(config.engine.vllm_extra_args)
    learners = config.learner.learners_by_node
    return start_engine(config.engine, learners, arguments, required, source.tokenizer, folder, device, halt, stack)
