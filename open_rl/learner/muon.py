"""Muon for the blocks' matrices, and AdamW for all other weights.

torch's Muon takes only whole matrices, and OLMo-core's needs a package that is not published. So the momentum is kept
here, sharded like its weight, and torch's Muon makes one gathered matrix at a time orthogonal.
"""

import re

import torch
from olmo_core.distributed.utils import get_full_tensor, get_local_tensor
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from open_rl.errors import InputError
from open_rl.learner.optimizer import AdamParams, Optimizer

MOMENTUM = "momentum"
_IN_A_BLOCK = re.compile(r"(^|\.)(blocks|layers)\.\d+\.")


class MuonOptimizer(Optimizer):
    """Muon with Nesterov's momentum, and updates about as large as AdamW's, so that one rate suits both."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__(parameters)
        if not any(MOMENTUM in state for state in self.adamw.state.values()):
            raise InputError(
                "optim muon has no effect, since no matrix within a block is trained. "
                "Remove it, or add such layers to lora_target_modules."
            )

    def _new_state(self, name: str, parameter: nn.Parameter) -> dict[str, Tensor]:
        if parameter.ndim > 1 and _IN_A_BLOCK.search(name) and "conv1d" not in name:
            return {MOMENTUM: torch.zeros_like(parameter)}
        return super()._new_state(name, parameter)

    @torch.no_grad()
    def _update(self, adam: AdamParams, weight_decay: float) -> None:
        for parameter in self._parameters.values():
            momentum = self.adamw.state[parameter].get(MOMENTUM)
            if momentum is None or parameter.grad is None:
                continue
            gradient = get_local_tensor(parameter.grad)
            get_local_tensor(momentum).lerp_(gradient, 1 - adam.muon_momentum)
            gradient.lerp_(get_local_tensor(momentum), adam.muon_momentum)
            update = _orthogonal_update(get_full_tensor(parameter.grad))
            if isinstance(parameter, DTensor):  # Every rank has computed all of it, and takes its own piece.
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            weight = get_local_tensor(parameter)
            weight.mul_(1 - adam.learning_rate * weight_decay).add_(get_local_tensor(update), alpha=adam.learning_rate)
            parameter.grad = None  # So AdamW passes it over.
        super()._update(adam, weight_decay)


def _orthogonal_update(direction: Tensor) -> Tensor:
    """Returns Muon's change of the weight at a rate of 1. A stack of experts is taken matrix by matrix."""
    update = torch.zeros_like(direction, memory_format=torch.contiguous_format)
    matrices = list(update.view(-1, *direction.shape[-2:]))
    for matrix, own in zip(matrices, direction.reshape(-1, *direction.shape[-2:]), strict=True):
        matrix.grad = own
    torch.optim.Muon(matrices, lr=1.0, weight_decay=0.0, momentum=0.0, adjust_lr_fn="match_rms_adamw").step()
    return update


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": Optimizer, "muon": MuonOptimizer}
