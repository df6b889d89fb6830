from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, setting

SCHEDULES = ("constant", "cosine", "linear")
LOSSES = ("dapo", "cispo", "gspo", "sapo")
_RHO = (
    "clamp_lower_bound",
    "clamp_upper_bound",
    "mask_lower_bound",
    "mask_upper_bound",
    "mask_sequence_level",
    "mask_tv_divergence",
)


@dataclass(frozen=True)
class AlgorithmSettings(Settings):
    """Algorithm"""

    advantage_estimator: str = setting("grpo", "gae trains a critic.", choices=("grpo", "rloo", "reinforce_pp", "gae"))
    advantage_normalization_type: str = setting(
        "centered",
        "For grpo. centered: reward minus the group's mean. standard: also divided by its standard deviation.",
        choices=("centered", "standard"),
    )
    mask_truncated_completions: bool = setting(
        False, "Leave samples that reached response_length out of the loss. They still count in a group's baseline."
    )
    loss_fn: str = setting("dapo", f"One of {', '.join(LOSSES)}, or your own as file.py:function.")
    clip_lower: float = setting(0.2, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_higher: float = setting(0.272, "The ratio is clipped at 1 plus this.", minimum=0, maximum=1e38)
    sapo_temperature_pos: float = setting(
        1.0, "Sharpness of sapo's gate for positive advantages.", above=0, maximum=1e38
    )
    sapo_temperature_neg: float = setting(
        1.05, "Sharpness of sapo's gate for negative advantages.", above=0, maximum=1e38
    )
    loss_denominator: str = setting(
        "token",
        "How tokens' losses are averaged: token (over all tokens), sequence (within each sample, then over samples), "
        "constant (divided by samples x response_length), or a number to divide by.",
    )
    num_mini_batches: int = setting(1, "Parts of a batch, each with an update of its own.", minimum=1)
    num_epochs: int = setting(1, "Passes over each batch.", minimum=1, maximum=10_000)
    record_entropy: bool = setting(False, "Log the exact entropy of the policy.")
    entropy_coef: float = setting(0.0, "This times the entropy is taken off the loss.", minimum=0)
    beta: float = setting(0.0, "This times the KL to the reference policy is added to the loss.", minimum=0)
    kl_estimator: int = setting(2, "0: d. 1: d^2 / 2. 2: exp(-d) - 1 + d. 3: ratio x d.", minimum=0, maximum=3)
    load_ref_policy: bool | None = setting(
        None, "Unset, it is on when beta is above 0. With beta 0, it only logs the KL."
    )
    ref_model_name_or_path: str | None = setting(
        None, "The KL reference. Unset, it is the model that the run starts from.", is_path=True
    )
    ref_policy_update_freq: int | None = setting(None, "Steps between moves of the reference. Unset, never.", minimum=1)
    alpha: float = setting(0.6, "The policy's share in such a move.", above=0, maximum=1)
    teacher_name_or_path: str | None = setting(
        None, "The teacher of on-policy distillation. It must share the model's vocabulary.", is_path=True
    )
    teacher_weight: float = setting(
        1.0,
        "Each token's advantage gains this times the teacher's log-prob minus the sampler's.",
        above=0,
        maximum=1e30,
    )
    use_vllm_logprobs: bool = setting(False, "Take the ratio against the sampler's log-probs, not the trainer's.")
    use_rho_correction: bool | None = setting(
        None, "Weigh tokens by rho, the trainer's probability over the sampler's. Unset: on, unless use_vllm_logprobs."
    )
    rho_clamp_lower_bound: float = setting(0.0, "Smaller weights are raised to this; 0 is off.", minimum=0)
    rho_clamp_upper_bound: float = setting(
        2.0, "Larger weights are lowered to this; 0 is off.", minimum=0, maximum=1e38
    )
    rho_mask_lower_bound: float = setting(0.0, "Tokens with a smaller rho get no weight; 0 is off.", minimum=0)
    rho_mask_upper_bound: float = setting(0.0, "Tokens with a larger rho get no weight; 0 is off.", minimum=0)
    rho_mask_sequence_level: bool = setting(False, "Take rho as its geometric mean over each response.")
    rho_mask_tv_divergence: bool = setting(
        False,
        "The mask's bounds are for each response's mean |rho - 1|. Outside them, only tokens whose update would "
        "widen that gap get no weight (VACO).",
    )

    @property
    def has_group_baseline(self) -> bool:
        return self.advantage_estimator in ("grpo", "rloo")

    @property
    def updates_per_step(self) -> int:
        return self.num_mini_batches * self.num_epochs

    def check(self) -> None:
        if self.loss_fn not in LOSSES and ":" not in self.loss_fn:
            raise InputError(
                f"loss_fn must be one of {', '.join(LOSSES)}, or file.py:function, but got {self.loss_fn!r}."
            )
        if self.loss_denominator not in ("token", "sequence", "constant") and not _is_positive(self.loss_denominator):
            raise InputError(
                f"loss_denominator must be token, sequence, constant or a number above 0, "
                f"but got {self.loss_denominator!r}."
            )
        if self.advantage_estimator != "grpo":
            self.refuse_unused(["advantage_normalization_type"], f"with advantage_estimator {self.advantage_estimator}")
        sapo = ["sapo_temperature_pos", "sapo_temperature_neg"]
        unused = {"dapo": sapo, "gspo": sapo, "cispo": ["clip_lower", *sapo], "sapo": ["clip_lower", "clip_higher"]}
        if self.loss_fn in unused:
            self.refuse_unused(unused[self.loss_fn], f"with loss_fn {self.loss_fn}")
        if not self.teacher_name_or_path:
            self.refuse_unused(["teacher_weight"], "without teacher_name_or_path")
        self._check_reference()
        self._check_rho()

    @property
    def uses_reference(self) -> bool:
        return bool(self.beta or self.load_ref_policy)

    def _check_reference(self) -> None:
        if self.beta and self.load_ref_policy is False:
            raise InputError(f"beta is {self.beta:g}, which needs a reference. Remove load_ref_policy, or set beta 0.")
        if not self.uses_reference:
            self.refuse_unused(["kl_estimator", "ref_model_name_or_path", "ref_policy_update_freq"], "while beta is 0")
        if not self.ref_policy_update_freq:
            self.refuse_unused(["alpha"], "without ref_policy_update_freq")

    def _check_rho(self) -> None:
        if self.use_vllm_logprobs and self.use_rho_correction:
            raise InputError("With use_vllm_logprobs the ratio already holds rho. Turn it or use_rho_correction off.")
        if self.use_vllm_logprobs or self.use_rho_correction is False:
            self.refuse_unused([f"rho_{name}" for name in _RHO], "while use_rho_correction is off")
        if not (self.rho_mask_lower_bound or self.rho_mask_upper_bound):
            self.refuse_unused(["rho_mask_tv_divergence"], "without rho_mask_upper_bound or rho_mask_lower_bound")
        for kind in ["clamp"] if self.rho_mask_tv_divergence else ["clamp", "mask"]:
            lower, upper = (getattr(self, f"rho_{kind}_{end}_bound") for end in ("lower", "upper"))
            if lower > 1 or 0 < upper < 1:
                raise InputError(
                    f"rho_{kind}_lower_bound must be at most 1, and rho_{kind}_upper_bound at least 1 or 0."
                )

    @property
    def corrects_rho(self) -> bool:
        return not self.use_vllm_logprobs and self.use_rho_correction is not False


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < float("inf")
    except ValueError:
        return False


@dataclass(frozen=True)
class CriticSettings(Settings):
    """Critic (advantage_estimator gae)"""

    critic_name_or_path: str | None = setting(
        None,
        "A classifier, reward model or language model to start from. Unset, it is the policy with a new head.",
        is_path=True,
    )
    critic_learning_rate: float = setting(1e-5, "The critic's peak rate. It follows the policy's schedule.", minimum=0)
    critic_warmup_steps: int = setting(0, "First steps in which only the critic is trained.", minimum=0)
    value_clip: float | None = setting(0.2, "How far a value may move within a batch; null turns that off.", above=0)
    gamma: float = setting(1.0, "Discount for each token.", minimum=0, maximum=1)
    gae_lambda: float = setting(
        0.95, "1 uses the final reward alone, and 0 the next value alone.", minimum=0, maximum=1
    )
    whiten_advantages: bool = setting(True, "Give the batch's advantages a mean of 0 and a variance of 1.")


@dataclass(frozen=True)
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
