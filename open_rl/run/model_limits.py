"""Refuses settings that one of the models does not allow."""

import logging

from open_rl.config import Config
from open_rl.errors import InputError
from open_rl.model.families import has_experts, is_wrapped, recurrent_layers
from open_rl.model.source import ModelSource
from open_rl.model.vllm_fields import refuse_what_vllm_misreads

log = logging.getLogger(__name__)


def check_models(config: Config, sources: list[ModelSource]) -> None:
    """Refuses parallelism and engines that one of the models does not allow. The first source is the policy."""
    policy = sources[0]
    learner = config.learner
    for source in sources:
        if is_wrapped(source.config) and learner.tensor_parallel_degree > 1:
            raise _refusal("tensor_parallel_degree", source, "FSDP spreads its weights too.")
        if recurrent_layers(source.config) and learner.sequence_parallel_size > 1:
            raise _refusal("sequence_parallel_size", source, "gradient_checkpointing saves memory on long rows too.")
        if (heads := source.config.num_key_value_heads) % learner.tensor_parallel_degree:
            raise InputError(
                f"tensor_parallel_degree must divide the model's {heads} key-value heads ({source.name}). Lower it."
            )
        if is_wrapped(source.config) and learner.activation_memory_budget < 1:
            raise _refusal("activation_memory_budget", source, "gradient_checkpointing works.")
    if (heads := policy.config.num_attention_heads) % config.engine.vllm_tensor_parallel_size:
        raise InputError(f"vllm_tensor_parallel_size must divide the model's {heads} attention heads. Change it.")
    if policy.is_multimodal and config.engine.vllm_server_urls:
        raise _refusal("vllm_server_urls", policy, "vllm_num_engines starts servers that hold its text part alone.")
    if config.engine.uses_vllm:
        refuse_what_vllm_misreads(policy.config, policy.name)


def check_lora_on_vllm(config: Config, policy: ModelSource, on_gpu: bool) -> None:
    if config.engine.vllm_num_engines and has_experts(policy.config) and not on_gpu:
        raise InputError("On a CPU, vLLM cannot serve LoRA on a mixture of experts. Set vllm_num_engines to 0.")


def tell_what_lora_leaves_out(source: ModelSource) -> None:
    if has_experts(source.config):
        log.warning("LoRA adapts linear layers. The routed experts of %s and their routers stay frozen.", source.name)


def _refusal(setting_name: str, source: ModelSource, instead: str) -> InputError:
    family = source.raw_config["model_type"]
    return InputError(
        f"{setting_name} is not supported for {family} models, such as {source.name}. Remove it. {instead}"
    )


def check_router_loss(config: Config, source: ModelSource) -> None:
    weight = getattr(source.config, "router_aux_loss_coef", None)
    if config.algorithm.router_aux_loss_coef is None and weight:
        raise InputError(
            f"TRL would add {weight:g} times a loss that balances the experts of {source.name}, and there is no such "
            "loss here. To train without it, set router_aux_loss_coef 0."
        )
