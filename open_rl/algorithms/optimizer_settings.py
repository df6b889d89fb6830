from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting

SCHEDULES = ("constant", "cosine", "linear")


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    """Optimizer"""

    optim: str = setting(
        "adamw",
        "muon updates the blocks' matrices with Muon, at AdamW's scale, and leaves the other weights to AdamW.",
        choices=("adamw", "muon"),
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Unset, it is 1e-6 in RL, 2e-5 in SFT and 5e-7 in DPO, and "
        "ten times that with use_peft.",
        minimum=0,
    )
    lr_scheduler_type: str = setting(
        "constant",
        "After warm-up, cosine falls to min_lr_rate and linear towards 0. SFT and DPO default to linear.",
        choices=SCHEDULES,
    )
    lr_scheduler_style: str = setting(
        "olmo_core",
        "olmo_core: the rate changes with each step, and is never 0. transformers: it changes with each update, and "
        "a warm-up starts at 0. verl: like that, but with each step.",
        choices=("olmo_core", "transformers", "verl"),
    )
    min_lr_rate: float = setting(
        0.1, "The share of the peak rate at which the cosine schedule ends.", minimum=0, maximum=1
    )
    warmup_ratio: float = setting(
        0.0, "The share of steps over which the rate rises. SFT and DPO default to 0.03.", minimum=0, maximum=1
    )
    warmup_steps: int = setting(
        0,
        "Steps of warm-up, instead of warmup_ratio. With lr_scheduler_style transformers it counts updates.",
        minimum=0,
        maximum=1e15,
    )
    weight_decay: float = setting(0.0, "Decoupled weight decay.", minimum=0)
    decay_bias_and_norm: bool = setting(True, "Apply weight_decay to biases and the norms' weights too.")
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", minimum=0, maximum=0.999999)
    adam_beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", minimum=0, maximum=0.999999)
    adam_epsilon: float = setting(1e-8, "AdamW adds this to its divisor.", minimum=1e-30, maximum=1)
    muon_momentum: float = setting(0.95, "Muon's decay of the mean gradient.", minimum=0, maximum=0.999999)
    max_grad_norm: float | None = setting(1.0, "Gradients are clipped to this norm; null turns that off.", above=0)
    max_skipped_updates: int = setting(
        3, "A non-finite gradient skips its update; this many in a row stop the run.", minimum=1
    )

    @property
    def peak_rate(self) -> float:
        assert self.learning_rate is not None, "load_config fills it in"
        return self.learning_rate

    @property
    def rate_follows_updates(self) -> bool:
        """Whether the schedule counts updates, and not steps."""
        return self.lr_scheduler_style == "transformers"

    def check(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("warmup_steps and warmup_ratio both set the warm-up. Give one of them.")

    def unused(self) -> Iterator[Unused]:
        if self.lr_scheduler_type != "cosine":
            yield from self.without_effect(["min_lr_rate"], f"with lr_scheduler_type {self.lr_scheduler_type}")
        if self.optim != "muon":
            yield from self.without_effect(["muon_momentum"], "without optim muon")
        if not self.weight_decay:
            yield from self.without_effect(["decay_bias_and_norm"], "while weight_decay is 0")
