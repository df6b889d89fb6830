"""Checks and decides everything that needs no weights, and makes the Plan of it."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from open_rl.algorithms.own_estimator import load_estimator
from open_rl.algorithms.policy_loss import load_loss
from open_rl.algorithms.row_columns import RowColumns
from open_rl.algorithms.teacher_context import TeacherContext
from open_rl.config import Config
from open_rl.config.callbacks import build_callbacks
from open_rl.config.notices import tell_of_left_out, warn_of_no_overtaking
from open_rl.data.mixer import mixers_of
from open_rl.devices.device import gpu_memory, has_gpu
from open_rl.engines.vllm.process import lora_arguments
from open_rl.errors import InputError, naming
from open_rl.files.lookup import refuse_clashing_neighbours
from open_rl.model.architecture import build_transformer
from open_rl.model.source import ModelSource, open_model, open_relative
from open_rl.rewards.selection import VerifierChoice
from open_rl.run.demonstration_feed import plan_demonstrations
from open_rl.run.expert_settings import check_experts
from open_rl.run.feed import Feed
from open_rl.run.implied_settings import with_lora, with_machine_and_lengths
from open_rl.run.longer_rows import with_longer_rows
from open_rl.run.model_limits import check_lora_on_vllm, check_models, check_router_loss
from open_rl.run.picture_limits import check_pictures
from open_rl.run.plan import Demand, Plan
from open_rl.run.task_feed import TaskFeed
from open_rl.run.task_plan import TaskPlan, plan_tasks
from open_rl.stored.folder import RunFolder, check_writable

log = logging.getLogger(__name__)


def make_plan(config: Config, for_training: bool = True, for_a_cluster: bool = False) -> Plan:
    """Reads the model's files and the data, and checks the run.

    `for_a_cluster` plans for GPUs and folders that this machine need not have.
    """
    on_gpu = for_a_cluster or has_gpu()
    if not for_training and not config.has_eval:
        raise InputError("There is nothing to evaluate on. Set dataset_mixer_eval_list.")
    if not config.has_eval:
        for each in config.tasks:
            each.reward.refuse_unused(["code_keep_shown_rows"], "without an eval, since training never keeps such rows")
    for task in config.tasks:
        with naming(task.label):  # These refuse a wrong amount or name before the model and the data are read.
            mixers_of(task.data)
            VerifierChoice(task.reward)
    refuse_clashing_neighbours(_code_in_the_trainer(config))
    if for_training:
        _check_training(config)
        config = _with_what_the_loss_needs(config)
    if for_training and not for_a_cluster:
        _check_folders(config)
    callbacks = build_callbacks(config)
    source = open_model(config.model)
    if source.adapter and not for_training:
        config = config.with_values(use_peft=True)  # Merged into bfloat16, most of it would be rounded away.
    config, source = with_lora(config, source)
    config, feed, tasks = _read_data(config, source, for_training, on_gpu)
    chooses_rows = config.learner.pack_length is None
    config = with_machine_and_lengths(config, feed, on_gpu)
    tell_of_left_out(config)
    warn_of_no_overtaking(config)

    plan = Plan(config, source, feed, tasks, callbacks, on_gpu=on_gpu)
    if for_training:
        check_router_loss(config, source)
        plan = _with_columns(_with_other_models(plan))
    if plan.lora and config.engine.uses_vllm:
        lora_arguments(plan.lora.rank, 1)  # Refuses a rank that vLLM cannot serve.
        check_lora_on_vllm(config, source, on_gpu)
    check_models(config, plan.sources)
    check_experts(config, plan.sources, on_gpu)
    check_pictures(plan, for_training)
    for demand in plan.demands:
        with naming(demand.task.settings.label):
            _check_length(plan, demand)
    if chooses_rows and for_training and not for_a_cluster and (gpu_bytes := gpu_memory()):
        return with_longer_rows(plan, gpu_bytes)
    return plan


def _read_data(
    config: Config, source: ModelSource, for_training: bool, on_gpu: bool
) -> tuple[Config, Feed, list[TaskPlan]]:
    if config.supervised.is_used:
        config, demonstrations = plan_demonstrations(config, source, for_training)
        return config, demonstrations, demonstrations.tasks
    config, tasks = plan_tasks(config, source, for_training, on_gpu)
    return config, TaskFeed(tasks, config.rollout.num_unique_prompts_rollout), tasks


def _code_in_the_trainer(config: Config) -> Iterator[Any]:
    """Returns the user's code that runs in this process, as the settings give it."""
    yield config.algorithm.loss_fn
    yield config.algorithm.advantage_estimator
    for callback in config.run.callbacks.values():
        yield callback.get("class") if isinstance(callback, Mapping) else callback
    for task in config.tasks:
        yield task.episodes.environment_kind
        if task.reward.reward_workers == 0:
            yield from task.reward.reward_fn


def _with_other_models(plan: Plan) -> Plan:
    """Opens the critic, the reference and the teacher, as far as the settings call for them."""
    config = plan.config
    algorithm = config.algorithm

    def opened(setting_name: str, name: str | None) -> ModelSource:
        return open_relative(name, setting_name, plan.source, config.model) if name else plan.source

    critic = reference = teacher = None
    if algorithm.has_critic:
        if config.critic.critic_warmup_steps >= plan.steps:
            log.warning("critic_warmup_steps covers all %d steps, so the policy is not trained.", plan.steps)
        critic = opened("critic_name_or_path", config.critic.critic_name_or_path)
    if algorithm.uses_reference or algorithm.ref_model_name_or_path:
        reference = opened("ref_model_name_or_path", algorithm.ref_model_name_or_path)
        if algorithm.ref_policy_update_freq and _shapes(reference) != _shapes(plan.source):
            raise InputError(
                f"ref_policy_update_freq mixes the policy's weights into the reference's, but {reference.name} has "
                "another architecture. Remove it, or ref_model_name_or_path."
            )
    if algorithm.teacher_name_or_path:
        teacher = opened("teacher_name_or_path", algorithm.teacher_name_or_path)
    elif algorithm.has_teacher and algorithm.teacher_model_kind != "live" and not plan.lora:
        teacher = plan.source
    return dataclasses.replace(plan, critic_source=critic, reference_source=reference, teacher_source=teacher)


def _with_columns(plan: Plan) -> Plan:
    """Checks the columns that the user's loss and the teacher read."""
    algorithm = plan.config.algorithm
    tasks = [task for task in plan.tasks if len(task.prompts)]
    if columns := load_loss(algorithm).columns:
        plan = dataclasses.replace(plan, columns_of_the_loss=RowColumns.of(columns, [task.prompts for task in tasks]))
    if not algorithm.teacher_context_key:
        return plan
    if any(task.episodes and task.episodes.brings_prompts for task in tasks):
        raise InputError(
            "teacher_context_key adds to a row's prompt, but an environment or an agent writes its own. "
            "Remove it, or use it with plain answers or tools."
        )
    context = TeacherContext(
        algorithm.teacher_context_key,
        algorithm.teacher_prompt_template,
        {task.name: task.encoder for task in tasks},
        (plan.teacher_source or plan.source).config.max_position_embeddings,
    )
    room = {task.name: task.header_tokens + task.sampling.max_tokens for task in tasks}
    context.check([task.prompts for task in tasks], room)
    return dataclasses.replace(plan, teacher_context=context)


def _with_what_the_loss_needs(config: Config) -> Config:
    """Turns the reference on if the user's loss reads its log-probs, and else drops its unused settings."""
    if "reference_logprobs" in load_loss(config.algorithm).inputs and not config.algorithm.uses_reference:
        return config.with_values(load_ref_policy=True)
    return config.without(config.algorithm.unused_of_the_reference()) if config.algorithm.has_own_loss else config


def _shapes(source: ModelSource) -> tuple[str, dict[str, torch.Size]]:
    parameters = build_transformer(source.config, torch.float32).named_parameters()
    return source.config.model_type, {name: value.shape for name, value in parameters}


def _check_training(config: Config) -> None:
    config.check_training()
    algorithm = config.algorithm
    load_estimator(algorithm)
    expects_a_bound = algorithm.changed("clip_lower", "clip_higher") or algorithm.loss_fn == "dppo"
    if expects_a_bound and algorithm.updates_per_step == 1 and not algorithm.use_vllm_logprobs:
        log.info("With one update a batch the ratio is 1, so nothing is clipped. See num_mini_batches and num_epochs.")


def _check_folders(config: Config) -> None:
    folder = RunFolder(config.run.folder)
    check_writable(folder.path, "output_dir")
    check_writable(folder.checkpoints(config.checkpoint.checkpoint_state_dir), "checkpoint_state_dir")


def _check_length(plan: Plan, demand: Demand) -> None:
    model = plan.source.config
    if demand.prompts.largest_token >= model.vocab_size:
        raise InputError(
            f"The tokenizer gives token {demand.prompts.largest_token}, but {plan.source.name} has only "
            f"{model.vocab_size}. Set tokenizer_name_or_path to the model's own tokenizer."
        )
    is_trained = demand.prompts is demand.task.prompts
    both = f"The longest prompt ({demand.longest_prompt} tokens) and {demand.setting} {demand.response_length}"
    shorter = (
        "drop long prompts with max_prompt_token_length"
        if is_trained
        else "drop long eval prompts with filter_eval_rows"
    )
    for source in plan.sources if is_trained else [plan.source]:
        if demand.tokens > source.config.max_position_embeddings:
            raise InputError(
                f"{both} exceed the context of {source.name}, {source.config.max_position_embeddings} tokens. "
                f"Lower {demand.setting}, {shorter}, or go beyond it with max_position_embeddings."
            )
    cache = plan.kv_cache_tokens
    if not plan.config.engine.uses_vllm and cache is not None and demand.tokens > cache:
        needed = math.ceil(demand.tokens * plan.kv_bytes_per_token / 2**30 * 1000) / 1000
        raise InputError(f"{both} do not fit the KV cache's {cache} tokens. Raise kv_cache_gib to {needed} or more.")
