"""The one train module. It gets tokens, masks, the sampler's log-probs and advantages; no engine or reward."""

import functools
import logging
import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, cast

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_local_tensor
from olmo_core.train.train_module import EvalBatchSpec, TrainModule
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.utils._pytree import tree_leaves, tree_map

from open_rl.errors import InputError, RunError
from open_rl.model.parallel import reshard
from open_rl.model.rows import Pair, Row
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import named_parameters
from open_rl.rollout.batch import Episode
from open_rl.support.halt import Halt, Interrupted
from open_rl.support.out_of_memory import needing_memory
from open_rl.support.stopwatch import Stopwatch
from open_rl.update.critic import Critic
from open_rl.update.micro_batches import Dealer
from open_rl.update.objective import Objective
from open_rl.update.optimizer import ModelOptimizer
from open_rl.update.progress import StepProgress

log = logging.getLogger(__name__)

_ALWAYS_LOGGED = ("loss/policy_avg", "loss/kl_avg", "loss/total_avg", "optim/grad_norm", "batch/packed_tokens")
_GAP = "sampler/logprob_diff_mean"
# No working model has such a weight, and from about here float32 overflows within a block.
_DIVERGED_WEIGHT = 1e6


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
        self._update_metrics: dict[str, float] = {}
        self.progress = StepProgress([], [])
        self.finished_steps = 0
        self.is_mid_update = False
        """While this holds, the weights are neither one update's nor the next one's."""
        self.accepts_gap: Callable[[float], bool] = lambda gap: True
        """Asked before a step's first update. If it refuses, the step changes no weight."""

    @property
    def updates_done(self) -> int:
        """How many updates of an unfinished step the weights hold."""
        return self.progress.done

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
        trains_policy = not self.critic or self.trainer.global_step > self.critic.settings.critic_warmup_steps
        with self.stopwatch.measure("training"):
            if self.updates_done:
                self._take_up(batch, trains_policy)
            else:
                self._begin(batch, trains_policy)
            progress = self.progress
            while progress.done < len(progress.updates):
                self._accumulate([progress.episodes[n] for n in progress.updates[progress.done]], trains_policy)
                if progress.done == 0 and trains_policy and not self.accepts_gap(self._gap_before_any_update()):
                    self.discard_update()
                    break
                if progress.done == len(progress.updates) - 1:
                    break
                self._update()
                # A step of many updates may take longer than a preemption waits.
                if self._halt.agree():
                    raise Interrupted
        metrics = dict(progress.metrics)
        if _GAP in self._update_metrics:
            metrics[_GAP] = fmean([*progress.by_update[_GAP], self._update_metrics[_GAP]])
            metrics["sampler/logprob_diff_max"] = progress.largest_gap
        for name, value in metrics.items():
            self.record_metric(name, value)

    def _begin(self, batch: dict[str, Any], trains_policy: bool) -> None:
        episodes = batch["episodes"]
        self.progress = StepProgress.plan(episodes, self.objective.settings)
        trained_tokens = sum(int(episode.loss_mask.sum()) for episode in episodes)
        self.progress.metrics = {**batch["metrics"], "batch/trained_tokens": trained_tokens}
        if episodes and self.critic:
            self.progress.metrics |= self.critic.assign_advantages(episodes, self._dealer)
        if episodes and trains_policy and len(self.progress.updates) > 1:
            self._add_logprobs(episodes, "old_logprobs", self.model)
        if episodes and trains_policy and self.reference is not None:
            self._add_logprobs(episodes, "reference_logprobs", self.reference)

    def _take_up(self, batch: dict[str, Any], trains_policy: bool) -> None:
        """Goes on with a step that a checkpoint holds in part. Its old log-probs and values cannot be had again."""
        saved = self.progress.episodes
        if trains_policy and self.reference is not None and saved[0].reference_logprobs is None:
            self._add_logprobs(saved, "reference_logprobs", self.reference)
        # The batch is made anew from the same samples. It differs only if the settings that filter it have changed.
        if len(saved) == len(batch["episodes"]):
            for episode, saved_episode in zip(batch["episodes"], saved, strict=True):
                vars(episode).update(vars(saved_episode))

    def _add_logprobs(self, episodes: list[Episode], field: str, model: TreeTransformer) -> None:
        read = functools.partial(Row.logprobs, model=model, temperature=self.objective.temperature)
        for episode, logprobs in zip(episodes, self._dealer.compute(episodes, model, read), strict=True):
            setattr(episode, field, logprobs)

    def _gap_before_any_update(self) -> float:
        """Returns the mean gap between the sampler's and the trainer's log-probs, over the whole batch."""
        if len(self.progress.updates) == 1:
            return self._update_metrics[_GAP]
        gaps = [
            (cast(Tensor, each.old_logprobs) - each.sampler_logprobs)[each.loss_mask] for each in self.progress.episodes
        ]
        return torch.cat(gaps).abs().mean().item()

    def _accumulate(self, episodes: list[Episode], trains_policy: bool) -> None:
        self._update_metrics = {}
        if self.critic:
            self._update_metrics |= self._dealer.accumulate(episodes, self.critic.terms, self.critic.model)
            self._with_gradient["critic/grad_norm"] = self.critic.optimizer
        if trains_policy:
            self.objective.largest_gap = self.progress.largest_gap
            self._update_metrics |= self._dealer.accumulate(episodes, self.objective.terms, self.model)
            self._with_gradient["optim/grad_norm"] = self.policy
            self.progress.largest_gap = max(all_gather_object(self.objective.largest_gap))

    def discard_update(self) -> None:
        """Called before `optim_step`, this leaves the weights as they are."""
        self._with_gradient.clear()

    def optim_step(self) -> None:
        with self.stopwatch.measure("training"):
            self._update()
        by_update = self.progress.by_update
        self.progress = StepProgress([], [])
        self.finished_steps = self.trainer.global_step
        by_update.pop(_GAP, None)
        metrics = dict.fromkeys(_ALWAYS_LOGGED, 0.0) | {name: fmean(values) for name, values in by_update.items()}
        metrics["batch/packed_tokens"] = sum(by_update["batch/packed_tokens"])
        metrics |= {"lr": self.get_lr(), "optim/skipped_updates": self._skipped}
        if self.critic:
            metrics["critic/lr"] = self.critic.optimizer.lr
        for name, value in metrics.items():
            self.record_metric(name, value)

    def _update(self) -> None:
        norms = {name: optimizer.gradient_norm() for name, optimizer in self._with_gradient.items()}
        self.is_mid_update = True
        if not all(norm.isfinite() for norm in norms.values()):
            self._skip_update()
        elif norms:
            self._skipped_in_a_row = 0
            for name, optimizer in self._with_gradient.items():
                optimizer.step(norms[name])
        for name, value in {**self._update_metrics, **{name: norm.item() for name, norm in norms.items()}}.items():
            self.progress.by_update[name].append(value)
        self._update_metrics = {}
        self.progress.done += 1
        self.zero_grads()
        self.is_mid_update = False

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

    def refuse_diverged(self, action: str) -> None:
        """Raises if the state is beyond use, so that it replaces nothing good. Every rank must call this."""

        def largest(state: Any) -> float:
            pieces = [get_local_tensor(each) for each in tree_leaves(state)]
            return torch.nn.utils.get_total_norm([each for each in pieces if each.numel()], math.inf).item()

        is_sound = largest(self.state_dict(optim=False)) < _DIVERGED_WEIGHT and math.isfinite(
            largest(self.state_dict())
        )
        if not all(all_gather_object(is_sound)):
            raise RunError(
                f"The model has diverged: at step {self.trainer.global_step}, weights are not finite or are beyond "
                f"{_DIVERGED_WEIGHT:g}. They are not {action}, and earlier checkpoints are kept. "
                "Lower learning_rate, and run the same command again."
            )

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

    def unfinished_step(self) -> dict[str, Any]:
        """What a save between two updates needs, beside the state from before the step."""
        return {"progress": self.progress.state_dict(), "skipped": [self._skipped, self._skipped_in_a_row]}

    def load_unfinished_step(self, state: dict[str, Any]) -> None:
        self.progress = StepProgress.from_state_dict(state["progress"])
        self._skipped, self._skipped_in_a_row = state["skipped"]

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
