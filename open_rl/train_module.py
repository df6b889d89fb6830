"""The one train module. It gets tokens, masks, the sampler's log-probs and advantages; no engine or reward."""

import functools
import logging
import math
from collections import defaultdict
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_local_tensor
from olmo_core.train.train_module import EvalBatchSpec, TrainModule
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.utils._pytree import tree_map

from open_rl.errors import InputError, RunError
from open_rl.model.parallel import reshard
from open_rl.model.rows import Pair, Row
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import named_parameters
from open_rl.rollout.batch import Episode
from open_rl.support.halt import Halt
from open_rl.support.out_of_memory import needing_memory
from open_rl.support.stopwatch import Stopwatch
from open_rl.update.critic import Critic
from open_rl.update.micro_batches import Dealer
from open_rl.update.objective import Objective
from open_rl.update.optimizer import ModelOptimizer

log = logging.getLogger(__name__)

_ALWAYS_LOGGED = ("loss/policy_avg", "loss/kl_avg", "loss/total_avg", "optim/grad_norm", "batch/packed_tokens")


class GRPOTrainModule(TrainModule):
    """A step may take several updates. The last is left to the Trainer's `optim_step`, and all have the step's rate."""

    def __init__(
        self,
        objective: Objective,
        policy: ModelOptimizer,
        dealer: Dealer,
        halt: Halt,
        stopwatch: Stopwatch,
        reference: TreeTransformer | None = None,
        critic: Critic | None = None,
    ) -> None:
        super().__init__()
        self.objective, self.policy, self.reference, self.critic = objective, policy, reference, critic
        self.model, self.optim = objective.model, policy.optim
        self._dealer, self._halt, self.stopwatch = dealer, halt, stopwatch
        self._held_lr: float | None = None
        self._skipped = self._skipped_in_a_row = 0
        self._reference_has_moved = False
        self._with_gradient: dict[str, ModelOptimizer] = {}
        self._by_update: defaultdict[str, list[float]] = defaultdict(list)

    @property
    def dp_process_group(self) -> dist.ProcessGroup | None:
        return self._dealer.group

    def get_lr(self) -> float:
        """The rate in the optimizer's own parameter groups."""
        return self.policy.lr

    def set_lr(self, lr: float | None) -> None:
        """Holds the policy's rate at `lr`, also across a resume, until `set_lr(None)` hands it back to the schedule."""
        if lr is not None and not 0 <= lr < math.inf:
            raise ValueError(f"set_lr needs a rate of at least 0, or None, but got {lr}.")
        self._held_lr = None if lr is None else float(lr)
        self._apply_lr()

    def _apply_lr(self) -> None:
        now = self.trainer.global_step, cast(int, self.trainer.max_steps)
        self.policy.lr = self.policy.scheduled_lr(*now) if self._held_lr is None else self._held_lr
        if self.critic:
            self.critic.optimizer.lr = self.critic.optimizer.scheduled_lr(*now)

    def pre_train(self) -> None:
        # The callbacks' `pre_train` has run: pass on what it measured, and what a checkpoint held of its last step.
        self.trainer._log_metrics()

    @needing_memory("training", "Lower pack_length or per_device_train_batch_size, or turn gradient_checkpointing on.")
    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self._apply_lr()
        episodes, settings = batch["episodes"], self.objective.settings
        parts = [
            [episodes[n] for n in part] for part in np.array_split(range(len(episodes)), settings.num_mini_batches)
        ]
        updates = [part for part in parts if part] * settings.num_epochs
        trains_policy = not self.critic or self.trainer.global_step > self.critic.settings.critic_warmup_steps
        metrics = {
            **batch["metrics"],
            "batch/trained_tokens": sum(int(episode.loss_mask.sum()) for episode in episodes),
        }
        self.objective.largest_gap = 0.0
        with self.stopwatch.measure("training"):
            if episodes and self.critic:
                metrics |= self.critic.assign_advantages(episodes, self._dealer)
            if episodes and trains_policy:
                self._add_fixed_logprobs(episodes, needs_old=len(updates) > 1)
            for part in updates:
                self._update()
                self._accumulate(part, trains_policy)
        if gaps := self._by_update.pop("sampler/logprob_diff_mean", None):
            metrics["sampler/logprob_diff_mean"] = fmean(gaps)
            metrics["sampler/logprob_diff_max"] = max(all_gather_object(self.objective.largest_gap))
        for name, value in metrics.items():
            self.record_metric(name, value)

    def _add_fixed_logprobs(self, episodes: list[Episode], needs_old: bool) -> None:
        models = {"old_logprobs": self.model if needs_old else None, "reference_logprobs": self.reference}
        for field, model in models.items():
            if model is not None:
                read = functools.partial(Row.logprobs, model=model, temperature=self.objective.temperature)
                for episode, logprobs in zip(episodes, self._dealer.compute(episodes, model, read), strict=True):
                    setattr(episode, field, logprobs)

    def _accumulate(self, episodes: list[Episode], trains_policy: bool) -> None:
        metrics: dict[str, float] = {}
        if self.critic:
            metrics |= self._dealer.accumulate(episodes, self.critic.terms, self.critic.model)
            self._with_gradient["critic/grad_norm"] = self.critic.optimizer
        if trains_policy:
            metrics |= self._dealer.accumulate(episodes, self.objective.terms, self.model)
            self._with_gradient["optim/grad_norm"] = self.policy
        for name, value in metrics.items():
            self._by_update[name].append(value)

    def discard_update(self) -> None:
        """Called before `optim_step`, this leaves the weights as they are."""
        self._with_gradient.clear()

    def optim_step(self) -> None:
        with self.stopwatch.measure("training"):
            self._update()
        metrics = dict.fromkeys(_ALWAYS_LOGGED, 0.0) | {name: fmean(values) for name, values in self._by_update.items()}
        metrics["batch/packed_tokens"] = sum(self._by_update["batch/packed_tokens"])
        metrics |= {"lr": self.get_lr(), "optim/skipped_updates": self._skipped}
        if self.critic:
            metrics["critic/lr"] = self.critic.optimizer.lr
        self._by_update.clear()
        for name, value in metrics.items():
            self.record_metric(name, value)

    def _update(self) -> None:
        norms = {name: optimizer.gradient_norm() for name, optimizer in self._with_gradient.items()}
        if not all(norm.isfinite() for norm in norms.values()):
            self._skip_update()
        elif norms:
            self._skipped_in_a_row = 0
            for name, optimizer in self._with_gradient.items():
                optimizer.step(norms[name])
        for name, norm in norms.items():
            self._by_update[name].append(norm.item())
        self.zero_grads()

    def _skip_update(self) -> None:
        self._skipped += 1
        self._skipped_in_a_row += 1
        log.warning("A gradient of step %d is not finite, so its update is skipped.", self.trainer.global_step)
        if self._skipped_in_a_row >= self.policy.settings.max_skipped_updates:
            self._halt.request(
                RunError(
                    f"The gradient was not finite {self._skipped_in_a_row} times in a row. Those updates were skipped. "
                    "Lower learning_rate, or check the scale of the rewards."
                )
            )

    def zero_grads(self) -> None:
        self._with_gradient.clear()
        self.optim.zero_grad(set_to_none=True)
        if self.critic:
            self.critic.optimizer.optim.zero_grad(set_to_none=True)

    @torch.no_grad()
    def move_reference(self, alpha: float) -> None:
        """Both models are sharded alike, so each rank moves its own pieces."""
        assert self.reference is not None
        self._reference_has_moved = True
        for name, value in named_parameters(self.reference).items():
            get_local_tensor(value).lerp_(get_local_tensor(self.policy.parameters[name]), alpha)

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        """The live tensors. A reference that has never moved is the starting model, and is not saved."""
        state = self.policy.state_dict(optim is not False)
        if self.critic:
            state["critic"] = self.critic.optimizer.state_dict(optim is not False)
        if self.reference is not None and self._reference_has_moved:
            state["reference"] = {name: value.detach() for name, value in named_parameters(self.reference).items()}
        return state

    def state_dict_to_load(self, metadata: Metadata, *, optim: bool | None = None) -> dict[str, Any]:
        saved = {key.partition(".")[0] for key in metadata.state_dict_metadata}
        if ("critic" in saved) != (self.critic is not None):
            raise InputError(
                "A run cannot gain or lose its critic. Undo the change of advantage_estimator, or start anew."
            )
        self._reference_has_moved = "reference" in saved
        return self.state_dict(optim=optim)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reference_has_moved = "reference" in state_dict
        tree_map(Tensor.copy_, self.state_dict(optim="optim" in state_dict), state_dict)

    def control_state(self) -> dict[str, Any]:
        """The small state that is saved with the Trainer's, where a change made in `post_step` is kept too."""
        return {"held_lr": self._held_lr, "skipped": self._skipped, "skipped_in_a_row": self._skipped_in_a_row}

    def load_control_state(self, state: dict[str, Any]) -> None:
        self._skipped, self._skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
        self.set_lr(state["held_lr"])
        if self._held_lr is not None:
            log.info("The rate is held at %g, as it was when saved. set_lr(None) releases it.", self._held_lr)

    @property
    def eval_batch_spec(self) -> EvalBatchSpec:
        return EvalBatchSpec(rank_batch_size=self._dealer.pack_length)

    def eval_batch(self, batch: dict[str, Any], labels: Any = None) -> Tensor:
        return self.logprobs([(episode.prompt, episode.completion) for episode in batch["episodes"]])

    @torch.no_grad()
    def logprobs(self, pairs: list[Pair]) -> Tensor:
        """Of the completions' tokens, one completion after another. Every rank must call this."""
        logprobs = Row(pairs, self.model.device).logprobs(self.model, self.objective.temperature)
        reshard(self.model)
        return logprobs

    def num_flops_per_token(self, seq_len: int) -> int:  # type: ignore[override]
        return self.model.num_flops_per_token(seq_len)

    def global_num_flops_in_batch(self, batch: dict[str, Any]) -> None:
        return None
