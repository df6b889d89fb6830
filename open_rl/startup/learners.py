"""Builds the train module with its models: the policy, and if the settings call for them a reference and a critic."""

import dataclasses

import torch

from open_rl.model.compiler import forget_compiled
from open_rl.model.parallel import Parallelism
from open_rl.model.source import ModelSource
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import load_model
from open_rl.schedulers import build_scheduler
from open_rl.startup.plan import Plan
from open_rl.support.device import default_device
from open_rl.support.display import Task
from open_rl.support.halt import Halt
from open_rl.support.out_of_memory import needing_memory
from open_rl.support.stopwatch import Stopwatch
from open_rl.train_module import GRPOTrainModule
from open_rl.update.critic import Critic
from open_rl.update.micro_batches import Dealer
from open_rl.update.objective import Objective
from open_rl.update.optimizer import ModelOptimizer

_needing_memory = needing_memory(
    "loading the models", "Raise num_learners_per_node and fsdp_shard_degree, or use a smaller model."
)


@_needing_memory
def build_model(plan: Plan, parallelism: Parallelism, source: ModelSource, as_critic: bool = False) -> TreeTransformer:
    with Task(f"Loading {source.name}", None):
        dtype = getattr(torch, str(plan.config.model.model_dtype))
        return load_model(source, default_device(), dtype, parallelism.apply, as_critic)


@_needing_memory
def build_train_module(plan: Plan, halt: Halt) -> GRPOTrainModule:
    config, parallelism = plan.config, Parallelism.build(plan.config.learner)
    forget_compiled()
    settings = config.optimizer
    scheduler = build_scheduler(settings.lr_scheduler_type, total_steps=plan.steps, warmup_ratio=settings.warmup_ratio)
    model, reference, critic = build_model(plan, parallelism, plan.source), None, None
    if config.algorithm.uses_reference:
        reference = build_model(plan, parallelism, plan.source).requires_grad_(False)
    if plan.critic_source:
        values = build_model(plan, parallelism, plan.critic_source, as_critic=True)
        own_rate = dataclasses.replace(settings, learning_rate=config.critic.critic_learning_rate)
        critic = Critic(values, ModelOptimizer(values, own_rate, scheduler), config.critic)
    denominator: str | float = config.algorithm.loss_denominator
    if denominator == "constant":
        denominator = (
            config.rollout.samples_per_step * config.rollout.response_length / config.algorithm.num_mini_batches
        )
    return GRPOTrainModule(
        Objective(model, config.algorithm, config.rollout.temperature),
        ModelOptimizer(model, settings, scheduler),
        Dealer(plan.row_tokens, parallelism.dp_group, model.device, denominator),
        halt,
        Stopwatch(),
        reference,
        critic,
    )
