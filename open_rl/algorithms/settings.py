from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, setting

SCHEDULES = ("constant", "cosine", "linear")


@dataclass
class AlgorithmSettings(Settings):
    """Algorithm"""

    advantage_normalization_type: str = setting(
        "centered",
        "centered: reward minus the group's mean. standard: also divided by the group's standard deviation.",
        choices=("centered", "standard"),
    )
    mask_truncated_completions: bool = setting(
        False, "Leave samples that reached response_length out of the loss. They still count in the baseline."
    )
    loss_fn: str = setting("dapo", "The policy loss.", choices=("dapo",))
    clip_lower: float = setting(0.2, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_higher: float = setting(0.272, "The ratio is clipped at 1 plus this.", minimum=0)
    loss_denominator: str = setting(
        "token", "What the summed loss is divided by: token (the tokens trained on), or a number."
    )
    use_rho_correction: bool = setting(True, "Weigh each token by rho: the trainer's probability over the sampler's.")
    rho_clamp_lower_bound: float = setting(0.0, "Smaller weights are raised to this; 0 is off.", minimum=0)
    rho_clamp_upper_bound: float = setting(2.0, "Larger weights are lowered to this; 0 is off.", minimum=0)
    rho_mask_lower_bound: float = setting(0.0, "Tokens with a smaller rho get no weight; 0 is off.", minimum=0)
    rho_mask_upper_bound: float = setting(0.0, "Tokens with a larger rho get no weight; 0 is off.", minimum=0)
    rho_mask_sequence_level: bool = setting(False, "Take rho as its geometric mean over each response.")

    def check(self) -> None:
        if self.loss_denominator != "token" and not _is_positive_number(self.loss_denominator):
            raise InputError(f"loss_denominator must be token or a number above 0, but got {self.loss_denominator!r}.")


def _is_positive_number(text: str) -> bool:
    try:
        return 0 < float(text) < float("inf")
    except ValueError:
        return False


@dataclass
class OptimizerSettings(Settings):
    """Optimizer"""

    learning_rate: float = setting(1e-6, "AdamW's peak learning rate.", minimum=0)
    lr_scheduler_type: str = setting(
        "constant", "After warm-up, cosine falls to a tenth and linear falls towards 0.", choices=SCHEDULES
    )
    warmup_ratio: float = setting(0.0, "The share of steps over which the rate rises.", minimum=0, maximum=1)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", minimum=0)
    max_grad_norm: float | None = setting(1.0, "Gradients are clipped to this norm; null turns that off.", above=0)
    max_skipped_updates: int = setting(
        3, "A non-finite gradient skips its update; this many in a row stop the run.", minimum=1
    )
