"""Proves that an engine holds the weights that it was sent."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

# From our names and vLLM's to those under which the sums are compared. They apply in order.
_FUSED = {
    r"^(model\.language_model|model\.text_model|language_model\.model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\.(vision_model\.)?": r"\2.",
    r"(\.(base_layer|routed_experts))+\.": ".",  # vLLM's wrappers.
    r"\.experts\.gate_up_proj$": ".experts.w13_weight",
    r"\.experts\.down_proj$": ".experts.w2_weight",
    r"\.linear_attn\.[qkvg]_proj\.": ".linear_attn.in_proj_qkvg.",
    r"\.in_proj_(qkv|z)\.": ".in_proj_qkvz.",
    r"\.in_proj_[ba]\.": ".in_proj_ba.",
    r"\.[qkv]_conv1d\.": ".conv1d.",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
}
# With more workers than key heads, several workers hold each.
_REPEATED = re.compile(r"^(?!.*vision_).*(?<!linear_attn)\.[kv]_proj\.")


def checksum(tensor: Tensor) -> int:
    """Returns the sum of the elements' bit patterns. It is the same however a tensor is fused, split or padded."""
    return int(_sum_on_device(tensor))


def _sum_on_device(tensor: Tensor) -> Tensor:
    bits = tensor.detach().flatten().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
    # Torch first copies what it sums to 64 bits. NumPy does not, and on a GPU pieces keep the copy small.
    if bits.is_cpu:
        return torch.tensor(bits.numpy().sum(dtype="int64"))
    sums = [piece.sum() for piece in bits.split(2**24)]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()


class Checksums:
    """The checksums of many tensors. They stay on the tensors' device, so the host waits only once, to read them."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]] = ()) -> None:
        self._sums: dict[str, Tensor] = {}
        self.add(tensors)

    def add(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self._sums[name] = _sum_on_device(tensor)

    def read(self) -> dict[str, int]:
        values: dict[str, int] = {}
        for device in {total.device for total in self._sums.values()}:
            names = [name for name, total in self._sums.items() if total.device == device]
            values.update(zip(names, torch.stack([self._sums[name] for name in names]).tolist(), strict=True))
        return values


def _fused(sums: dict[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, value in sums.items():
        for pattern, replacement in _FUSED.items():
            name = re.sub(pattern, replacement, name)
        totals[name] += value
    return totals


def adapter_mismatches(sent: dict[str, int], held: list[dict[str, int]]) -> list[str]:
    """Returns the matrices that any worker does not hold as sent. Each holds them whole."""
    return receipt_mismatches(_fused(sent), [_fused(sums) for sums in held])


def receipt_mismatches(sent: Mapping[str, int], received: Sequence[Mapping[str, int]]) -> list[str]:
    """Returns the tensors that any worker did not receive as sent. Each receives them whole."""
    wrong: set[str] = set()
    for sums in received:
        wrong.update(name for name in sent.keys() | sums.keys() if sums.get(name) != sent.get(name))
    return sorted(wrong)


def mismatches(
    sent: dict[str, int], held: list[dict[str, int]], config: PreTrainedConfig, is_quantised: bool = False
) -> list[str]:
    """Returns the parameters that the workers do not hold as sent. vLLM fuses, splits or repeats some.

    A quantised engine reports only the layers that it has left as they were.
    """
    repeats = max(1, len(held) // config.num_key_value_heads)
    expected = _fused({name: value * (repeats if _REPEATED.search(name) else 1) for name, value in sent.items()})
    workers = [_fused(sums) for sums in held]
    if config.tie_word_embeddings and "lm_head.weight" in workers[0]:
        expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    names = expected.keys() & workers[0].keys() if is_quantised else expected.keys() | workers[0].keys()
    wrong = []
    for name in sorted(names):
        if name not in expected or name not in workers[0]:
            wrong.append(name)
            continue
        is_split_among_them = sum(sums[name] for sums in workers) == expected[name]
        is_whole_on_each = all(sums[name] == expected[name] for sums in workers)
        if not (is_split_among_them or is_whole_on_each):
            wrong.append(name)
    return wrong


def unquantised_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Leaves out the layers whose weights are held in 8 bits or packed into integers, and their scales."""
    quantised = {
        name.rpartition(".")[0]
        for name, value in model.named_parameters()
        if value.element_size() == 1 or not value.is_floating_point()
    }
    return ((name, value) for name, value in model.named_parameters() if name.rpartition(".")[0] not in quantised)
