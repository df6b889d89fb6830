"""AdamW for one model: its schedule, clipping, and state that is the same whether or not it was ever saved."""

from math import prod
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_local_tensor, get_world_size, is_distributed
from olmo_core.optim import AdamWConfig, Scheduler
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from open_rl.algorithms.settings import OptimizerSettings
from open_rl.model.weights import named_parameters


class ModelOptimizer:
    def __init__(self, model: nn.Module, settings: OptimizerSettings, scheduler: Scheduler) -> None:
        self.settings, self.scheduler = settings, scheduler
        self.parameters = named_parameters(model)
        self.optim = AdamWConfig(lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True).build(model)
        # torch makes this state on the first step, and its checkpoint helpers take a fake one to get it.
        for parameter in self.parameters.values():
            self.optim.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    @property
    def lr(self) -> float:
        return self.optim.param_groups[0]["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        for group in self.optim.param_groups:
            group["lr"] = lr

    def scheduled_lr(self, step: int, total_steps: int) -> float:
        return self.settings.learning_rate * float(self.scheduler.get_lr(1.0, max(step, 1), total_steps))

    def gradient_norm(self) -> Tensor:
        squares = []
        for gradient in self._gradients():
            square = torch.linalg.vector_norm(get_local_tensor(gradient)).double() ** 2
            if isinstance(gradient, DTensor):
                # A piece that several ranks hold must count once.
                mesh = gradient.device_mesh
                pieces = prod(mesh.size(dim) for dim, kind in enumerate(gradient.placements) if not kind.is_replicate())
                square *= pieces / get_world_size()
            squares.append(square)
        total = torch.stack(squares).sum()
        if is_distributed():
            dist.all_reduce(total)
        return total.sqrt().float()

    def _gradients(self) -> list[Tensor]:
        return [value.grad for value in self.parameters.values() if value.grad is not None]

    def step(self, gradient_norm: Tensor) -> None:
        """At a rate of zero nothing changes, not even Adam's moments."""
        if self.lr > 0:
            if (limit := self.settings.max_grad_norm) and gradient_norm > limit:
                torch._foreach_mul_(
                    [get_local_tensor(each) for each in self._gradients()], limit / (gradient_norm + 1e-6)
                )
            self.optim.step()

    def state_dict(self, with_optimizer: bool) -> dict[str, Any]:
        """The live tensors, so that loading into them is all that a resume needs."""
        state: dict[str, Any] = {"model": {name: value.detach() for name, value in self.parameters.items()}}
        if with_optimizer:
            state["optim"] = {"state": {name: self.optim.state[value] for name, value in self.parameters.items()}}
        return state
