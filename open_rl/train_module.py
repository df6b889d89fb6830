"""The one train module. It gets tokens, masks, the sampler's log-probs and advantages; no engine or reward."""

import logging
import math
from collections import defaultdict
from typing import Any, cast

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_world_size
from olmo_core.optim import Scheduler
from olmo_core.train.train_module import EvalBatchSpec, TrainModule
from torch import Tensor
from torch.utils._pytree import tree_map

from open_rl.algorithms.losses import dapo
from open_rl.algorithms.off_policy import rho_weights
from open_rl.algorithms.settings import AlgorithmSettings, OptimizerSettings
from open_rl.errors import RunError
from open_rl.halt import Halt
from open_rl.micro_batches import micro_batches
from open_rl.model.parallel import reshard
from open_rl.model.rows import Pair, Row
from open_rl.model.transformer import TreeTransformer
from open_rl.optimizer import ModelOptimizer
from open_rl.rollout.batch import Episode
from open_rl.stopwatch import Stopwatch

log = logging.getLogger(__name__)


class GRPOTrainModule(TrainModule):
    def __init__(
        self,
        model: TreeTransformer,
        *,
        algorithm: AlgorithmSettings,
        optimizer: OptimizerSettings,
        scheduler: Scheduler,
        temperature: float,
        pack_length: int,
        dp_group: dist.ProcessGroup | None,
        halt: Halt,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__()
        self.model, self.algorithm, self.temperature, self.pack_length = model, algorithm, temperature, pack_length
        self.policy = ModelOptimizer(model, optimizer, scheduler)
        self.optim = self.policy.optim
        self._halt, self._stopwatch = halt, stopwatch
        self._held_lr: float | None = None
        self._skipped = self._skipped_in_a_row = 0
        self._has_gradient = False
        self._dp_group = dp_group

    @property
    def dp_process_group(self) -> dist.ProcessGroup | None:
        return self._dp_group

    def get_lr(self) -> float:
        """The rate in the optimizer's own parameter groups."""
        return self.policy.lr

    def set_lr(self, lr: float | None) -> None:
        """Holds the rate at `lr`, also across a resume, until `set_lr(None)` hands it back to the schedule."""
        if lr is not None and not 0 <= lr < math.inf:
            raise ValueError(f"set_lr needs a rate of at least 0, or None, but got {lr}.")
        self._held_lr = None if lr is None else float(lr)
        self._apply_lr()

    def _apply_lr(self) -> None:
        scheduled = self.policy.scheduled_lr(self.trainer.global_step, cast(int, self.trainer.max_steps))
        self.policy.lr = scheduled if self._held_lr is None else self._held_lr

    def pre_train(self) -> None:
        # The callbacks' `pre_train` has run: pass on what it measured, and what a checkpoint held of its last step.
        self.trainer._log_metrics()

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self._apply_lr()
        with self._stopwatch.measure("training"):
            metrics = self.accumulate_gradient(batch["episodes"])
        for name, value in {**batch["metrics"], **metrics}.items():
            self.record_metric(name, value)

    def accumulate_gradient(self, episodes: list[Episode]) -> dict[str, float]:
        """Adds the gradient of the episodes' loss, one row at a time, and returns the metrics."""
        tokens = sum(int(episode.loss_mask.sum()) for episode in episodes)
        self._has_gradient = tokens > 0
        if not tokens:
            return {"loss/policy_avg": 0.0, "loss/total_avg": 0.0, "batch/trained_tokens": 0, "batch/packed_tokens": 0}
        denominator = tokens if self.algorithm.loss_denominator == "token" else float(self.algorithm.loss_denominator)
        sums: defaultdict[str, float] = defaultdict(float)
        largest_gap = 0.0
        for micro in micro_batches(episodes, self.pack_length, self._dp_group, self.model.device):
            row, mask, sampler_logprobs, advantages, sequence = (
                micro.row,
                micro.mask,
                micro.sampler_logprobs,
                micro.advantages,
                micro.sequence,
            )
            logprobs = row.logprobs(self.model, self.temperature)
            # The batch gets one update, so the policy before it is the one that was just computed.
            ratio = (logprobs - logprobs.detach()).exp()
            losses, clipped = dapo(ratio, advantages, self.algorithm.clip_lower, self.algorithm.clip_higher)
            if self.algorithm.use_rho_correction:
                rho = rho_weights(logprobs.detach(), sampler_logprobs, mask, sequence, self.algorithm)[0]
                losses = losses * rho
                sums["val/rho_weight"] += rho[mask].sum().item() / tokens
            loss = losses[mask].sum() / denominator
            (loss * get_world_size(self._dp_group)).backward()  # FSDP averages over the ranks.
            gap = (logprobs.detach() - sampler_logprobs)[mask].abs()
            largest_gap = max([largest_gap, *gap.tolist()])
            sums["loss/policy_avg"] += loss.item()
            sums["loss/total_avg"] += loss.item()
            sums["policy/clipfrac_avg"] += clipped[mask].sum().item() / tokens
            sums["val/ratio"] += ratio[mask].sum().item() / tokens
            sums["sampler/logprob_diff_mean"] += gap.sum().item() / tokens
            sums["batch/packed_tokens"] += len(row)
        ranks = all_gather_object((dict(sums), largest_gap), self._dp_group)
        totals = {name: sum(found[name] for found, _ in ranks) for name in sums}
        return {**totals, "sampler/logprob_diff_max": max(gap for _, gap in ranks), "batch/trained_tokens": tokens}

    def discard_update(self) -> None:
        """Called before `optim_step`, this leaves the weights as they are."""
        self._has_gradient = False

    def optim_step(self) -> None:
        with self._stopwatch.measure("training"):
            norm = self.policy.gradient_norm() if self._has_gradient else torch.zeros(())
            if not norm.isfinite():
                self._skip_update()
            elif self._has_gradient:
                self._skipped_in_a_row = 0
                self.policy.step(norm)
        self.record_metric("lr", self.get_lr())
        self.record_metric("optim/grad_norm", norm)
        self.record_metric("optim/skipped_updates", self._skipped)

    def _skip_update(self) -> None:
        self._skipped += 1
        self._skipped_in_a_row += 1
        log.warning("The gradient of step %d is not finite, so its update is skipped.", self.trainer.global_step)
        if self._skipped_in_a_row >= self.policy.settings.max_skipped_updates:
            self._halt.request(
                RunError(
                    f"The gradient was not finite {self._skipped_in_a_row} times in a row. Those updates were skipped. "
                    "Lower learning_rate, or check the scale of the rewards."
                )
            )

    def zero_grads(self) -> None:
        self.optim.zero_grad(set_to_none=True)

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        state = self.policy.state_dict()
        return {"model": state["model"]} if optim is False else state

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        live = self.state_dict(optim="optim" in state_dict)
        tree_map(Tensor.copy_, live, state_dict)

    def control_state(self) -> dict[str, Any]:
        """The small state that is saved with the Trainer's, where a change made in `post_step` is kept too."""
        return {"held_lr": self._held_lr, "skipped": self._skipped, "skipped_in_a_row": self._skipped_in_a_row}

    def load_control_state(self, state: dict[str, Any]) -> None:
        self._skipped, self._skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
        self.set_lr(state["held_lr"])
        if self._held_lr is not None:
            log.info(
                "The rate is held at %g, as it was when saved. A callback's set_lr(None) releases it.", self._held_lr
            )

    @property
    def eval_batch_spec(self) -> EvalBatchSpec:
        return EvalBatchSpec(rank_batch_size=self.pack_length)

    def eval_batch(self, batch: dict[str, Any], labels: Any = None) -> Tensor:
        return self.logprobs([(episode.prompt, episode.completion) for episode in batch["episodes"]])

    @torch.no_grad()
    def logprobs(self, pairs: list[Pair]) -> Tensor:
        """Of the completions' tokens, one completion after another. Every rank must call this."""
        logprobs = Row(pairs, self.model.device).logprobs(self.model, self.temperature)
        reshard(self.model)
        return logprobs

    def num_flops_per_token(self, seq_len: int) -> int:  # type: ignore[override]
        return self.model.num_flops_per_token(seq_len)

    def global_num_flops_in_batch(self, batch: dict[str, Any]) -> None:
        return None
