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
        self._gathered_block = max(whole - others_share * own for whole, own in zip(blocks, experts, strict=True))
        """The parameters that a learner gathers of the largest block. Other learners' experts are not among them."""
        self._outside_blocks = self.parameters - sum(blocks)
        self._has_head_norms = any(".q_norm." in name for name, _ in model.named_parameters())
        self._is_distributed = sum(self.settings.learners_by_node) > 1
        self._recomputes = self.settings.gradient_checkpointing and self.settings.activation_memory_budget == 1

    @property
    def weights(self) -> float:
        """This learner's share of the weights. Tensor parallelism leaves the embeddings whole."""
        size = self.dtype.itemsize if self.lora else 4
        split = (self.parameters - self._outside_blocks) / self.settings.tensor_parallel_degree
        return size * (split + self._outside_blocks) / self.settings.replicas_and_shards[1]

    @property
    def gradients(self) -> float:
        return 4 * self.adapter_parameters if self.lora else self.weights

    @property
    def state(self) -> float:
        """The weights, their gradients, and Adam's two moments, which are each as large as the gradients."""
        return self.weights + 4 * self.adapter_parameters + 3 * self.gradients

    def training(self, row_tokens: int) -> dict[str, float]:
        """Returns bytes by purpose at the peak: in the backward pass of the output layer, or of the last block."""
        config = self.config
        settings = self.settings
        tokens = row_tokens // settings.sequence_parallel_size
        kept_share = 0 if self._recomputes else settings.activation_memory_budget
        kept_by_a_block = max(kept_share * self._block_activations, self._residual)
        kept = config.num_hidden_layers * kept_by_a_block + 2 * self._residual
        wide = self.dtype.itemsize * feed_forward_width(config) / settings.tensor_parallel_degree
        recomputed = self._block_activations if kept_share < 1 else 0
        in_block = recomputed + 2 * wide
        table = config.vocab_size * config.hidden_size
        logits = peak_logit_bytes(tokens, config.vocab_size, self.device_type)
        block = self._gathered_block / settings.tensor_parallel_degree
        # FSDP copies a block's gradient to float32 for the reduction, while that of the block before is under way.
        reducing = 2 * 4 * block if self._is_distributed and not self.lora else 0
        peaks = [
            (self._weights_in_use(table), tokens * kept + logits),
            (self._weights_in_use(block) + reducing, tokens * (kept + in_block)),
        ]
        in_use, activations = max(peaks, key=sum)
        return {STATE: self.state, "weights in use": in_use, "activations": activations}

    def _weights_in_use(self, parameters: float) -> float:
        """Returns the copies of weights and gradients during the backward pass of a layer of this size."""
        size = self.dtype.itemsize
        if self._is_distributed:  # It is gathered, as is the next block, and unless frozen has a whole gradient.
            copies = 1 if self.lora else 2
            return size * (copies * parameters + self._gathered_block / self.settings.tensor_parallel_degree)
        if self.lora:
            return 0
        if self.dtype == torch.float32:
            return 4 * parameters if self.has_gpu_layers else 0  # Our layers for a CPU add to the gradient in place.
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
        if self.settings.compile_model:
            wide_tensors = 3
        elif is_lean and not self.lora:
            wide_tensors = 2
        else:
            wide_tensors = 4
        split = self.dtype.itemsize * (2 * queries + 2 * keys + wide_tensors * feed_forward_width(config))
        # A lean norm keeps its input. Another keeps that and its result, in float32.
        if self._has_head_norms:
            split += (queries + keys) * (self.dtype.itemsize if is_lean else 8)
        norms = 2 * (self._residual if is_lean else 8 * config.hidden_size)
        # Attention and the feed-forward each keep their input, and each of a token's experts its input and its output.
        copies = 2 + (2 * config.num_experts_per_tok if has_experts(config) else 0)
        if has_experts(config) and self.settings.expert_parallel_degree > 1:
            copies += config.num_experts_per_tok  # The outputs are kept again where they are weighed.
        return split / self.settings.tensor_parallel_degree + norms + copies * self.dtype.itemsize * config.hidden_size
