"""Proves that an engine holds the weights that it was sent."""

import re
from collections import Counter

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# From our names and vLLM's to those under which the sums are compared. They apply in order.
_FUSED = {
    r"\.(base_layer|routed_experts)\.": ".",  # vLLM's wrappers.
    r"\.experts\.\d+\.(gate|up)_proj\.weight": ".experts.w13_weight",
    r"\.experts\.\d+\.down_proj\.weight": ".experts.w2_weight",
    r"\.linear_attn\.[qkvg]_proj\.": ".linear_attn.in_proj_qkvg.",
    r"\.in_proj_(qkv|z)\.": ".in_proj_qkvz.",
    r"\.in_proj_[ba]\.": ".in_proj_ba.",
    r"\.[qkv]_conv1d\.": ".conv1d.",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
}
# With more workers than key heads, several workers hold each.
_REPEATED = re.compile(r"(?<!linear_attn)\.[kv]_proj\.")


def checksum(tensor: Tensor) -> int:
    """Returns the sum of the elements' bit patterns. It is the same however a tensor is fused, split or padded."""
    bits = tensor.detach().flatten().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
    if bits.is_cuda:
        return int(sum(piece.sum() for piece in bits.split(2**24)))
    return int(bits.numpy().sum(dtype="int64"))  # torch would first copy it to 64 bits.


def _fused(sums: dict[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, value in sums.items():
        for pattern, replacement in _FUSED.items():
            name = re.sub(pattern, replacement, name)
        totals[name] += value
    return totals


def adapter_mismatches(sent: dict[str, int], held: list[dict[str, int]]) -> list[str]:
    """Returns the matrices that any worker does not hold as sent. Each holds them whole."""
    expected = _fused(sent)
    workers = [_fused(sums) for sums in held]
    return sorted(
        {name for sums in workers for name in expected.keys() | sums.keys() if sums.get(name) != expected.get(name)}
    )


def mismatches(sent: dict[str, int], held: list[dict[str, int]], config: PreTrainedConfig) -> list[str]:
    """Returns the parameters that the workers do not hold as sent. vLLM fuses, splits or repeats some."""
    repeats = max(1, len(held) // config.num_key_value_heads)
    expected = _fused({name: value * (repeats if _REPEATED.search(name) else 1) for name, value in sent.items()})
    workers = [_fused(sums) for sums in held]
    if config.tie_word_embeddings and "lm_head.weight" in workers[0]:
        expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    return [
        name
        for name in sorted(expected.keys() | workers[0].keys())
        if name not in expected
        or name not in workers[0]
        or (
            sum(sums[name] for sums in workers) != expected[name]
            and any(sums[name] != expected[name] for sums in workers)
        )
    ]
