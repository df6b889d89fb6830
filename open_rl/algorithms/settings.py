from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting

LOSSES = ("dapo", "cispo", "gspo", "sapo", "dppo")
DENOMINATORS = ("token", "step_token", "sequence", "constant")
_OF_LOSSES = {
    "dapo": ("clip_lower", "clip_higher", "delta"),
    "gspo": ("clip_lower", "clip_higher", "delta"),
    "cispo": ("clip_higher",),
    "sapo": ("sapo_temperature_pos", "sapo_temperature_neg"),
    "dppo": ("dppo_divergence", "dppo_threshold", "dppo_ratio_cap"),
}
_RHO_OF_SEQUENCES = ("rho_mask_sequence_level", "rho_mask_tv_divergence", "rho_sequence_product")
_RHO = (
    "rho_clamp_lower_bound",
    "rho_clamp_upper_bound",
    "rho_mask_lower_bound",
    "rho_mask_upper_bound",
    *_RHO_OF_SEQUENCES,
)


class EstimatorTraits(NamedTuple):
    """What the other settings need to know of an estimator. `estimators.py` builds it."""

    has_group_baseline: bool = False
    has_critic: bool = False
    has_no_use_for: tuple[str, ...] = ("advantage_normalization_type", "keep_all_samples")
    compares_terms: bool = False
    """Whether it reads each term of the reward, and standardises those."""


ESTIMATORS = {
    "grpo": EstimatorTraits(has_group_baseline=True, has_no_use_for=()),
    "rloo": EstimatorTraits(has_group_baseline=True, has_no_use_for=("advantage_normalization_type",)),
    "maxrl": EstimatorTraits(has_group_baseline=True, has_no_use_for=("advantage_normalization_type",)),
    "gdpo": EstimatorTraits(
        has_group_baseline=True, has_no_use_for=("advantage_normalization_type",), compares_terms=True
    ),
    "reinforce_pp": EstimatorTraits(),
    "gae": EstimatorTraits(has_critic=True),
}
_OWN_ESTIMATOR = EstimatorTraits(has_no_use_for=("advantage_normalization_type",))


@dataclass(frozen=True)
class AlgorithmSettings(Settings):
    """Algorithm"""

    advantage_estimator: Any = setting(
        "grpo", f"One of {', '.join(ESTIMATORS)}, or your own as file.py:function. gae trains a critic."
    )
    advantage_normalization_type: str = setting(
        "centered",
        "For grpo. centered: reward minus the group's mean. standard: also divided by its standard deviation. "
        "batch: divided by that of the whole step's rewards instead.",
        choices=("centered", "standard", "batch"),
    )
    advantage_std_correction: int = setting(
        0,
        "Which standard deviation divides advantages: 0 is the population's, 1 the sample's.",
        minimum=0,
        maximum=1,
    )
    advantage_std_epsilon: float = setting(1e-8, "Added to the standard deviation that divides advantages.", minimum=0)
    mask_truncated_completions: bool = setting(
        False, "Leave samples that reached response_length out of the loss. They still count in a group's baseline."
    )
    keep_all_samples: bool = setting(
        False,
        "Every sample keeps its place in an update, as in TRL. An unscored one has an advantage of 0, and a wholly "
        "masked one counts in loss_denominator sequence.",
    )
    loss_fn: str = setting("dapo", f"One of {', '.join(LOSSES)}, or your own as file.py:function.")
    clip_lower: float = setting(0.2, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_higher: float = setting(0.272, "The ratio is clipped at 1 plus this.", minimum=0, maximum=1e38)
    delta: float | None = setting(
        None,
        "The dual clip: a token of negative advantage with a ratio above this gets no gradient. Unset, it is off.",
        above=1,
        maximum=1e38,
    )
    sapo_temperature_pos: float = setting(
        1.0, "Sharpness of sapo's gate for positive advantages.", above=0, maximum=1e38
    )
    sapo_temperature_neg: float = setting(
        1.05, "Sharpness of sapo's gate for negative advantages.", above=0, maximum=1e38
    )
    dppo_divergence: str = setting(
        "tv",
        "How dppo measures a token's move. tv: the change of its probability. kl: the KL of it against all the rest.",
        choices=("tv", "kl"),
    )
    dppo_threshold: float | None = setting(
        None,
        "dppo stops pushing a token once it has moved this far. Unset, 0.15, or 0.05 for kl.",
        above=0,
        maximum=100,
    )
    dppo_ratio_cap: float = setting(20.0, "dppo weighs a token by its ratio, up to this.", minimum=1, maximum=1e38)
    score_centering: int = setting(
        0,
        "Take the sampler's drift out of the gradient, estimated from this many of its likeliest tokens; 0 is off. "
        "It replaces loss_fn.",
        minimum=0,
        maximum=1024,
    )
    off_policy_mask_threshold: float | None = setting(
        None,
        "A sample of negative advantage is dropped once the sampler's mean log-prob exceeds the policy's by this. "
        "Unset, none is.",
        minimum=0,
        maximum=1e38,
    )
    loss_denominator: str = setting(
        "token",
        "How tokens' losses are averaged: token (over the update's tokens), step_token (divided by the step's tokens "
        "/ num_mini_batches), sequence (within each sample, then over samples), constant (divided by samples x "
        "response_length), or a number to divide by.",
    )
    num_mini_batches: int = setting(1, "Parts of a batch, each with an update of its own.", minimum=1)
    shuffle_mini_batches: bool = setting(False, "Deal the samples to mini-batches at random, and not group by group.")
    num_epochs: int = setting(1, "Passes over each batch.", minimum=1, maximum=10_000)
    last_step_updates: int | None = setting(
        None, "The run's last step ends after this many updates. Unset, it has them all.", minimum=1
    )
    record_entropy: bool = setting(False, "Log the exact entropy of the policy.")
    entropy_coef: float = setting(0.0, "This times the entropy is taken off the loss.", minimum=0)
    router_replay: bool | None = setting(
        None,
        "Train a mixture of experts with those that the sampler chose. Unset, it is on where sampler and trainer round "
        "differently and the engine can report them.",
    )
    router_aux_loss_coef: float | None = setting(
        0.0,
        "There is no loss that balances experts, so only 0 trains. null asks for the model's own weight of that loss, "
        "as TRL does, and so refuses a model that has one.",
        minimum=0,
        maximum=0,
    )
    beta: float = setting(0.0, "This times the KL to the reference policy is added to the loss.", minimum=0)
    kl_estimator: int = setting(
        2,
        "The KL's estimate, from d = the policy's log-prob minus the reference's. "
        "0: d. 1: d^2 / 2. 2: exp(-d) - 1 + d. 3: ratio x d.",
        minimum=0,
        maximum=3,
    )
    use_bias_correction_kl: bool = setting(
        False, "Multiply kl_estimator 2 by the ratio, with its gradient, as TRL does."
    )
    kl_max: float | None = setting(
        None,
        "A token's value of kl_estimator 2 is capped at this, as in verl. Unset, it is not.",
        above=0,
        maximum=1e38,
    )
    load_ref_policy: bool | None = setting(
        None,
        "Load a reference policy, if only to log the KL. Unset, it is on when beta is above 0 or loss_fn needs it.",
    )
    ref_model_name_or_path: str | None = setting(
        None,
        "The KL reference, or DPO's. Unset, it is the starting model. A later stage keeps that of the stage before.",
        is_path=True,
    )
    ref_policy_update_freq: int | None = setting(
        None, "Steps between moves of the reference towards the policy. Unset, never.", minimum=1
    )
    alpha: float = setting(0.6, "The policy's share in each move of the reference.", above=0, maximum=1)
    teacher_name_or_path: str | None = setting(
        None, "The teacher of on-policy distillation. It must share the model's vocabulary.", is_path=True
    )
    teacher_weight: float = setting(
        1.0,
        "Each token's advantage gains this times the teacher's log-prob minus the sampler's. With distillation_topk, "
        "it weighs that loss.",
        above=0,
        maximum=1e30,
    )
    distillation_topk: int = setting(
        0,
        "Learn from this many of the teacher's likeliest tokens at each position. 0: from the sampled one alone.",
        minimum=0,
        maximum=1024,
    )
    teacher_context_key: str | None = setting(
        None, "A column that only the teacher sees. Without teacher_name_or_path, the model teaches itself."
    )
    teacher_prompt_template: str = setting(
        "{prompt}\n\n{privileged_context}",
        "The user's last message as the teacher sees it. {privileged_context} is the column teacher_context_key.",
    )
    teacher_model_kind: str = setting(
        "base",
        "Which weights teach when the model teaches itself. base: those that it starts from. live: its current ones. "
        "ema: their moving average.",
        choices=("base", "live", "ema"),
    )
    teacher_update_rate: float = setting(
        0.05, "The policy's share in each step of the ema teacher's average.", above=0, maximum=1
    )
    use_vllm_logprobs: bool = setting(False, "Take the ratio against the sampler's log-probs, not the trainer's.")
    use_rho_correction: bool | None = setting(
        None, "Weigh tokens by rho, the trainer's probability over the sampler's. Unset: on, unless use_vllm_logprobs."
    )
    rho_clamp_lower_bound: float = setting(0.0, "A smaller rho is raised to this; 0 is off.", minimum=0)
    rho_clamp_upper_bound: float = setting(2.0, "A larger rho is lowered to this; 0 is off.", minimum=0, maximum=1e38)
    rho_mask_lower_bound: float = setting(0.0, "Tokens with a smaller rho get no weight; 0 is off.", minimum=0)
    rho_mask_upper_bound: float = setting(0.0, "Tokens with a larger rho get no weight; 0 is off.", minimum=0)
    rho_mask_sequence_level: bool = setting(False, "Take rho as its geometric mean over each response.")
    rho_sequence_product: bool = setting(False, "Take rho as its product over each response, as TRL does.")
    rho_mask_tv_divergence: bool = setting(
        False,
        "The mask's bounds are for each response's mean |rho - 1|. Outside them, only tokens whose update would "
        "widen that gap get no weight.",
    )

    @property
    def has_own_estimator(self) -> bool:
        return not (isinstance(self.advantage_estimator, str) and self.advantage_estimator in ESTIMATORS)

    @property
    def _estimator_traits(self) -> EstimatorTraits:
        return _OWN_ESTIMATOR if self.has_own_estimator else ESTIMATORS[self.advantage_estimator]

    @property
    def has_group_baseline(self) -> bool:
        return self._estimator_traits.has_group_baseline

    @property
    def ignores_equal_groups(self) -> bool:
        """Whether a group of equal rewards teaches nothing."""
        traits = self._estimator_traits
        return traits.has_group_baseline and not (traits.compares_terms or self.has_teacher)

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher_name_or_path or self.teacher_context_key)

    @property
    def has_own_loss(self) -> bool:
        return self.loss_fn not in LOSSES

    @property
    def has_critic(self) -> bool:
        return self._estimator_traits.has_critic

    @property
    def updates_per_step(self) -> int:
        return self.num_mini_batches * self.num_epochs

    def updates_in(self, steps: int) -> int:
        """Returns how many updates a run of this many steps takes."""
        return (steps - 1) * self.updates_per_step + (self.last_step_updates or self.updates_per_step)

    def check(self) -> None:
        estimator = self.advantage_estimator
        if self.has_own_estimator and not (callable(estimator) or (isinstance(estimator, str) and ":" in estimator)):
            raise InputError(
                f"advantage_estimator must be one of {', '.join(ESTIMATORS)}, or file.py:function, "
                f"but got {estimator!r:.80}."
            )
        if self.loss_fn not in LOSSES and ":" not in self.loss_fn:
            raise InputError(
                f"loss_fn must be one of {', '.join(LOSSES)}, or file.py:function, but got {self.loss_fn!r}."
            )
        if self.loss_denominator not in DENOMINATORS and not _is_positive(self.loss_denominator):
            raise InputError(
                f"loss_denominator must be {', '.join(DENOMINATORS)} or a number above 0, "
                f"but got {self.loss_denominator!r}."
            )
        if self.last_step_updates and self.last_step_updates >= self.updates_per_step:
            raise InputError(
                f"last_step_updates must be below a step's {self.updates_per_step} updates "
                "(num_mini_batches x num_epochs). Lower it, or remove it."
            )
        if self.beta and self.load_ref_policy is False:
            raise InputError(f"beta is {self.beta:g}, which needs a reference. Remove load_ref_policy, or set beta 0.")
        self._check_rho()
        self._check_score_centering()
        for placeholder in ("{prompt}", "{privileged_context}"):
            if placeholder not in self.teacher_prompt_template:
                raise InputError(f"teacher_prompt_template lacks {placeholder}. Add it.")

    def _check_score_centering(self) -> None:
        if not self.score_centering:
            return
        if self.loss_fn != "dapo":
            raise InputError(f"score_centering is a loss of its own. Remove it, or loss_fn {self.loss_fn}.")
        for name in self.changed("use_vllm_logprobs", *_RHO_OF_SEQUENCES):
            raise InputError(f"score_centering weighs each token by its own rho. Remove it, or {name}.")

    def _check_rho(self) -> None:
        if self.use_vllm_logprobs and self.use_rho_correction:
            raise InputError("With use_vllm_logprobs the ratio already holds rho. Turn it or use_rho_correction off.")
        for kind in ["clamp"] if self.rho_mask_tv_divergence else ["clamp", "mask"]:
            lower, upper = (getattr(self, f"rho_{kind}_{end}_bound") for end in ("lower", "upper"))
            if self.corrects_rho and (lower > 1 or 0 < upper < 1):
                raise InputError(
                    f"rho_{kind}_lower_bound must be at most 1, and rho_{kind}_upper_bound at least 1 or 0."
                )

    def unused(self) -> Iterator[Unused]:
        yield from self._unused_by_the_estimator()
        if self.num_mini_batches == 1:
            yield from self.without_effect(["shuffle_mini_batches"], "while num_mini_batches is 1")
        yield from self._unused_by_the_loss()
        yield from self._unused_of_the_teacher()
        # Whether a user's loss asks for the reference is known only once that is imported.
        if self.uses_reference or not (self.has_own_loss and self.load_ref_policy is None):
            yield from self.unused_of_the_reference()
        yield from self._unused_of_rho()

    def _unused_by_the_estimator(self) -> Iterator[Unused]:
        if names := self._estimator_traits.has_no_use_for:
            estimator = "of your own" if self.has_own_estimator else self.advantage_estimator
            yield from self.without_effect(names, f"with advantage_estimator {estimator}")
        if self.advantage_normalization_type == "centered" and not self._estimator_traits.compares_terms:
            yield from self.without_effect(
                ["advantage_std_correction", "advantage_std_epsilon"], "while advantage_normalization_type is centered"
            )

    def _unused_by_the_loss(self) -> Iterator[Unused]:
        if self.has_own_loss:  # It may read any of them.
            return
        used = () if self.score_centering else _OF_LOSSES[self.loss_fn]
        unused = sorted({name for names in _OF_LOSSES.values() for name in names}.difference(used))
        yield from self.without_effect(
            unused, "with score_centering" if self.score_centering else f"with loss_fn {self.loss_fn}"
        )

    def _unused_of_the_teacher(self) -> Iterator[Unused]:
        if not self.has_teacher:
            reason = "without teacher_name_or_path or teacher_context_key"
            yield from self.without_effect(["teacher_weight", "distillation_topk"], reason)
        if not self.teacher_context_key:
            reason = "without teacher_context_key"
            yield from self.without_effect(["teacher_prompt_template", "teacher_model_kind"], reason)
        if self.teacher_name_or_path:
            yield from self.without_effect(["teacher_model_kind"], "with teacher_name_or_path, which is frozen")
        if self.teacher_model_kind != "ema":
            yield from self.without_effect(["teacher_update_rate"], "without teacher_model_kind ema")

    def unused_of_the_reference(self) -> Iterator[Unused]:
        if not self.uses_reference:
            yield from self.without_effect(
                ["kl_estimator", "ref_model_name_or_path", "ref_policy_update_freq"], "while beta is 0"
            )
            yield from self.without_effect(["use_bias_correction_kl", "kl_max"], "while beta is 0")
        if self.kl_estimator != 2:
            yield from self.without_effect(
                ["use_bias_correction_kl", "kl_max"], f"with kl_estimator {self.kl_estimator}"
            )
        if not self.ref_policy_update_freq:
            yield from self.without_effect(["alpha"], "without ref_policy_update_freq")

    def _unused_of_rho(self) -> Iterator[Unused]:
        if not self.corrects_rho:
            yield from self.without_effect(_RHO, "while use_rho_correction is off")
        if self.rho_mask_sequence_level:
            yield from self.without_effect(["rho_sequence_product"], "while rho_mask_sequence_level takes the mean")
        if not (self.rho_mask_lower_bound or self.rho_mask_upper_bound):
            yield from self.without_effect(
                ["rho_mask_tv_divergence"], "without rho_mask_upper_bound or rho_mask_lower_bound"
            )

    @property
    def uses_reference(self) -> bool:
        return bool(self.beta or self.load_ref_policy)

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
        0.95, "GAE's lambda: 1 uses the final reward alone, and 0 the next value alone.", minimum=0, maximum=1
    )
    whiten_advantages: bool = setting(True, "Give the batch's advantages a mean of 0 and a variance of 1.")
