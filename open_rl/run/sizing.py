"""Estimates a step's time on GPUs that this machine need not have, to choose a split of learners and engines.

Training is bound by its multiplications. Decoding is bound by memory: each token of a batch reads the weights once, and
every running sample's cache. The two sides work at the same time, so a step takes as long as the slower one.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from open_rl.engines.embedded.recurrent_cache import recurrent_bytes_per_sample
from open_rl.engines.vllm.model_arguments import USUAL_SEQUENCES, cache_room, weight_bytes
from open_rl.engines.vllm.splits import Split, splits
from open_rl.learner.packer import CostModel
from open_rl.run.expert_settings import expert_shapes, why_experts_do_not_divide
from open_rl.run.plan import Plan

STEPS_AHEAD = 4
"""Proposed for a run that has no `async_steps`."""
_USABLE_SHARE = 0.8  # Of a learner's GPU. The rest is for CUDA, NCCL and fragmentation.
_CHECKPOINTING_COST = 1.25
_COST_OF_DOUBLING_AN_ENGINE = 1.15  # For its all-reduces.
_ENGINE_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Assumptions:
    """What cannot be read from the settings or the model."""

    gpu_bytes: float
    flop_per_second: float
    """What one learner achieves without checkpointing."""
    bytes_per_second: float
    """What one GPU of an engine reads."""
    mean_length: float
    """An answer's mean length, in tokens."""
    signal_share: float
    """The share of groups whose rewards differ."""


class Estimate(NamedTuple):
    split: Split
    checkpoints: bool
    training_seconds: float
    sampling_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.training_seconds, self.sampling_seconds)


class Sizing:
    """The work of one step of a plan, and what it takes under each split."""

    def __init__(self, plan: Plan, assumed: Assumptions) -> None:
        self._plan = plan
        self._assumed = assumed
        config = plan.config
        model = plan.source.config
        samples = float(plan.samples_per_step)
        self._under_way = samples * (config.rollout.async_steps or STEPS_AHEAD)

        kept_share = assumed.signal_share if config.rollout.filters(config.algorithm) else 1
        self._sampled_tokens = samples * assumed.mean_length / (kept_share if config.rollout.active_sampling else 1)
        trained_tokens = self._sampled_tokens * kept_share

        # Long answers hold most of the tokens, so the average token comes later than half of the mean length.
        prompt = prompts_trained = 0.0
        for task in plan.tasks:
            if len(task.prompts):
                length = float(plan.share_of(task)) * (float(np.mean(task.prompts.lengths)) + task.header_tokens)
                prompt += length
                prompts_trained += length * trained_tokens / assumed.mean_length / task.group_size
        longest = float(plan.most_tokens_per_step) / samples
        context = round(prompt + min(0.75 * assumed.mean_length, longest / 2))

        without_token, with_token = CostModel.of(model).of_prefixes(np.array([context, context + 1]))
        self._forward_flop = 2 * float(with_token - without_token)
        self._training_flop = (trained_tokens + prompts_trained) * self._forward_flop * self._forward_passes()
        self._weight_bytes = weight_bytes(model, config.engine, config.model.model_dtype)
        self._cache_bytes = context * plan.kv_bytes_per_token
        self._state_bytes = recurrent_bytes_per_sample(model)
        self._longest_bytes = plan.context * plan.kv_bytes_per_token

    def _forward_passes(self) -> float:
        """Returns a token's training cost in forward passes. Other models count as the policy's size."""
        plan = self._plan
        epochs = plan.config.algorithm.num_epochs
        # A backward pass costs two, or one through frozen weights.
        passes = epochs * (2 if plan.lora else 3)
        if plan.reference_source:
            passes += 1
        if plan.config.algorithm.has_teacher:
            passes += 1
        if plan.critic_source:
            passes += 1 + 3 * epochs
        return passes

    def estimate(self, split: Split, checkpoints: bool) -> Estimate | None:
        """Estimates a step under this split. Returns None if an engine has no room for the longest sample."""
        assumed = self._assumed
        width = split.engine_width
        room = cache_room(self._plan.config.engine.gpu_share * assumed.gpu_bytes, width, self._weight_bytes)
        # With more GPUs than key-value heads, several GPUs hold and read each head's cache.
        copies = max(1, width // self._plan.source.config.num_key_value_heads)
        if room < copies * self._longest_bytes:
            return None
        sample_bytes = copies * self._cache_bytes + self._state_bytes
        running = max(1, min(self._under_way / split.engines, room / sample_bytes, USUAL_SEQUENCES))
        reading = (self._weight_bytes + running * sample_bytes) / assumed.bytes_per_second
        multiplying = running * self._forward_flop / assumed.flop_per_second
        token_seconds = max(reading, multiplying) / width * _COST_OF_DOUBLING_AN_ENGINE ** np.log2(width)
        sampling = self._sampled_tokens / (running * split.engines) * token_seconds
        training = self._training_flop / (split.learners * assumed.flop_per_second)
        return Estimate(split, checkpoints, training * (_CHECKPOINTING_COST if checkpoints else 1), sampling)

    def best(self, gpus: int) -> Estimate | None:
        """Returns the fastest split of the plan's nodes that fits their memory."""
        learner = self._plan.config.learner
        source = self._plan.source
        team = learner.tensor_parallel_degree * math.lcm(learner.sequence_parallel_size, learner.expert_parallel_degree)
        estimates: list[Estimate] = []
        for width in _ENGINE_WIDTHS:
            if source.config.num_attention_heads % width == 0:
                for split in splits(len(learner.learners_by_node), gpus, width, team):
                    estimates += filter(None, [self.estimate(split, False), self.estimate(split, True)])
        divided_experts = expert_shapes(source) if learner.expert_parallel_degree > 1 else []

        # Sizing the memory builds the model, so that is skipped where even more learners have had no room.
        most_learners_without_room = {False: 0, True: 0}  # Without checkpointing, and with it.
        for estimate in sorted(estimates, key=lambda each: (each.seconds, each.training_seconds)):
            if estimate.split.learners <= most_learners_without_room[estimate.checkpoints]:
                continue
            plan = self._with_split(estimate.split)
            if why_experts_do_not_divide(plan.config.learner, source.name, divided_experts):
                continue
            if learners_have_room(plan, self._assumed.gpu_bytes, estimate.checkpoints):
                return estimate
            most_learners_without_room[estimate.checkpoints] = estimate.split.learners
        return None

    def _with_split(self, split: Split) -> Plan:
        counts = list(split.learners_by_node)
        plan = _with_part(self._plan, "engine", engine="vllm", vllm_num_engines=split.engines)
        return _with_part(plan, "learner", num_learners_per_node=counts, fsdp_shard_degree=None, fsdp_num_replicas=None)


def learners_have_room(plan: Plan, gpu_bytes: float, checkpoints: bool) -> bool:
    engine = plan.config.engine
    share = _USABLE_SHARE * (1 - engine.gpu_share if engine.single_gpu_mode else 1)
    plan = _with_part(plan, "learner", gradient_checkpointing=checkpoints, activation_memory_budget=1.0)
    return sum(plan.memory().values()) <= share * gpu_bytes


def _with_part(plan: Plan, part: str, **values: object) -> Plan:
    changed = {part: dataclasses.replace(getattr(plan.config, part), **values)}
    return dataclasses.replace(plan, config=dataclasses.replace(plan.config, **changed))
