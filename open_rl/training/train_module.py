"""The one train module. It takes a batch's data, and drives Learners through the step's updates on a schedule.

What the data mean is their objectives' business. Its methods are collective. The data are on the first rank, and the
other ranks' lists of them are empty.
"""

import dataclasses
import logging
import math
from statistics import fmean
from typing import Any, Protocol, cast

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_rank
from olmo_core.nn.transformer import Transformer
from olmo_core.optim import Scheduler
from olmo_core.train.train_module import EvalBatchSpec
from torch import Tensor

from open_rl.algorithms.objective import OLD_LOGPROBS, REFERENCE_LOGPROBS
from open_rl.algorithms.optimizer_settings import OptimizerSettings
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.algorithms.to_data import with_one_routing
from open_rl.devices.out_of_memory import needing_memory
from open_rl.errors import RunError
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import MicroBatch
from open_rl.learner.optimizer import AdamParams
from open_rl.learner.sampling_masks import is_truncated
from open_rl.processes.halt import Halt, Interrupted
from open_rl.processes.ranks import from_first_rank
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.forms import ControlForm, UnfinishedStep
from open_rl.training.model_state import ModelState, MovingAverage
from open_rl.training.progress import StepProgress, plan_updates
from open_rl.training.trainee import Trainee
from open_rl.types import Datum

log = logging.getLogger(__name__)

_PACKED = "batch/packed_tokens"
_POLICY_NORM = "optim/grad_norm"
needing_memory_to_train = needing_memory(
    "training", "Lower pack_length or per_device_train_batch_size, or turn gradient_checkpointing on."
)


class TrainBatch(Protocol):
    """What the train module asks of the loader's batch, on the first rank."""

    def freeze(self) -> None:
        """Ends the time in which callbacks may edit it."""

    def to_data(self) -> list[Datum]:
        """Data that must share an update have the same `episode`. Those numbers rise from 0."""

    def __getitem__(self, key: str, /) -> Any:
        """`metrics` is what is logged of the batch."""


class _TrainerWithHooks(Protocol):
    def run_hook(self, hook: str) -> None: ...


class LearnerTrainModule(ModelState):
    """Trains the policy and any critic on a batch. A step's last update is left to the Trainer's `optim_step`."""

    def __init__(
        self,
        policy: Trainee,
        algorithm: AlgorithmSettings,
        settings: OptimizerSettings,
        scheduler: Scheduler,
        halt: Halt,
        stopwatch: Stopwatch,
        reference: Learner | None,
        others: dict[str, Trainee],
        has_new_reference: bool,
        teacher: MovingAverage | None = None,
    ) -> None:
        """`algorithm` says how a step's data are dealt to its updates."""
        super().__init__(policy.learner, reference, others, has_new_reference, teacher)
        self.objective = policy.objective
        self.model = policy.learner.model
        self.optim = policy.learner.optimizer.adamw
        self.stopwatch = stopwatch
        self.progress = StepProgress()
        self.finished_steps = 0
        self.update_metrics: dict[str, float] = {}
        """The metrics of the update whose gradient is in place."""
        self.is_mid_update = False
        """While this holds, the weights are neither one update's nor the next one's."""
        self._policy = policy
        policy.learner.replays_routing = True
        self._algorithm = algorithm
        self._settings = settings
        self._scheduler = scheduler
        self._halt = halt
        self._configured_beta = policy.objective.beta
        self._held_lr: float | None = None
        self._held_beta: float | None = None
        self._skipped = 0
        self._skipped_in_a_row = 0
        self._with_gradient: dict[str, Learner] = {}
        """The Learners whose gradient is in place, by the name of their gradient norm's metric."""
        self.policy.optimizer.lr = policy.peak_rate

    @property
    def updates_done(self) -> int:
        """How many updates of an unfinished step the weights hold."""
        return self.progress.done

    @property
    def dp_process_group(self) -> dist.ProcessGroup | None:
        return self.policy.dp_group

    def get_lr(self) -> float:
        """Returns the rate in the optimizer's own parameter groups."""
        return self.policy.optimizer.lr

    def set_lr(self, lr: float | None) -> None:
        """Holds the policy's rate at `lr`, also across a resume, until `set_lr(None)` hands it back to the schedule."""
        if lr is not None and not 0 <= lr < math.inf:
            raise ValueError(f"set_lr needs a rate of at least 0, or None, but got {lr}.")
        self._held_lr = None if lr is None else float(lr)
        self._apply_lr()

    def get_beta(self) -> float:
        return self.objective.beta

    def set_beta(self, beta: float | None) -> None:
        """Holds the KL weight at `beta`, also across a resume, until `set_beta(None)` hands it back to the setting."""
        if beta is not None and not 0 <= beta < math.inf:
            raise ValueError(f"set_beta needs a weight of at least 0, or None, but got {beta}.")
        if beta is not None and self.reference is None:
            raise ValueError("set_beta needs a reference. Set beta above 0, or turn load_ref_policy on.")
        self._held_beta = None if beta is None else float(beta)
        self.objective.beta = self._configured_beta if self._held_beta is None else self._held_beta

    def _apply_lr(self) -> None:
        position = max(self.trainer.global_step, 1)
        if self._settings.rate_follows_updates:
            position = (position - 1) * self._algorithm.updates_per_step + self.progress.done + 1
        share = float(self._scheduler.get_lr(1.0, position, cast(int, self.trainer.max_steps)))
        self.policy.optimizer.lr = self._policy.peak_rate * share if self._held_lr is None else self._held_lr
        for other in self.others.values():
            other.learner.optimizer.lr = other.peak_rate * share

    def pre_train(self) -> None:
        # The callbacks' `pre_train` has run: pass on what it measured, and what a checkpoint held of its last step.
        self.trainer._log_metrics()

    @needing_memory_to_train
    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self._apply_lr()
        with self.stopwatch.measure("training"):
            from_first_rank(lambda: cast(TrainBatch, batch).freeze())
            # A step that a checkpoint holds in part keeps its data, since its old log-probs cannot be had again.
            if not self.updates_done:
                self._begin(cast(TrainBatch, batch))
            # A resume may have added the reference, so this is not only for a new step.
            if self.progress.updates and self._needs(REFERENCE_LOGPROBS) and not self.progress.has_reference_logprobs:
                assert self.reference is not None
                self._add_logprobs(REFERENCE_LOGPROBS, self.reference)
                self.progress.has_reference_logprobs = True
            self._all_but_the_last_update()
        for name, value in self.progress.metrics.items():
            self.record_metric(name, value)

    def _trainees(self) -> dict[str, Trainee]:
        """Returns the trainees that this step updates, by the name of their gradient norm's metric."""
        every = {f"{name}/grad_norm": other for name, other in self.others.items()}
        every[_POLICY_NORM] = self._policy
        return {name: trainee for name, trainee in every.items() if self.trainer.global_step >= trainee.first_step}

    def _needs(self, name: str) -> bool:
        return any(name in trainee.objective.needs for trainee in self._trainees().values())

    def _begin(self, batch: TrainBatch) -> None:
        """Takes the batch's data, and adds what must be computed before the first update."""
        progress = self.progress = StepProgress()

        def take_data() -> tuple[int, dict[str, float]]:
            progress.data = with_one_routing(batch.to_data())
            return progress.episode_count, dict(batch["metrics"])

        count, progress.metrics = from_first_rank(take_data)
        is_last_step = self.trainer.global_step == self.trainer.max_steps
        progress.updates = plan_updates(count, self._algorithm, is_last_step)
        if len(progress.updates) > 1 or self._needs(REFERENCE_LOGPROBS):
            self._settle_sampling_masks()
        if len(progress.updates) > 1 and self._needs(OLD_LOGPROBS):
            self._add_logprobs(OLD_LOGPROBS, self.policy)

    def _settle_sampling_masks(self) -> None:
        """Derives the masks that the engine has not reported, so that all passes of the step use the same ones."""
        data = self.progress.data
        lacking = [index for index, datum in enumerate(data) if is_truncated(datum) and datum.sampling_mask is None]
        if from_first_rank(lambda: bool(lacking)):
            masks = self.policy.forward([data[index] for index in lacking], MicroBatch.sampling_masks)
            for index, mask in zip(lacking, masks, strict=True):
                data[index] = dataclasses.replace(data[index], sampling_mask=mask)

    def _add_logprobs(self, name: str, learner: Learner) -> None:
        data = self.progress.data
        results = learner.forward(data)
        self.progress.data = [datum.with_inputs(**{name: values}) for datum, values in zip(data, results, strict=True)]

    def _all_but_the_last_update(self) -> None:
        """Takes all of the step's updates but the last, whose gradient it computes and leaves in place."""
        progress = self.progress
        while progress.done < len(progress.updates):
            if self._settings.rate_follows_updates:
                self._apply_lr()
            self._compute_gradients()
            if progress.done == 0:
                cast(_TrainerWithHooks, self.trainer).run_hook("pre_first_update")
                if not self._with_gradient:  # A callback has discarded it.
                    return
            if progress.done == len(progress.updates) - 1:
                return
            self._update()
            # A step of many updates may take longer than a preemption waits.
            if self._halt.agree():
                raise Interrupted

    def _compute_gradients(self) -> None:
        shuffle_seed = self.trainer.global_step if self._algorithm.shuffle_mini_batches else None
        mini_batch = self.progress.next_mini_batch(shuffle_seed)
        self.update_metrics = {}
        for norm_name, trainee in self._trainees().items():
            objective = trainee.objective
            data = objective.weigh(mini_batch, self.progress.data)
            output = trainee.learner.forward_backward(data, objective, objective.needs_whole_episodes)
            self.update_metrics |= {**output.metrics, _PACKED: output.packed_tokens}
            self._with_gradient[norm_name] = trainee.learner

    def discard_update(self) -> None:
        """Drops the gradient that is in place. In `pre_first_update`, that leaves out all of the step's updates."""
        self._with_gradient.clear()

    def optim_step(self) -> None:
        with self.stopwatch.measure("training"):
            self._update()
            self.move_teacher()
        by_update = self.progress.by_update
        self.progress = StepProgress()
        self.finished_steps = self.trainer.global_step
        metrics = dict.fromkeys([*self.objective.always_logs, _POLICY_NORM], 0.0)
        for name, values in by_update.items():
            metrics[name] = max(values) if name.endswith("_max") else fmean(values)
        metrics[_PACKED] = sum(by_update[_PACKED])
        metrics |= {"lr": self.get_lr(), "optim/skipped_updates": self._skipped}
        if self._held_beta is not None:
            metrics["beta"] = self._held_beta
        for name, other in self.others.items():
            metrics[f"{name}/lr"] = other.learner.optimizer.lr
        for name, value in metrics.items():
            self.record_metric(name, value)

    def _update(self) -> None:
        norms = {name: learner.gradient_norm() for name, learner in self._with_gradient.items()}
        self.is_mid_update = True
        # All learners skip together.
        if not all(map(math.isfinite, norms.values())):
            self._skip_update()
        elif norms:
            self._skipped_in_a_row = 0
            for name, learner in self._with_gradient.items():
                learner.optim_step(_adam_params(self._settings, learner.optimizer.lr), norms[name])
        for name, value in {**self.update_metrics, **norms}.items():
            self.progress.by_update[name].append(value)
        self.update_metrics = {}
        self.progress.done += 1
        self.zero_grads()
        self.is_mid_update = False

    def _skip_update(self) -> None:
        self._skipped += 1
        self._skipped_in_a_row += 1
        log.warning("A gradient of step %d is not finite, so its update is skipped.", self.trainer.global_step)
        if self._skipped_in_a_row >= self._settings.max_skipped_updates:
            self._halt.request(
                RunError(
                    f"The gradient was not finite {self._skipped_in_a_row} times in a row. Those updates were skipped. "
                    "Lower learning_rate, or check the scale of the rewards."
                )
            )

    def zero_grads(self) -> None:
        self._with_gradient.clear()
        self.policy.zero_grads()
        for other in self.others.values():
            other.learner.zero_grads()

    def control_state(self) -> ControlForm:
        """Returns the small state that is saved with the Trainer's, where a change made in `post_step` is kept too."""
        return {
            "held_lr": self._held_lr,
            "held_beta": self._held_beta,
            "skipped": self._skipped,
            "skipped_in_a_row": self._skipped_in_a_row,
        }

    def load_control_state(self, state: ControlForm) -> None:
        self._skipped = state["skipped"]
        self._skipped_in_a_row = state["skipped_in_a_row"]
        self.set_lr(state["held_lr"])
        if self._held_lr is not None:
            log.info("The rate is held at %g, as it was when saved. set_lr(None) releases it.", self._held_lr)
        if (beta := state["held_beta"]) is not None:
            if self.reference is None:
                log.warning("beta was held at %g, but there is no reference now, so there is no KL term.", beta)
            else:
                self.set_beta(beta)
                log.info("beta is held at %g, as it was when saved. set_beta(None) releases it.", beta)

    def load_unfinished_step(self, state: UnfinishedStep) -> None:
        self.progress = StepProgress.from_form(state["progress"])
        self._skipped = state["skipped"]
        self._skipped_in_a_row = state["skipped_in_a_row"]

    @property
    def eval_batch_spec(self) -> EvalBatchSpec:
        return EvalBatchSpec(rank_batch_size=self.policy.packer.row_tokens)

    def eval_batch(self, batch: dict[str, Any], labels: Any = None) -> Tensor:
        """Returns the log-probs of the batch's targets, one datum after another."""
        logprobs = self.policy.forward(cast(TrainBatch, batch).to_data() if get_rank() == 0 else [])
        return torch.from_numpy(from_first_rank(lambda: np.concatenate(logprobs)))

    def num_flops_per_token(self, seq_len: int) -> int:  # type: ignore[override]
        if isinstance(self.model, Transformer):
            return self.model.num_flops_per_token(seq_len)
        return int(self.model.training_flop())

    def global_num_flops_in_batch(self, batch: dict[str, Any]) -> None:
        return None


def _adam_params(settings: OptimizerSettings, rate: float) -> AdamParams:
    return AdamParams(
        rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        decay_bias_and_norm=settings.decay_bias_and_norm,
        # The other styles begin a warm-up at 0, and that update's gradient still enters the moments.
        rests_at_zero_rate=settings.lr_scheduler_style == "olmo_core",
        muon_momentum=settings.muon_momentum,
    )
