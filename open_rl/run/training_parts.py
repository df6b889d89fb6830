"""Builds the models, the train module and the Trainer from the plan. What is started, `stack` ends."""

import functools
from contextlib import ExitStack
from types import MappingProxyType

import torch
from olmo_core.train import Duration, LoadStrategy

from open_rl.algorithms.averaging import Averaging
from open_rl.algorithms.critic import Critic, ValueRegression
from open_rl.algorithms.episode import Episode
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.estimators import choose_estimator
from open_rl.algorithms.policy_gradient import PolicyGradient
from open_rl.algorithms.relatives import RelativeLearner
from open_rl.algorithms.teacher import Teacher, TeacherLearner, TopTokensTeacher, TurnEnds
from open_rl.devices.device import default_device
from open_rl.devices.out_of_memory import needing_memory
from open_rl.learner.learner import Learner
from open_rl.learner.muon import OPTIMIZERS
from open_rl.learner.parallelism import Parallelism
from open_rl.model.adapter_files import write_adapter
from open_rl.model.compiler import forget_compiled
from open_rl.model.interface import TreeModel
from open_rl.model.lora import Adapter
from open_rl.model.source import ModelSource
from open_rl.model.weights import load_model
from open_rl.processes.halt import Halt
from open_rl.processes.launcher import is_first_rank
from open_rl.processes.stopwatch import Stopwatch
from open_rl.rewards.scorer import Scorer
from open_rl.run.engines import build_engine
from open_rl.run.plan import Plan
from open_rl.run.sampling_parts import build_queue, build_sampler
from open_rl.stored.checkpoints import RunCheckpointer
from open_rl.stored.folder import RunFolder
from open_rl.stored.record import RunRecord
from open_rl.stored.resume import Start
from open_rl.tasks.sampler import Sampler
from open_rl.terminal.display import Activity
from open_rl.training.loader import RolloutLoader
from open_rl.training.model_state import MovingAverage
from open_rl.training.run_loader import RunLoader
from open_rl.training.schedulers import build_scheduler
from open_rl.training.train_module import LearnerTrainModule
from open_rl.training.trainee import Trainee
from open_rl.training.trainer import RLTrainer
from open_rl.types import Datum

_needing_memory = needing_memory(
    "loading the models", "Raise num_learners_per_node and fsdp_shard_degree, or use a smaller model."
)


@_needing_memory
def build_model(
    plan: Plan, parallelism: Parallelism, source: ModelSource, as_critic: bool = False, as_base: bool = False
) -> TreeModel:
    with Activity(f"Loading {source.name}", None):
        dtype = getattr(torch, str(plan.config.model.model_dtype))
        return load_model(source, default_device(), dtype, parallelism.apply, as_critic, as_base)


@_needing_memory
def build_policy(plan: Plan, parallelism: Parallelism) -> tuple[TreeModel, Adapter | None]:
    model = build_model(plan, parallelism, plan.source, as_base=plan.lora is not None)
    if model.vision and plan.config.model.train_vision_tower:
        model.vision.train(plan.config.learner.gradient_checkpointing)
    if plan.lora is None:
        return model, None
    if plan.source.adapter:
        return model, plan.source.adapter.load(model.device, is_trained=True)
    return model, Adapter.new(plan.lora, model, plan.config.run.seed)


@_needing_memory
def build_learners(
    plan: Plan, halt: Halt, has_new_reference: bool, scorers: dict[str, Scorer]
) -> tuple[LearnerTrainModule, list[Estimator]]:
    """Builds the policy's Learner, and if the settings call for them a reference's, a critic's and a teacher's.

    Returns the train module and the estimators, which drive them.
    """
    config = plan.config
    parallelism = Parallelism.build(config.learner)
    optimizer = OPTIMIZERS[config.optimizer.optim]
    forget_compiled()

    def learner(model: TreeModel, adapter: Adapter | None = None) -> Learner:
        return Learner(model, plan.row_tokens, parallelism.dp_group, adapter, optimizer)

    def relative(source: ModelSource, as_critic: bool = False) -> Learner:
        model = _build_relative(plan, parallelism, source, policy.model, as_critic)
        return RelativeLearner(model, plan.row_tokens, parallelism.dp_group, optimizer=optimizer)

    policy = learner(*build_policy(plan, parallelism))
    reference = critic = teacher = average = None
    if plan.base_is_reference:
        start = plan.source.adapter
        reference = learner(policy.model, start.load(policy.model.device) if start else None)
    elif plan.reference_source:
        reference = relative(plan.reference_source)
    if config.algorithm.has_teacher:
        teacher = _build_teacher(plan, parallelism, policy)
        if config.algorithm.teacher_model_kind == "ema":
            average = MovingAverage(teacher.learner, config.algorithm.teacher_update_rate)
    if plan.critic_source:
        critic = Critic(relative(plan.critic_source, as_critic=True), config.critic)

    averaging = Averaging(config.algorithm, _denominator(plan))
    others = {}
    first_step = 1
    if critic:
        regression = ValueRegression(config.critic.value_clip, averaging)
        others["critic"] = Trainee(critic.learner, regression, config.critic.critic_learning_rate)
        first_step += config.critic.critic_warmup_steps
    trainee = Trainee(policy, PolicyGradient(config.algorithm, averaging), config.optimizer.peak_rate, first_step)
    train_module = build_train_module(plan, trainee, halt, reference, others, has_new_reference, teacher=average)
    of_rewards = choose_estimator(config.algorithm, critic, {name: each.weights for name, each in scorers.items()})
    return train_module, [each for each in (of_rewards, teacher, plan.columns_of_the_loss) if each]


def _build_relative(
    plan: Plan, parallelism: Parallelism, source: ModelSource, policy: TreeModel, as_critic: bool = False
) -> TreeModel:
    """Loads a reference, teacher or critic. A copy of the policy shares its frozen vision tower and its cache."""
    model = build_model(plan, parallelism, source, as_critic)
    if source is plan.source and not plan.config.model.train_vision_tower:
        model.vision = policy.vision
    return model if as_critic else model.requires_grad_(False)


def _build_teacher(plan: Plan, parallelism: Parallelism, policy: Learner) -> Teacher | TopTokensTeacher:
    """Builds the estimator that reads the teacher. The policy must still have its starting weights."""
    algorithm = plan.config.algorithm
    rows = plan.row_tokens, parallelism.dp_group
    ends = None
    if plan.teacher_source:
        frozen = _build_relative(plan, parallelism, plan.teacher_source, policy.model)
        if algorithm.teacher_name_or_path:
            ends = TurnEnds.of(plan.stop_ids, plan.encoder, plan.teacher_source)
        learner: Learner = TeacherLearner(frozen, *rows, policy, ends) if ends else RelativeLearner(frozen, *rows)
    elif policy.adapter and algorithm.teacher_model_kind != "live":
        learner = Learner(policy.model, *rows, policy.adapter.copy_to(policy.model.device))
    else:
        learner = policy

    def sequences_of(episode: Episode) -> list[Datum]:
        return plan.teacher_context.sequences_of(episode) if plan.teacher_context else episode.sequences

    if algorithm.distillation_topk:
        return TopTokensTeacher(learner, sequences_of, algorithm.distillation_topk, policy.model.vocab_size, ends)
    return Teacher(learner, sequences_of, algorithm.teacher_weight)


def build_train_module(
    plan: Plan,
    policy: Trainee,
    halt: Halt,
    reference: Learner | None = None,
    others: dict[str, Trainee] | None = None,
    has_new_reference: bool = False,
    teacher: MovingAverage | None = None,
) -> LearnerTrainModule:
    config = plan.config
    return LearnerTrainModule(
        policy,
        algorithm=config.algorithm,
        settings=config.optimizer,
        scheduler=build_scheduler(config.optimizer, plan.steps, config.algorithm.updates_in(plan.steps)),
        halt=halt,
        stopwatch=Stopwatch(),
        reference=reference,
        others=others or {},
        has_new_reference=has_new_reference,
        teacher=teacher,
    )


def _denominator(plan: Plan) -> str | float:
    config = plan.config
    denominator: str | float = config.algorithm.loss_denominator
    if denominator == "constant":
        most_tokens = float(plan.most_tokens_per_step)
        denominator = most_tokens / config.algorithm.num_mini_batches
    return denominator


def start_sampler(
    plan: Plan,
    train_module: LearnerTrainModule,
    scorers: dict[str, Scorer],
    folder: RunFolder,
    halt: Halt,
    stack: ExitStack,
) -> Sampler | None:
    """Writes the model's files, and starts the engine if anything is sampled."""
    if is_first_rank():
        plan.write_model_files(folder.model_files)
    if not plan.tasks:
        return None
    engine = build_engine(plan, train_module.model, train_module.policy.adapter, folder, halt, stack)
    return build_sampler(plan, engine, scorers, halt, stack)


def build_rl(
    plan: Plan, start: Start, scorers: dict[str, Scorer], halt: Halt, stack: ExitStack
) -> tuple[LearnerTrainModule, RolloutLoader]:
    train_module, estimators = build_learners(plan, halt, start.has_new_reference, scorers)
    sampler = start_sampler(plan, train_module, scorers, start.folder, halt, stack)
    assert sampler is not None
    loader = RolloutLoader(
        build_queue(plan, train_module.stopwatch),
        sampler,
        plan.config.algorithm,
        estimators,
        train_module.stopwatch,
        start.folder.path,
        train_module.dp_process_group,
    )
    stack.callback(loader.close)
    return train_module, loader


def build_trainer(
    plan: Plan, record: RunRecord, folder: RunFolder, train_module: LearnerTrainModule, loader: RunLoader, halt: Halt
) -> RLTrainer:
    config = plan.config
    checkpoint_dir = folder.checkpoints(config.checkpoint.checkpoint_state_dir)
    adapter = train_module.policy.adapter
    checkpointer = RunCheckpointer(
        work_dir=folder.path,
        record=record,
        model_files=folder.model_files,
        write_adapter=functools.partial(write_adapter, adapter, plan.source.as_base) if adapter else None,
    )
    return RLTrainer(
        work_dir=folder.path,
        train_module=train_module,
        data_loader=loader,
        device=train_module.model.device,
        save_folder=str(checkpoint_dir if "checkpointer" in plan.callbacks else folder.path),
        checkpointer=checkpointer,
        callbacks=dict(plan.callbacks),
        max_duration=Duration.steps(plan.steps),
        load_strategy=LoadStrategy.never,
        source=plan.source,
        eval_prompts=plan.eval_prompts,
        settings=MappingProxyType(config.values_without_credentials()),
        folder=folder,
        halt=halt,
        stopwatch=train_module.stopwatch,
    )
