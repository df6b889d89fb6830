"""The weights and optimizer state of a run's models: what a checkpoint saves of them, and loads back."""

import math
from typing import Any, NamedTuple

import torch
from olmo_core.distributed.utils import all_gather_object, get_local_tensor
from olmo_core.train.train_module import TrainModule
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.utils._pytree import tree_leaves, tree_map

from open_rl.errors import InputError, RunError
from open_rl.learner.learner import Learner
from open_rl.learner.muon import MOMENTUM, MuonOptimizer
from open_rl.learner.optimizer import DIVERGED_WEIGHT
from open_rl.model.stored_form import VISION
from open_rl.training.trainee import Trainee


class MovingAverage(NamedTuple):
    """A model that follows the policy."""

    learner: Learner
    rate: float
    """The policy's share in each step."""


class ModelState(TrainModule):
    """The part of the train module that OLMo-core's checkpointer calls. `LearnerTrainModule` adds the training."""

    def __init__(
        self,
        policy: Learner,
        reference: Learner | None,
        others: dict[str, Trainee],
        has_new_reference: bool,
        teacher: MovingAverage | None,
    ) -> None:
        """With `has_new_reference`, the run names another than its checkpoint holds, so that one is not loaded."""
        super().__init__()
        self.policy = policy
        self.reference = reference
        self.others = others
        """What is trained beside the policy. Each name is its key in a checkpoint, and the prefix of its metrics."""
        self._teacher = teacher
        self._has_new_reference = has_new_reference
        self._reference_has_moved = False

    def move_reference(self, alpha: float) -> None:
        assert self.reference is not None
        self._reference_has_moved = True
        self._move_towards_the_policy(self.reference, alpha)

    def move_teacher(self) -> None:
        """Moves the teacher towards the policy, if it is the policy's moving average."""
        if self._teacher:
            self._move_towards_the_policy(*self._teacher)

    @torch.no_grad()
    def _move_towards_the_policy(self, follower: Learner, share: float) -> None:
        """Mixes `share` of the policy into `follower`. Both are sharded alike, so each rank moves its own pieces."""
        for name, value in follower.parameters.items():
            get_local_tensor(value).lerp_(get_local_tensor(self.policy.parameters[name]), share)

    def refuse_diverged(self, action: str) -> None:
        """Raises if the state is beyond use, so that it replaces nothing good. Every rank must call this."""

        def largest(state: Any) -> float:
            pieces = [get_local_tensor(each) for each in tree_leaves(state)]
            return torch.nn.utils.get_total_norm([each for each in pieces if each.numel()], math.inf).item()

        is_sound = largest(self.state_dict(optim=False)) < DIVERGED_WEIGHT and math.isfinite(largest(self.state_dict()))
        if not all(all_gather_object(is_sound)):
            raise RunError(
                f"The model has diverged: at step {self.trainer.global_step}, weights are not finite or are beyond "
                f"{DIVERGED_WEIGHT:g}. They are not {action}, and earlier checkpoints are kept. "
                "Lower learning_rate, and run the same command again."
            )

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        """Returns the live tensors. A reference that has never moved is the starting model, and is not saved."""
        state = self.policy.state_dict(optim is not False)
        for name, other in self.others.items():
            state[name] = other.learner.state_dict(optim is not False)
        if self.reference is not None and self._reference_has_moved:
            state["reference"] = self.reference.state_dict(with_optimizer=False)["model"]
        if self._teacher:
            state["teacher"] = self._teacher.learner.state_dict(with_optimizer=False)["model"]
        return state

    def state_dict_to_load(self, metadata: Metadata, *, optim: bool | None = None) -> dict[str, Any]:
        saved = {key.partition(".")[0] for key in metadata.state_dict_metadata}
        saved_others = saved - {"model", "optim", "reference", "teacher"}
        if gained_or_lost := saved_others ^ self.others.keys():
            name = min(gained_or_lost)
            raise InputError(
                f"A run cannot gain or lose its {name}. Undo the change of advantage_estimator, or start anew."
            )
        had_tower = any(key.startswith(f"model.{VISION}") for key in metadata.state_dict_metadata)
        if had_tower != any(name.startswith(VISION) for name in self.policy.parameters):
            raise InputError(
                f"The checkpoint was trained with train_vision_tower {str(had_tower).lower()}. Set that, or start "
                "anew with the checkpoint as model_name_or_path."
            )
        had_muon = any(key.endswith(f".{MOMENTUM}") for key in metadata.state_dict_metadata)
        if optim is not False and had_muon != isinstance(self.policy.optimizer, MuonOptimizer):
            raise InputError(
                f"The checkpoint holds the state of {'muon' if had_muon else 'adamw'}. Set optim to that, or start "
                "anew with the checkpoint as model_name_or_path."
            )
        self._reference_has_moved = "reference" in saved and not self._has_new_reference
        state = self.state_dict(optim=optim)
        if "teacher" not in saved:
            state.pop("teacher", None)  # An average that is new to the run begins at the starting model.
        return state

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reference_has_moved = "reference" in state_dict
        live = self.state_dict(optim="optim" in state_dict)
        tree_map(Tensor.copy_, {name: live[name] for name in state_dict}, state_dict)
