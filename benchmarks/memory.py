"""Compares `open-rl check`'s memory estimate with the measured peak of tensors, over shapes, lengths and settings.

    python -m benchmarks.memory

The peak comes from torch's profiler, over two rows and an update. One process stands for a rank among several: its
collectives move no data, and its tensors have their real sizes. "GPU layers" are OLMo-core's own, run on the CPU.
"""

import gc
import itertools

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from open_rl.learner.learner import Learner
from open_rl.learner.memory import Footprint
from open_rl.learner.micro_batch import MicroBatch
from open_rl.learner.optimizer import AdamParams
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.kernels.cpu_layers import use_cpu_kernels
from open_rl.model.kernels.cpu_products import accumulating_in_place
from open_rl.types import Datum

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "deep": ("llama", (128, 448, 16, 4, 2, 2000)),
    "wide": ("qwen3", (256, 768, 6, 8, 2, 4000)),
    "large vocabulary": ("olmo2", (128, 512, 6, 4, 4, 24000)),
    "narrow feed-forward": ("qwen2", (192, 256, 8, 6, 2, 8000)),
    "experts": ("qwen3_moe", (128, 128, 6, 8, 2, 8000)),
}
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 48}
EIGHT = {"num_learners_per_node": [8]}
RECOMPUTING = {"gradient_checkpointing": True}
# The type of computation, whether the layers are a GPU's, and the settings.
SETTINGS = {
    "plain": (torch.float32, False, {}),
    "checkpointed": (torch.float32, False, RECOMPUTING),
    "FSDP": (torch.float32, False, EIGHT),
    "bfloat16, GPU layers": (torch.bfloat16, True, {}),
    "bfloat16, GPU layers, FSDP": (torch.bfloat16, True, EIGHT),
    "the same, checkpointed": (torch.bfloat16, True, EIGHT | RECOMPUTING),
    "the same, sequence-parallel": (torch.bfloat16, True, EIGHT | RECOMPUTING | {"sequence_parallel_size": 2}),
    "FSDP, tensor-parallel": (torch.float32, True, EIGHT | {"tensor_parallel_degree": 2}),
}
LENGTHS = (128, 1024)


def make_config(shape: str):
    family, sizes = SHAPES[shape]
    fields = dict(zip(FIELDS, sizes, strict=True)) | (EXPERTS if shape == "experts" else {})
    return AutoConfig.for_model(family, **fields, head_dim=32, eos_token_id=0, pad_token_id=None)


def train(config, settings: LearnerSettings, dtype: torch.dtype, has_gpu_layers: bool, tokens: int) -> None:
    model = build_transformer(config, dtype)
    if not has_gpu_layers:
        use_cpu_kernels(model)
    parallelism = Parallelism.build(settings)
    parallelism.apply(model)
    model.to_empty(device="cpu")
    model.settle_on(torch.device("cpu"))
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.01)
    learner = Learner(model, tokens, parallelism.dp_group)
    ids = np.arange(tokens) % config.vocab_size
    datum = Datum.of(ids[:16], ids[16:]).with_inputs(weights=1.0)
    for _ in range(2):  # The second row finds the gradients in place.
        with accumulating_in_place():
            MicroBatch([datum], model).logprobs().sum().backward()
    learner.optim_step(AdamParams(1e-6), gradient_norm=1.0)


def measure(config, settings: LearnerSettings, dtype: torch.dtype, has_gpu_layers: bool, tokens: int) -> int:
    gc.collect()  # An earlier case's tensors would be counted as freed by this one.
    if (ranks := sum(settings.learners_by_node)) > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            train(config, settings, dtype, has_gpu_layers, tokens)
    finally:
        if ranks > 1:
            dist.destroy_process_group()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def compare(shape: str, name: str, tokens: int) -> tuple[float, int]:
    """Returns the estimate and the measured peak."""
    dtype, has_gpu_layers, values = SETTINGS[name]
    config = make_config(shape)
    settings = LearnerSettings(**values)
    footprint = Footprint(config, settings, dtype, "cpu", has_gpu_layers)
    estimate = sum(footprint.training(tokens).values())
    return estimate, measure(config, settings, dtype, has_gpu_layers, tokens)


def main() -> None:
    errors = []
    for shape, name, tokens in itertools.product(SHAPES, SETTINGS, LENGTHS):
        if shape == "experts" and "tensor-parallel" in name:
            continue
        estimate, peak = compare(shape, name, tokens)
        errors.append(estimate / peak - 1)
        sizes = f"{estimate / 2**20:6.0f} MiB for {peak / 2**20:6.0f}"
        print(f"{shape:20}{name:29}{tokens:5} tokens {sizes} {errors[-1]:+5.0%}", flush=True)
    print(f"{len(errors)} cases, from {min(errors):+.0%} to {max(errors):+.0%}.")


if __name__ == "__main__":
    main()
