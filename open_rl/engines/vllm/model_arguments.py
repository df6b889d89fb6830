"""The arguments of `vllm serve` that follow from the model's layers and size."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from open_rl.engines.embedded.recurrent_cache import recurrent_bytes_per_sample
from open_rl.engines.settings import EngineSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.names import linear_layers

USUAL_SEQUENCES = 1024  # vLLM's default on an H100.
_FEWEST_SEQUENCES = 8
_WORKING_BYTES = 4 * 2**30  # On each GPU, for activations and CUDA graphs.


def lora_target_arguments(config: PreTrainedConfig, targets: Sequence[str] = ()) -> list[str]:
    """Names the kinds of layer that adapters may change: those of `targets`, or else every linear one.

    Left to itself, vLLM also wraps the routed experts, which we never adapt. That takes gigabytes for each adapter,
    and changes the names under which it loads their weights.
    """
    layers = targets or linear_layers(build_transformer(config, torch.float32))
    return ["--lora-target-modules", *sorted({name.rpartition(".")[2] for name in layers})]


def sequence_limit_arguments(config: PreTrainedConfig, settings: EngineSettings, dtype: str) -> list[str]:
    """Limits a hybrid's running samples to as many as have room for their recurrent states.

    On a GPU, vLLM refuses to start with a limit above its number of cache blocks. A sample's state fills about three
    of those, so this estimate may be well off and still be safe.
    """
    state_bytes = recurrent_bytes_per_sample(config)
    if not state_bytes or not torch.cuda.is_available():
        return []
    on_each_gpu = settings.gpu_share * torch.cuda.get_device_properties(0).total_memory
    room = cache_room(on_each_gpu, settings.vllm_tensor_parallel_size, weight_bytes(config, settings, dtype))
    sequences = min(USUAL_SEQUENCES, max(_FEWEST_SEQUENCES, int(room // state_bytes)))
    return [f"--max-num-seqs={sequences}"]


def weight_bytes(config: PreTrainedConfig, settings: EngineSettings, model_dtype: str | None) -> int:
    """Returns the size of an engine's weights. FP8 leaves the embeddings and the output layer as they are."""
    model = build_transformer(config, torch.float32)
    size = getattr(torch, settings.compute_dtype(model_dtype)).itemsize
    in_blocks = sum(parameter.numel() for block in model.block_list() for parameter in block.parameters())
    others = sum(parameter.numel() for parameter in model.parameters()) - in_blocks
    return in_blocks * (1 if settings.has_fp8_weights else size) + others * size


def cache_room(bytes_on_each_gpu: float, gpus: int, weights: int) -> float:
    """Returns the bytes that an engine has left for its cache."""
    return gpus * (bytes_on_each_gpu - _WORKING_BYTES) - weights
