"""Everything that can be checked and decided without loading weights. The parts are built from it, and never see it."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from olmo_core.train.callbacks import Callback

from open_rl.algorithms.own_estimator import load_estimator
from open_rl.algorithms.policy_loss import load_loss
from open_rl.algorithms.row_columns import RowColumns
from open_rl.algorithms.teacher_context import TeacherContext
from open_rl.callbacks.eval import EvalCallback
from open_rl.config import Config
from open_rl.config.callbacks import build_callbacks
from open_rl.config.notices import tell_of_left_out, warn_of_no_overtaking
from open_rl.data.chat import PromptEncoder
from open_rl.data.mixer import mixers_of
from open_rl.data.prompts import MixedPrompts, PromptSet
from open_rl.devices.device import gpu_memory, has_gpu
from open_rl.engines.vllm.process import lora_arguments
from open_rl.errors import InputError, naming
from open_rl.files.lookup import refuse_clashing_neighbours
from open_rl.learner.memory import Footprint
from open_rl.model.architecture import build_transformer
from open_rl.model.families import kv_bytes_per_token
from open_rl.model.lora import AdapterSpec
from open_rl.model.model_files import write_model_files
from open_rl.model.source import ModelSource, open_model, open_relative
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.run.demonstration_feed import plan_demonstrations
from open_rl.run.feed import Feed
from open_rl.run.implied_settings import with_lora, with_machine_and_lengths
from open_rl.run.longer_rows import with_longer_rows
from open_rl.run.model_limits import check_lora_on_vllm, check_models, check_router_loss
from open_rl.run.task_feed import TaskFeed
from open_rl.run.task_plan import TaskPlan, plan_tasks
from open_rl.stored.folder import RunFolder, check_writable
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_ROOM_FOR_OPENINGS = 16384


class Demand(NamedTuple):
    """Prompts that will be sampled, and how long their samples may get."""

    task: TaskPlan
    prompts: PromptSet
    response_length: int
    setting: str
    """The one that gives the length."""

    @property
    def longest_prompt(self) -> int:
        return self.prompts.longest + self.task.header_tokens

    @property
    def tokens(self) -> int:
        return self.longest_prompt + self.response_length


@dataclass(frozen=True)
class Plan:
    """A checked run: its resolved settings, model files, tasks and callbacks."""

    config: Config
    """With the settings that were left unset filled in."""
    source: ModelSource
    feed: Feed
    tasks: list[TaskPlan]
    """What is sampled. In SFT and DPO, that is at most an eval."""
    callbacks: dict[str, Callback]
    critic_source: ModelSource | None = None
    reference_source: ModelSource | None = None
    teacher_source: ModelSource | None = None
    """None also where the teacher shares the policy's model."""
    teacher_context: TeacherContext | None = None
    columns_of_the_loss: RowColumns | None = None
    on_gpu: bool = False

    @property
    def lora(self) -> AdapterSpec | None:
        settings = self.config.lora
        if not (settings.lora_r and settings.lora_alpha):  # With use_peft they are resolved.
            return None
        return AdapterSpec(settings.lora_r, settings.lora_alpha, tuple(settings.lora_target_modules))

    @property
    def base_is_reference(self) -> bool:
        """Whether the KL reference shares the policy's frozen model."""
        return self.lora is not None and self.reference_source is self.source

    @property
    def sources(self) -> list[ModelSource]:
        """Every model that training loads."""
        others = (self.critic_source, self.reference_source, self.teacher_source)
        return [self.source, *(each for each in others if each and each is not self.source)]

    @property
    def prompts(self) -> MixedPrompts:
        return MixedPrompts(task.prompts for task in self.tasks)

    @property
    def eval_prompts(self) -> MixedPrompts:
        return MixedPrompts(task.eval_prompts for task in self.tasks)

    @property
    def encoder(self) -> PromptEncoder:
        return self.feed.encoder

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.feed.stop_ids

    def share_of(self, task: TaskPlan) -> Fraction:
        """Returns its share of the prompts. It is exact, so that a step of one task has a whole number of samples."""
        total = sum(Fraction(each.weight) for each in self.tasks)
        return Fraction(task.weight) / total if total else Fraction(1, len(self.tasks))

    @property
    def samples_per_step(self) -> Fraction:
        """On average, where the tasks' groups differ in size."""
        return self._per_step(lambda task: task.group_size)

    @property
    def most_tokens_per_step(self) -> Fraction:
        """What an average step would sample if no sample stopped early."""
        return self._per_step(lambda task: task.group_size * task.sampling.max_tokens)

    def _per_step(self, per_prompt: Callable[[TaskPlan], int]) -> Fraction:
        mean = sum((self.share_of(task) * per_prompt(task) for task in self.tasks), Fraction())
        return self.config.rollout.num_unique_prompts_rollout * mean

    @property
    def steps(self) -> int:
        run = self.config.run
        batches = self.feed.batches_per_pass
        if run.total_episodes:
            return max(1, run.total_episodes // self.samples_per_step)
        if run.num_train_epochs:
            return math.ceil(run.num_train_epochs * max(1, math.floor(batches)))
        return run.num_training_steps or math.ceil(batches)

    @property
    def row_tokens(self) -> int:
        """Tokens in one forward pass. Rows are flat, so several side by side are one longer row."""
        return (self.config.learner.pack_length or 0) * self.config.learner.per_device_train_batch_size

    @property
    def sampler_dtype(self) -> torch.dtype:
        return getattr(torch, self.config.engine.compute_dtype(self.config.model.model_dtype))

    @property
    def kv_bytes_per_token(self) -> int:
        dtype = torch.float8_e4m3fn if self.config.engine.has_fp8_cache else self.sampler_dtype
        return kv_bytes_per_token(self.source.config, dtype)

    @property
    def kv_cache_tokens(self) -> int | None:
        """None where the embedded engine sizes its cache from the GPU's free memory."""
        engine = self.config.engine
        if engine.kv_cache_gib is None and self.on_gpu:
            return None
        return engine.kv_cache_bytes // self.kv_bytes_per_token

    @property
    def demands(self) -> list[Demand]:
        demands = []
        for task in self.tasks:
            demands.append(Demand(task, task.prompts, task.sampling.max_tokens, "response_length"))
            for callback in self.callbacks.values():
                if isinstance(callback, EvalCallback):
                    length = callback.sampling(task.sampling).max_tokens
                    demands.append(Demand(task, task.eval_prompts, length, "eval_response_length"))
        return [demand for demand in demands if len(demand.prompts)]

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its sample can have."""
        return self._context_with(_ROOM_FOR_OPENINGS)

    @property
    def least_context(self) -> int:
        """What a server that is running already must have. Openings then get the room that it has to spare."""
        return self._context_with(0)

    def _context_with(self, usual_room: int) -> int:
        needs = []
        for demand in self.demands:
            needs.append(demand.tokens)
            if demand.task.episodes and demand.task.episodes.brings_prompts:
                # What an environment or an agent adds to a prompt is not known yet.
                room = demand.task.settings.data.max_prompt_token_length or usual_room
                needs.append(min(demand.tokens + room, self.source.config.max_position_embeddings))
        return max(needs)

    @property
    def largest_context(self) -> int:
        """The most tokens that the models and the engine have room for."""
        limits = [source.config.max_position_embeddings for source in self.sources]
        if self.config.engine.uses_vllm:
            limits.append(self.context)
        elif self.kv_cache_tokens is not None:
            limits.append(self.kv_cache_tokens)
        return min(limits)

    @property
    def longest_row(self) -> int:
        """A sample that is longer than `pack_length` gets a row to itself."""
        return max(self.row_tokens, self.feed.longest)

    def footprint(self, source: ModelSource, lora: AdapterSpec | None = None) -> Footprint:
        dtype = getattr(torch, str(self.config.model.model_dtype))
        return Footprint(source.config, self.config.learner, dtype, "cuda" if self.on_gpu else "cpu", self.on_gpu, lora)

    def memory(self) -> dict[str, float]:
        """Returns a learner's bytes by purpose, while it trains or while it samples, whichever takes more."""
        policy = self.footprint(self.source, self.lora)
        frozen = {
            "reference": None if self.base_is_reference else self.reference_source,
            "teacher": self.teacher_source,
        }
        others = {name: self.footprint(source).weights for name, source in frozen.items() if source}
        if self.critic_source:
            others["critic"] = self.footprint(self.critic_source).state
        training = policy.training(self.longest_row)
        if self.config.engine.uses_vllm or not self.tasks:
            return training | others
        in_a_step = self._per_step(lambda task: task.prompts.longest) + self.most_tokens_per_step
        tokens = math.ceil(in_a_step / sum(self.config.learner.learners_by_node))
        # On a GPU the cache takes what is free, and samples take turns in it.
        tokens = min(tokens, self.kv_cache_tokens or self.context)
        sampling = {
            "weights and Adam": policy.state - policy.gradients,
            "gathered model for sampling": policy.parameters * self.sampler_dtype.itemsize,
            "KV cache" if self.kv_cache_tokens else "KV cache at the least": tokens * self.kv_bytes_per_token,
        }
        return max(training, sampling, key=lambda sizes: sum(sizes.values())) | others

    def write_model_files(self, folder: Path) -> None:
        encoder = self.encoder
        has_plain_prompts = encoder.is_plain or encoder.settings.apply_chat_template == "messages"
        bos_before_text = encoder.add_bos and has_plain_prompts and not encoder.tokenizer_adds_bos
        write_model_files(self.source, folder, self.stop_ids, encoder.template_to_export, bos_before_text)

    def start_scorers(self, stack: ExitStack, load_model: bool = True) -> dict[str, Scorer]:
        """Returns each task's, which `stack` ends."""
        with Activity("Starting the rewards", None):
            scorers = {task.name: stack.enter_context(closing(task.start_scorer(load_model))) for task in self.tasks}
        for task in self.tasks:
            task.prove_a_sample(scorers[task.name])
        return scorers


def make_plan(config: Config, for_training: bool = True, for_a_cluster: bool = False) -> Plan:
    """`for_a_cluster` plans for GPUs and folders that this machine need not have."""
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
    config, feed, tasks = _read_data(config, source, for_training)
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
    for demand in plan.demands:
        with naming(demand.task.settings.label):
            _check_length(plan, demand)
    if chooses_rows and for_training and not for_a_cluster and (gpu_bytes := gpu_memory()):
        return with_longer_rows(plan, gpu_bytes)
    return plan


def _read_data(config: Config, source: ModelSource, for_training: bool) -> tuple[Config, Feed, list[TaskPlan]]:
    if config.supervised.is_used:
        config, demonstrations = plan_demonstrations(config, source, for_training)
        return config, demonstrations, demonstrations.tasks
    config, tasks = plan_tasks(config, source, for_training)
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
