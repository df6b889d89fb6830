"""Checks and decides the settings that are for mixtures of experts."""

import torch

from open_rl.config import Config
from open_rl.devices.device import default_dtype_name
from open_rl.errors import InputError
from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.divided_experts import shardable_dimension
from open_rl.model.families import WITH_EXPERTS
from open_rl.model.source import ModelSource


def replays_routing(config: Config, source: ModelSource, on_gpu: bool) -> bool:
    """Resolves `router_replay`. Unset, it is on where the sampler can report its routing, and may route otherwise."""
    if config.algorithm.router_replay is not None:
        return config.algorithm.router_replay
    engine = config.engine
    if (
        source.config.model_type not in WITH_EXPERTS
        or engine.vllm_server_urls
        or _why_vllm_cannot_report(config, on_gpu)
    ):
        return False
    dtype = config.model.model_dtype or default_dtype_name(on_gpu)
    return engine.uses_vllm or {dtype, engine.compute_dtype(dtype)} != {"float32"}


def _why_vllm_cannot_report(config: Config, on_gpu: bool) -> str | None:
    """Returns why the run's own vLLM engines cannot report their routing. A running server is asked later."""
    if config.engine.vllm_num_engines and not on_gpu:
        return "on a CPU"
    if config.engine.vllm_num_engines and not config.engine.vllm_enable_prefix_caching:
        return "without vllm_enable_prefix_caching"
    return None


def check_experts(config: Config, sources: list[ModelSource], on_gpu: bool) -> None:
    """Refuses settings for experts that the models do not allow. The first source is the policy."""
    mixtures = [source for source in sources if source.config.model_type in WITH_EXPERTS]
    only = f"only for the families {', '.join(WITH_EXPERTS)}, and {sources[0].name} is none of them. Remove it."
    if config.algorithm.router_replay and sources[0].config.model_type not in WITH_EXPERTS:
        raise InputError(f"router_replay is {only}")
    if config.algorithm.router_replay and (when := _why_vllm_cannot_report(config, on_gpu)):
        raise InputError(f"vLLM cannot report its routing {when}. Remove router_replay, or set vllm_num_engines to 0.")
    if config.learner.expert_parallel_degree > 1 and not mixtures:
        raise InputError(f"expert_parallel_degree is {only}")
    if config.learner.expert_parallel_degree > 1:
        for source in mixtures:
            if problem := why_experts_do_not_divide(config.learner, source.name, expert_shapes(source)):
                raise InputError(problem)


def expert_shapes(source: ModelSource) -> list[torch.Size]:
    """Returns the shape of each stack of experts' weights. This builds the model on the meta device."""
    parameters = build_transformer(source.config, torch.float32).named_parameters()
    return [stack.shape for name, stack in parameters if ".experts." in name]


def why_experts_do_not_divide(settings: LearnerSettings, model_name: str, shapes: list[torch.Size]) -> str | None:
    """Returns why stacks of these shapes cannot be divided among the learners, or None if they can."""
    degree = settings.expert_parallel_degree
    shards = settings.replicas_and_shards[1] // degree
    for shape in shapes:
        if shape[0] % degree:
            return f"expert_parallel_degree must divide the {shape[0]} experts of {model_name}. Change it."
        if shardable_dimension(shape, shards) is None:
            return (
                f"Each expert of {model_name} would be sharded over {shards} learners, which does not divide its "
                f"{shape[1]} x {shape[2]} weights. Change expert_parallel_degree, or fsdp_shard_degree."
            )
    return None
