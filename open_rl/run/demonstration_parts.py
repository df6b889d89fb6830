"""Builds the train module and the loader of SFT and DPO from the plan."""

import functools
from contextlib import ExitStack

import torch

from open_rl.algorithms.relatives import RelativeLearner
from open_rl.algorithms.supervised import build_objective
from open_rl.demonstrations.batches import Batches
from open_rl.demonstrations.reference import with_reference
from open_rl.errors import InputError
from open_rl.learner.learner import Learner
from open_rl.learner.muon import OPTIMIZERS
from open_rl.learner.parallelism import Parallelism
from open_rl.model.compiler import forget_compiled
from open_rl.model.fingerprint import model_content
from open_rl.processes.halt import Halt
from open_rl.rewards.scorer import Scorer
from open_rl.run.demonstration_feed import DemonstrationFeed
from open_rl.run.plan import Plan
from open_rl.run.sampling_parts import build_tasks
from open_rl.run.training_parts import build_model, build_policy, build_train_module, start_sampler
from open_rl.stored.resume import Start
from open_rl.training.demonstration_loader import DemonstrationLoader
from open_rl.training.hooks import is_built_in, overrides
from open_rl.training.train_module import LearnerTrainModule, needing_memory_to_train
from open_rl.training.trainee import Trainee


def build_supervised(
    plan: Plan, start: Start, scorers: dict[str, Scorer], halt: Halt, stack: ExitStack
) -> tuple[LearnerTrainModule, DemonstrationLoader]:
    config = plan.config
    feed = plan.feed
    assert isinstance(feed, DemonstrationFeed)
    _refuse_hooks_of_rl(plan)
    parallelism = Parallelism.build(config.learner)
    forget_compiled()
    model, adapter = build_policy(plan, parallelism)
    policy = Learner(model, plan.row_tokens, parallelism.dp_group, adapter, OPTIMIZERS[config.optimizer.optim])
    trainee = Trainee(policy, build_objective(config.supervised), config.optimizer.peak_rate)
    train_module = build_train_module(plan, trainee, halt)

    batches = Batches(feed.rows, feed.batch_size, config.run.seed)
    held_out = {name: Batches(rows, feed.batch_size) for name, rows in feed.held_out.items()}
    if config.supervised.has_pairs:
        batches, held_out = _with_reference(plan, parallelism, policy, batches, held_out)
    sampler = start_sampler(plan, train_module, scorers, start.folder, halt, stack)
    loader = DemonstrationLoader(
        batches, held_out, sampler, build_tasks(plan), train_module.stopwatch, start.folder.path, policy.dp_group
    )
    return train_module, loader


@needing_memory_to_train
def _with_reference(
    plan: Plan, parallelism: Parallelism, policy: Learner, batches: Batches, held_out: dict[str, Batches]
) -> tuple[Batches, dict[str, Batches]]:
    """Adds the reference's log-probs to DPO's batches, from the cache where it has them.

    No checkpoint is loaded yet, so the policy is still the model that the run started from, and can be the reference.
    Another reference is loaded only if the cache lacks something, and is gone before training begins.
    """
    config = plan.config

    @functools.cache
    def reference() -> Learner:
        if plan.reference_source is None:
            return policy
        model = build_model(plan, parallelism, plan.reference_source).requires_grad_(False)
        return RelativeLearner(model, plan.row_tokens, parallelism.dp_group)

    source = plan.reference_source or plan.source
    device = torch.cuda.get_device_name() if plan.on_gpu else "cpu"
    arithmetic = config.model.model_dtype, config.learner, plan.lora is None, device, torch.__version__
    key = model_content(source).fingerprint, source.raw_config, arithmetic, config.model.mm_processor_kwargs
    batches = with_reference(batches, plan.steps, reference, key)
    return batches, {name: with_reference(own, own.per_pass, reference, key) for name, own in held_out.items()}


def _refuse_hooks_of_rl(plan: Plan) -> None:
    for name, callback in plan.callbacks.items():
        if overrides(callback, "post_score") and not is_built_in(callback):
            raise InputError(
                f"The callback {name} has post_score, which never runs with objective "
                f"{plan.config.supervised.objective}, since no training sample is scored. Remove it."
            )
