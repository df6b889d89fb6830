"""LoRA: a frozen matrix W acts as W + (alpha / rank) B A, and only the small matrices A and B are trained.

An adapter is no part of the model. Every rank holds it whole, in float32, and it is applied for the length of a call.
One base model therefore serves any number of adapters, and without one it is the KL reference.

`peft` cannot stand in: it wraps modules, and so misses the matrices that our kernels multiply by themselves.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from transformers import PreTrainedConfig

from open_rl.errors import InputError, suggest
from open_rl.model.architecture import build_transformer
from open_rl.model.interface import TreeModel
from open_rl.model.kernels.cpu_products import FastLinear
from open_rl.model.names import EMBEDDINGS, HEAD, linear_layers
from open_rl.model.settings import LoraSettings

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class AdapterSpec:
    """The shape of an adapter."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    """As PEFT's `target_modules`: a layer is adapted if its name is one of these, or ends with one."""

    def __str__(self) -> str:
        targets = ", ".join(self.targets) if len(self.targets) < 20 else f"{len(self.targets)} layers"
        return f"rank {self.rank} and alpha {self.alpha:g} on {targets}"

    @property
    def has_head(self) -> bool:
        return HEAD in self.targets

    def unties(self, config: PreTrainedConfig) -> bool:
        """Whether merging gives the model an output layer of its own, where it shared the embeddings before."""
        return self.has_head and config.tie_word_embeddings

    def layers_of(self, model: TreeModel) -> dict[str, nn.Linear]:
        return {name: layer for name, layer in linear_layers(model).items() if _is_named(name, self.targets)}

    def size(self, model: TreeModel) -> int:
        """Returns the number of parameters."""
        return self.rank * sum(layer.in_features + layer.out_features for layer in self.layers_of(model).values())


def _is_named(layer: str, targets: Iterable[str]) -> bool:
    return any(layer == target or layer.endswith(f".{target}") for target in targets)


def choose_targets(model: TreeModel, wanted: Sequence[str]) -> tuple[str, ...]:
    """Returns the shortest names for the wanted layers. As in PEFT, `all-linear` leaves the output layer out."""
    layers = list(linear_layers(model))
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    targets = [target for target in wanted if target != ALL_LINEAR]
    for target in targets:
        if not any(_is_named(name, [target]) for name in layers):
            raise InputError(
                f"The model has no linear layer named {target}.{suggest(target, kinds)} "
                f"LoRA can adapt {', '.join(kinds)}, or {ALL_LINEAR}."
            )
    if ALL_LINEAR in wanted or not wanted:
        targets += [kind for kind in kinds if kind != HEAD]
    chosen = [name for name in layers if _is_named(name, targets)]
    short = sorted({name.rpartition(".")[2] for name in chosen})
    # PEFT would take a short name such as up_proj to mean the routed experts too.
    is_short_enough = not model.expert_load and chosen == [name for name in layers if _is_named(name, short)]
    return tuple(short if is_short_enough else chosen)


def resolve_spec(settings: LoraSettings, config: PreTrainedConfig, stored: AdapterSpec | None) -> AdapterSpec:
    """Returns the shape of the adapter to train. What is unset comes from the `stored` one, or is our default."""
    default = stored or AdapterSpec(16, 32.0, (ALL_LINEAR,))
    targets = choose_targets(build_transformer(config, torch.float32), settings.lora_target_modules or default.targets)
    spec = AdapterSpec(settings.lora_r or default.rank, settings.lora_alpha or default.alpha, targets)
    if stored and spec != stored:
        raise InputError(
            f"The adapter of model_name_or_path has {stored}, but the settings ask for {spec}. "
            "Remove lora_r, lora_alpha and lora_target_modules."
        )
    return spec


class LowRank(NamedTuple):
    """One layer's part of an adapter."""

    a: Tensor
    """(rank, inputs)"""
    b: Tensor
    """(outputs, rank)"""
    scale: float

    def added_to(self, weight: Tensor) -> Tensor:
        """Returns the merged matrix in float32. In bfloat16, rounding would take most of what RL has learned."""
        a, b = (factor.detach().to(weight.device) for factor in (self.a, self.b))
        return torch.addmm(weight.detach().float(), b, a, alpha=self.scale)


class Adapter:
    """The matrices A and B of each adapted layer."""

    def __init__(self, spec: AdapterSpec, tensors: dict[str, Tensor], is_trained: bool = False) -> None:
        """`tensors` are named like `model.layers.0.mlp.up_proj.lora_A.weight`."""
        self.spec = spec
        self.parameters = {name: nn.Parameter(tensors[name].float(), is_trained) for name in sorted(tensors)}
        self.layers: dict[str, LowRank] = {}
        for name, a in self.parameters.items():
            if name.endswith(".lora_A.weight"):
                layer = name.removesuffix(".lora_A.weight")
                self.layers[layer] = LowRank(a, self.parameters[f"{layer}.lora_B.weight"], spec.alpha / spec.rank)

    @classmethod
    def new(cls, spec: AdapterSpec, model: TreeModel, seed: int) -> "Adapter":
        """Returns an adapter that changes nothing yet: B is zero, and A is random as in PEFT, alike on every rank."""
        generator = torch.Generator().manual_seed(seed % 2**64)
        tensors = {}
        for name, layer in spec.layers_of(model).items():
            bound = layer.in_features**-0.5
            a = torch.empty(spec.rank, layer.in_features).uniform_(-bound, bound, generator=generator)
            tensors[f"{name}.lora_A.weight"] = a.to(model.device)
            tensors[f"{name}.lora_B.weight"] = torch.zeros(layer.out_features, spec.rank, device=model.device)
        return cls(spec, tensors, is_trained=True)

    def copy_to(self, device: torch.device, is_trained: bool = False) -> "Adapter":
        tensors = {name: value.detach().to(device, copy=True) for name, value in self.parameters.items()}
        return Adapter(self.spec, tensors, is_trained)

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """Returns a parameter of the base model with this adapter added, if it changes that one."""
        low_rank = self.layers.get(name.removesuffix(".weight"))
        return low_rank.added_to(weight) if low_rank else weight

    def merge_into(self, base: Iterable[tuple[str, Tensor]], config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
        for name, weight in base:
            yield name, self.merged(name, weight)
            if name == EMBEDDINGS and self.spec.unties(config):
                yield f"{HEAD}.weight", self.layers[HEAD].added_to(weight)


class LoraLinear(FastLinear):
    """A linear layer to which an adapter may be applied."""

    low_rank: LowRank | None = None

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        if self.low_rank is None:
            return output
        a, b, scale = self.low_rank
        if isinstance(input, DTensor):  # Under tensor parallelism. Torch then splits them, and gathers their gradients.
            a, b = (DTensor.from_local(factor, input.device_mesh, [Replicate()]) for factor in (a, b))
        return output + F.linear(F.linear(input, a) * scale, b)


def low_rank_of(layer: nn.Module) -> LowRank | None:
    return layer.low_rank if isinstance(layer, LoraLinear) else None


@contextlib.contextmanager
def applying(adapter: Adapter | None, model: TreeModel) -> Iterator[None]:
    """Applies the adapter to the model. The backward pass belongs inside too, since it may run blocks again."""
    if adapter is None:
        yield
        return
    layers = linear_layers(model)
    for name, low_rank in adapter.layers.items():
        layers[name].__class__ = LoraLinear
        layers[name].low_rank = low_rank  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in adapter.layers:
            layers[name].low_rank = None  # type: ignore[assignment]
