"""Learning-rate schedules over OLMo-core's. Steps count from 1, and none of them gets a rate of zero."""

from olmo_core.optim import ConstantWithWarmup, CosWithWarmup, LinearWithWarmup, Scheduler

from open_rl.algorithms.settings import SCHEDULES
from open_rl.errors import InputError


def build_constant(warmup_steps: int, total_steps: int) -> Scheduler:
    return ConstantWithWarmup(warmup=warmup_steps)


def build_cosine(warmup_steps: int, total_steps: int) -> Scheduler:
    """Reaches a tenth of the peak at the last step."""
    return CosWithWarmup(warmup=warmup_steps, alpha_f=0.1, t_max=max(total_steps, warmup_steps + 1))


def build_linear(warmup_steps: int, total_steps: int) -> Scheduler:
    """Would reach zero one step after the last."""
    return LinearWithWarmup(warmup=warmup_steps, alpha_f=0.0, t_max=total_steps + 1)


_BUILDERS = {"constant": build_constant, "cosine": build_cosine, "linear": build_linear}


def build_scheduler(name: str, *, total_steps: int, warmup_ratio: float = 0.0) -> Scheduler:
    if name not in _BUILDERS:
        raise InputError(f"lr_scheduler_type must be one of {', '.join(SCHEDULES)}, but got {name!r}.")
    # The last warm-up step runs at the peak, so a warm-up of one step is no warm-up.
    return _BUILDERS[name](max(1, round(warmup_ratio * total_steps)), total_steps)
