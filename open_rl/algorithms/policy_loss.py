"""Finds the loss that the settings name, and calls it with the inputs that it names."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from open_rl.algorithms import losses
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.errors import InputError, RunError
from open_rl.files.lookup import load_object

_ALWAYS_THERE = ("logprobs", "old_logprobs", "sampler_logprobs", "ratio", "advantages", "mask", "sequence", "settings")
# These cost time or memory, so `**kwargs` does not get them.
_ON_REQUEST = ("reference_logprobs", "entropy")
INPUTS = (*_ALWAYS_THERE, *_ON_REQUEST, "log_metric")
_BUILT_IN_METRICS = ("policy_avg", "kl_avg", "teacher_avg", "value_avg", "total_avg")


@dataclass
class PolicyLoss:
    """A loss, and what it takes."""

    function: Callable
    inputs: list[str]
    columns: list[str]
    """Its other parameters, each of which names a column of the data."""

    def __call__(self, available: dict[str, Any], metrics: dict[str, Tensor]) -> losses.Losses:
        """Adds what the function logs to `metrics`, with a value for each token."""
        mask = available["mask"]

        def log_metric(name: str, value: Tensor | float) -> None:
            values = torch.as_tensor(value, device=mask.device).detach().float()
            if name in _BUILT_IN_METRICS:
                raise RunError(f"loss_fn logs {name}, and loss/{name} is a metric of the trainer's. Rename it.")
            if values.shape not in ((), mask.shape):
                raise RunError(f"loss_fn logs {name} with shape {tuple(values.shape)}. Give one value, or one a token.")
            metrics[f"loss/{name}"] = values.expand(mask.shape)

        available = {**available, "log_metric": log_metric}
        result = self.function(**{name: available[name] for name in [*self.inputs, *self.columns]})
        values, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(mask))
        if not isinstance(values, Tensor) or values.shape != mask.shape or not values.requires_grad:
            raise RunError(
                "loss_fn must return one loss for each token, with a gradient. Leave the averaging to the trainer."
            )
        return values, clipped


def load_loss(settings: AlgorithmSettings) -> PolicyLoss:
    name = settings.loss_fn
    if settings.has_own_loss:
        function: Any = load_object(name, "loss_fn")
    else:
        function = losses.reinforce if settings.score_centering else getattr(losses, name)
    if not callable(function):
        raise InputError(f"loss_fn {name} is not a function.")

    inputs: set[str] = set()
    columns = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) and each.default is each.empty:
            raise InputError(f"loss_fn {name} takes {each} by position. Name its parameters from {', '.join(INPUTS)}.")
        if each.kind is each.VAR_KEYWORD:
            inputs.update(_ALWAYS_THERE)
        elif each.name in INPUTS:
            inputs.add(each.name)
        elif each.default is each.empty:
            columns.append(each.name)
    if "reference_logprobs" in inputs and settings.load_ref_policy is False:
        raise InputError(f"loss_fn {name} takes reference_logprobs, which needs a reference. Remove load_ref_policy.")
    return PolicyLoss(function, sorted(inputs), columns)
