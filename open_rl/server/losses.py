"""Tinker's losses. Each is a sum over tokens. p is the learner's log-prob, q the sampler's, and A the advantage."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_rl.errors import InputError
from open_rl.learner.micro_batch import Losses, MicroBatch
from open_rl.types import Datum

Inputs = Mapping[str, Tensor] | MicroBatch
STABLE_REINFORCE = "stable_reinforce"


def _cross_entropy(p: Tensor, inputs: Inputs) -> Tensor:
    return -p  # The learner multiplies by the weights.


def _importance_sampling(p: Tensor, inputs: Inputs) -> Tensor:
    return -(p - inputs["logprobs"]).exp() * inputs["advantages"]


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def _ppo(p: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    return _clipped((p - inputs["logprobs"]).exp(), inputs["advantages"], clip_low_threshold, clip_high_threshold)


def _cispo(p: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    weight = (p.detach() - inputs["logprobs"]).exp().clamp(clip_low_threshold, clip_high_threshold)
    return -weight * p * inputs["advantages"]


def _dro(p: Tensor, inputs: Inputs, beta: float) -> Tensor:
    return -p * inputs["advantages"] + beta * (p - inputs["logprobs"]).square() / 2


def _gspo(p: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    """PPO's loss, with a ratio that has the value of its sequence's geometric mean and the gradient of its token."""
    mask = inputs["sequence_ratio_mask"]
    _, sequence = inputs["sequence"].unique(return_inverse=True)
    sums = torch.zeros_like(p).index_add_(0, sequence, (p.detach() - inputs["logprobs"]) * mask)
    counts = torch.zeros_like(p).index_add_(0, sequence, mask)
    mean = (sums / counts.clamp(min=torch.finfo(p.dtype).tiny))[sequence]
    return _clipped((mean + (p - p.detach())).exp(), inputs["advantages"], clip_low_threshold, clip_high_threshold)


def _stable_reinforce(p: Tensor, inputs: Inputs, kl_coeff: float) -> Tensor:
    """Approximates Tinker's unpublished formula: REINFORCE with its documented KL term, and no score centering."""
    return -p * inputs["advantages"] + kl_coeff * (inputs["logprobs"] - p) * inputs["is_sampled"]


@dataclass(frozen=True)
class _Kind:
    formula: Callable[..., Tensor]
    defaults: dict[str, float | None] = field(default_factory=dict)
    """Each setting's default, or None if the client must give it."""
    inputs: tuple[str, ...] = ("logprobs", "advantages")


def _bounds(low: float, high: float) -> dict[str, float | None]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_KINDS = {
    "cross_entropy": _Kind(_cross_entropy, inputs=("weights",)),
    "importance_sampling": _Kind(_importance_sampling),
    "ppo": _Kind(_ppo, _bounds(0.8, 1.2)),
    "cispo": _Kind(_cispo, _bounds(0.0, 4.0)),
    "dro": _Kind(_dro, {"beta": None}),
    "gspo": _Kind(_gspo, _bounds(0.9997, 1.0004), ("logprobs", "advantages", "sequence_ratio_mask")),
    STABLE_REINFORCE: _Kind(_stable_reinforce, {"kl_coeff": 0.01}),
}


@dataclass(frozen=True)
class NamedLoss:
    """One of the losses with its settings, in a form that can be sent to every rank."""

    name: str
    settings: dict[str, float]

    @classmethod
    def of(cls, name: str, given: Mapping[str, float | str]) -> "NamedLoss":
        if name not in _KINDS:
            raise InputError(
                f"Unknown loss_fn {name!r:.60}. Use one of {', '.join(_KINDS)}, or forward_backward_custom."
            )
        defaults = _KINDS[name].defaults
        settings: dict[str, Any] = {**defaults, **given}
        for key, value in settings.items():
            if key not in defaults:
                raise InputError(f"{name} has no setting {key!r:.60}. It takes {', '.join(defaults) or 'none'}.")
            if not isinstance(value, float) or not math.isfinite(value):
                raise InputError(f"{name} needs a finite number as {key} in loss_fn_config, but got {value!r:.60}.")
        if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
            raise InputError("clip_low_threshold is above clip_high_threshold. They are ratios, such as 0.8 and 1.2.")
        return cls(name, settings)

    @property
    def inputs(self) -> tuple[str, ...]:
        """What each datum must bring, beside its targets."""
        return _KINDS[self.name].inputs

    def __call__(self, batch: MicroBatch) -> Losses:
        p = batch.logprobs()
        return Losses(_KINDS[self.name].formula(p, batch, **self.settings), reported=p)

    def total(self, data: Sequence[Datum], logprobs: list[np.ndarray]) -> float:
        """Returns the loss after a forward pass alone."""
        columns = {name: np.concatenate([datum.per_target(name) for datum in data]) for name in data[0].inputs}
        inputs = {name: torch.from_numpy(values) for name, values in columns.items()}
        losses = _KINDS[self.name].formula(torch.from_numpy(np.concatenate(logprobs)), inputs, **self.settings)
        return (losses * inputs["weights"]).sum(dtype=torch.float64).item()
