"""How fast this machine multiplies and reads memory, and so how long a step of SmolLM2-135M takes at the least."""

import torch

from benchmarks import sides
from open_rl.devices.device import default_device
from open_rl.model.kernels.cpu_products import product

_BLOCK_WEIGHTS, _HEAD_WEIGHTS = 106_168_320, 49_152 * 576


def has_bfloat16():
    """Whether the device multiplies bfloat16 natively. Elsewhere that type is slower than float32."""
    return torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()


def _fastest(work, repeats):
    seconds = []
    for _ in range(5):
        started = sides.now()
        for _ in range(repeats):
            work()
        seconds.append((sides.now() - started) / repeats)
    return min(seconds)


def rates(dtype):
    """Returns the best FLOP/s of either library on one of the model's matrices, and the bytes a second read."""
    count = 16_384 if torch.cuda.is_available() else 1200
    rows, weight = (torch.randn(size, 576, device=default_device(), dtype=dtype) for size in (count, 1536))
    seconds = min(_fastest(lambda: product(rows, weight), 20), _fastest(lambda: rows @ weight.T, 20))
    large = torch.ones(2**26, device=default_device())
    return {"flop_rate": 2 * count * weight.numel() / seconds, "byte_rate": large.nbytes / _fastest(large.sum, 3)}


def least_seconds(ours, decoding_passes, dtype):
    """Returns what the weights' products must take. Attention is left out, so the true limit is nearer.

    A token costs 2 FLOP a weight to sample or prefill, and 6 to train. A decoding pass also reads every weight.
    """
    forward = 2 * (_BLOCK_WEIGHTS * ours["distinct"] + _HEAD_WEIGHTS * ours["tokens"]) / ours["flop_rate"]
    weights = _BLOCK_WEIGHTS + _HEAD_WEIGHTS
    decoding = 2 * weights * ours["tokens"] / ours["flop_rate"]
    reading = decoding_passes * weights * dtype.itemsize / ours["byte_rate"]
    return 4 * forward + max(0, reading - decoding)
