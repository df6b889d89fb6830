"""AdamW for one model, with clipping, and state that is the same whether or not it was ever saved."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.distributed.utils import get_full_tensor, get_local_tensor
from olmo_core.optim import AdamWConfig
from torch import Tensor, nn

# No working model has such a weight, and from about here float32 overflows within a block.
DIVERGED_WEIGHT = 1e6


@dataclass(frozen=True)
class AdamParams:
    """The settings of one update. A schedule is the caller's business."""

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    decay_bias_and_norm: bool = True
    rests_at_zero_rate: bool = True
    """Whether a rate of zero leaves even Adam's moments as they are."""
    muon_momentum: float = 0.95


class Optimizer:
    """AdamW, with its settings given anew for each update."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters
        # One call of the fused kernel takes tensors of one mesh. A vision tower has none, and experts their own.
        by_mesh = defaultdict(list)
        for parameter in parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        first, *others = by_mesh.values()
        self.adamw = AdamWConfig(lr=0.0, fused=True).build(nn.ParameterList(first))
        for group in others:
            self.adamw.add_param_group({"params": group})
        # torch makes this state on the first step, and its checkpoint helpers take a fake one to get it.
        for name, parameter in self._parameters.items():
            self.adamw.state[parameter] = self._new_state(name, parameter)

    def _new_state(self, name: str, parameter: nn.Parameter) -> dict[str, Tensor]:
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }

    @property
    def lr(self) -> float:
        return self.adamw.param_groups[0]["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr

    def gradient_norm(self) -> Tensor:
        # Tensor parallelism leaves the norms' weights on a smaller mesh, and torch cannot mix meshes in one call.
        by_mesh = defaultdict(list)
        for gradient in self._gradients():
            by_mesh[getattr(gradient, "device_mesh", None)].append(gradient)
        norms = [get_full_tensor(nn.utils.get_total_norm(gradients)) for gradients in by_mesh.values()]
        return nn.utils.get_total_norm(norms)

    def step(self, adam: AdamParams, gradient_norm: float) -> None:
        decay_of_all = adam.weight_decay if adam.decay_bias_and_norm else 0.0
        for group in self.adamw.param_groups:
            group.update(lr=adam.learning_rate, betas=adam.betas, eps=adam.eps, weight_decay=decay_of_all)
        if adam.learning_rate == 0 and adam.rests_at_zero_rate:
            return
        if adam.max_grad_norm and gradient_norm > adam.max_grad_norm:
            scale = adam.max_grad_norm / (torch.tensor(gradient_norm) + 1e-6)
            torch._foreach_mul_([get_local_tensor(gradient) for gradient in self._gradients()], scale.item())
        if not adam.decay_bias_and_norm:
            self._decay_all_but_bias_and_norm(1 - adam.learning_rate * adam.weight_decay)
        self._update(adam, decay_of_all)

    def _update(self, adam: AdamParams, weight_decay: float) -> None:
        self.adamw.step()

    @torch.no_grad()
    def _decay_all_but_bias_and_norm(self, factor: float) -> None:
        """Does AdamW's decay by hand, since which parameters decay may differ from one update to the next."""
        for name, parameter in self._parameters.items():
            if parameter.grad is not None and "bias" not in name and "norm" not in name:
                get_local_tensor(parameter).mul_(factor)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {name: self.adamw.state[value] for name, value in self._parameters.items()}}

    def _gradients(self) -> list[Tensor]:
        return [value.grad for value in self._parameters.values() if value.grad is not None]
