"""Estimates the peak of a learner's tensors. `benchmarks.memory` measures how close that comes."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.families import feed_forward_width, has_experts, head_dim, is_wrapped
from open_rl.model.logprobs import peak_logit_bytes
from open_rl.model.lora import AdapterSpec

STATE = "weights, gradients and Adam"


@dataclass
class Footprint:
    """One model on one learner. Sizes are in bytes."""

    config: PreTrainedConfig
    settings: LearnerSettings
    dtype: torch.dtype
    device_type: str
    has_gpu_layers: bool
    """Whether the layers are OLMo-core's own, which keep more for the backward pass than ours for a CPU."""
    lora: AdapterSpec | None = None

    def __post_init__(self) -> None:
        model = build_transformer(self.config, torch.float32)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.adapter_parameters = self.lora.size(model) if self.lora else 0
        blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in model.block_list()]
        others_share = 1 - 1 / self.settings.expert_parallel_degree
        experts = [
            sum(parameter.numel() for name, parameter in block.named_parameters() if ".experts." in name)
            for block in model.block_list()
        ]
        self._block = max(whole - others_share * own for whole, own in zip(blocks, experts, strict=True))
        """What a learner gathers of one."""
        self._outside = self.parameters - sum(blocks)
        self._has_head_norms = any(".q_norm." in name for name, _ in model.named_parameters())
        self._is_distributed = sum(self.settings.learners_by_node) > 1
        self._recomputes = self.settings.gradient_checkpointing and self.settings.activation_memory_budget == 1

    @property
    def weights(self) -> float:
        """This learner's share. Tensor parallelism leaves the embeddings whole."""
        size = self.dtype.itemsize if self.lora else 4
        split = (self.parameters - self._outside) / self.settings.tensor_parallel_degree
        return size * (split + self._outside) / self.settings.replicas_and_shards[1]

    @property
    def gradients(self) -> float:
        return 4 * self.adapter_parameters if self.lora else self.weights

    @property
    def state(self) -> float:
        """Adam's two moments are each as large as the gradients."""
        return self.weights + 4 * self.adapter_parameters + 3 * self.gradients

    def training(self, row_tokens: int) -> dict[str, float]:
        """Returns bytes by purpose at the peak: in the backward pass of the output layer, or of the last block."""
        config = self.config
        settings = self.settings
        tokens = row_tokens // settings.sequence_parallel_size
        share = 0 if self._recomputes else settings.activation_memory_budget
        kept = config.num_hidden_layers * max(share * self._block_activations, self._residual) + 2 * self._residual
        wide = self.dtype.itemsize * feed_forward_width(config) / settings.tensor_parallel_degree
        in_block = (share < 1) * self._block_activations + 2 * wide
        table = config.vocab_size * config.hidden_size
        logits = peak_logit_bytes(tokens, config.vocab_size, self.device_type)
        block = self._block / settings.tensor_parallel_degree
        # FSDP copies a block's gradient to float32 for the reduction, while that of the block before is under way.
        reducing = 2 * 4 * block if self._is_distributed and not self.lora else 0
        moments = [
            (self._in_use(table), tokens * kept + logits),
            (self._in_use(block) + reducing, tokens * (kept + in_block)),
        ]
        in_use, activations = max(moments, key=sum)
        return {STATE: self.state, "weights in use": in_use, "activations": activations}

    def _in_use(self, parameters: float) -> float:
        """Returns the copies of weights and gradients during the backward pass of a layer that has so many."""
        size = self.dtype.itemsize
        if self._is_distributed:  # It is gathered, as is the next block, and unless frozen has a whole gradient.
            return size * ((1 if self.lora else 2) * parameters + self._block / self.settings.tensor_parallel_degree)
        if self.lora:
            return 0
        if self.dtype == torch.float32:
            return 4 * parameters * self.has_gpu_layers  # Our layers for a CPU add to the gradient in place.
        return size * self.parameters + 4 * parameters  # Autocast keeps its casts.

    @property
    def _residual(self) -> int:
        """A token's bytes between blocks. Without FSDP the embeddings stay in float32, and so does this sum."""
        return self.config.hidden_size * (self.dtype.itemsize if self._is_distributed or self.lora else 4)

    @property
    def _block_activations(self) -> float:
        """A token's bytes that a block keeps for the backward pass."""
        config = self.config
        queries = config.num_attention_heads * head_dim(config)
        keys = config.num_key_value_heads * head_dim(config)
        is_lean = self.settings.compile_model or not (self.has_gpu_layers or is_wrapped(config))
        # The feed-forward keeps gate and up, then their product, and then the activation of the gate.
        feed_forward = feed_forward_width(config) * (
            3 if self.settings.compile_model else 2 if is_lean and not self.lora else 4
        )
        split = self.dtype.itemsize * (2 * queries + 2 * keys + feed_forward)
        # A lean norm keeps its input. Another keeps that and its result, in float32.
        split += self._has_head_norms * (queries + keys) * (self.dtype.itemsize if is_lean else 8)
        norms = 2 * (self._residual if is_lean else 8 * config.hidden_size)
        # Attention and the feed-forward each keep their input, and each of a token's experts its input and its output.
        copies = 2 + (2 * config.num_experts_per_tok if has_experts(config) else 0)
        if has_experts(config) and self.settings.expert_parallel_degree > 1:
            copies += config.num_experts_per_tok  # The outputs are kept again where they are weighed.
        return split / self.settings.tensor_parallel_degree + norms + copies * self.dtype.itemsize * config.hidden_size
