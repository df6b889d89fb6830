"""A checked run, with what follows from it. The parts are built from it, and never see it."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from olmo_core.train.callbacks import Callback

from open_rl.algorithms.row_columns import RowColumns
from open_rl.algorithms.teacher_context import TeacherContext
from open_rl.callbacks.eval import EvalCallback
from open_rl.config import Config
from open_rl.data.chat import PromptEncoder
from open_rl.data.prompts import MixedPrompts, PromptSet
from open_rl.learner.memory import Footprint
from open_rl.model.families import kv_bytes_per_token
from open_rl.model.lora import AdapterSpec
from open_rl.model.model_files import write_model_files
from open_rl.model.source import ModelSource
from open_rl.model.vision import build_tower
from open_rl.rewards.scorer import Scorer
from open_rl.run.feed import Feed
from open_rl.run.task_plan import TaskPlan
from open_rl.terminal.display import Activity

_ROOM_FOR_OPENINGS = 16384
"""Tokens for the prompt that an environment or an agent writes, unless `max_prompt_token_length` is set."""


class Demand(NamedTuple):
    """Prompts that will be sampled, and how long their samples may get."""

    task: TaskPlan
    prompts: PromptSet
    response_length: int
    setting: str
    """The setting that gives `response_length`."""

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
    def data_has_pictures(self) -> bool:
        return any(part.has_pictures for facts in (self.feed.trained, self.feed.evaluated) for part in facts.parts)

    @property
    def may_have_pictures(self) -> bool:
        """Whether pictures are in the data, or may come from the user's tools, environments or agent."""
        if self.source.processor is None or not self.source.processor.has_files:
            return False
        playing = (task.settings for task in self.tasks if not task.settings.data.ignore_images)
        return self.data_has_pictures or any(each.episodes.runs_users_code for each in playing)

    @property
    def vllm_shows_pictures(self) -> bool:
        """Whether vLLM gets pictures, or holds the text part alone. On a CPU its attention is always causal."""
        processor = self.source.processor
        return bool(processor and self.may_have_pictures and (self.on_gpu or not processor.sees_both_ways))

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
        """Returns a task's share of the prompts. It is exact, so that one task gives a whole number of samples."""
        total = sum(Fraction(each.weight) for each in self.tasks)
        return Fraction(task.weight) / total if total else Fraction(1, len(self.tasks))

    @property
    def samples_per_step(self) -> Fraction:
        """The samples in a step: on average, where the tasks' groups differ in size."""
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
        """The embedded engine's cache size, or None where it follows from the GPU's free memory."""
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
        """The context that an already running server must have. An environment's prompts get what it has to spare."""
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
        """The tokens of the longest training row. A sample that is longer than `pack_length` gets a row to itself."""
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
        if self.source.processor and self.may_have_pictures:
            # Every learner holds it whole, in float32. Trained, it also has a gradient and Adam's two moments.
            parameters = sum(each.numel() for each in build_tower(self.source.processor).parameters())
            others["vision tower"] = parameters * (16 if self.config.model.train_vision_tower else 4)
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
        """Starts each task's scorer, and returns them by task. `stack` ends them."""
        with Activity("Starting the rewards", None):
            scorers = {task.name: stack.enter_context(closing(task.start_scorer(load_model))) for task in self.tasks}
        for task in self.tasks:
            task.prove_a_sample(scorers[task.name])
        return scorers
