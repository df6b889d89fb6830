"""Learning-rate schedules, as OLMo-core's `Scheduler`. Positions in them count from 1."""

import math
from dataclasses import dataclass
from typing import Any

from olmo_core.optim import ConstantWithWarmup, CosWithWarmup, LinearWithWarmup, Scheduler

from open_rl.algorithms.optimizer_settings import OptimizerSettings


def build_scheduler(settings: OptimizerSettings, steps: int, updates: int) -> Scheduler:
    """Returns the schedule for a run of `steps` steps, with `updates` optimizer updates in all."""
    shape = settings.lr_scheduler_type
    floor = settings.min_lr_rate
    # Each trainer rounds the warm-up in its own way.
    if settings.lr_scheduler_style == "transformers":
        warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * updates)
        return FromZero(shape=shape, warmup=warmup, total=updates, floor=floor)
    if settings.lr_scheduler_style == "verl":
        warmup = settings.warmup_steps or math.floor(settings.warmup_ratio * steps)
        return FromZero(shape=shape, warmup=warmup, total=steps, floor=floor)

    # The last warm-up step runs at the peak, so a warm-up of one step is no warm-up.
    warmup = settings.warmup_steps or max(1, round(settings.warmup_ratio * steps))
    if shape == "cosine":  # It reaches its floor at the last step.
        return CosWithWarmup(warmup=warmup, alpha_f=floor, t_max=max(steps, warmup + 1))
    if shape == "linear":  # It would reach zero one step after the last.
        return LinearWithWarmup(warmup=warmup, alpha_f=0.0, t_max=max(steps, warmup) + 1)
    return ConstantWithWarmup(warmup=warmup)


@dataclass
class FromZero(Scheduler):
    """The schedules of transformers and verl, in which a rate follows from how many positions came before."""

    shape: str = "constant"
    warmup: int = 0
    total: int = 1
    floor: float = 0.0
    """The share of the peak at which cosine ends."""

    def get_lr(self, initial_lr: Any, current: int, t_max: int) -> Any:
        done = current - 1
        if done < self.warmup:
            return initial_lr * done / self.warmup
        progress = min(1.0, (done - self.warmup) / max(1, self.total - self.warmup))
        if self.shape == "linear":
            return initial_lr * (1 - progress)
        if self.shape == "cosine":
            return initial_lr * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2)
        return initial_lr
