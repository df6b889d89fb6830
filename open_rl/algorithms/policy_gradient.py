"""The objective of RL, put together from the pure functions of `losses.py` and `off_policy.py`."""

import functools

import numpy as np
import torch
from torch import Tensor

from open_rl.algorithms.averaging import Averaging, shares_of_averages, trained_tokens
from open_rl.algorithms.losses import kl_estimate, teacher_kl
from open_rl.algorithms.objective import OLD_LOGPROBS, REFERENCE_LOGPROBS, TEACHER_IDS, TEACHER_LOGPROBS, Objective
from open_rl.algorithms.off_policy import expected_score, is_too_far_off_policy, rho_weights
from open_rl.algorithms.policy_loss import load_loss
from open_rl.algorithms.row_columns import column_values
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.learner.micro_batch import Losses, MicroBatch, Reading
from open_rl.types import LIKELIEST_IDS, LIKELIEST_LOGPROBS, Datum

MEAN_GAP = "sampler/logprob_diff_mean"
LARGEST_GAP = "sampler/logprob_diff_max"


class PolicyGradient(Objective):
    """RL's loss. Its data have the inputs `advantages`, `mask` and `sampler_logprobs`."""

    def __init__(self, settings: AlgorithmSettings, averaging: Averaging) -> None:
        self.settings = settings
        self._averaging = averaging
        self._policy_loss = load_loss(settings)
        self.needs = frozenset([OLD_LOGPROBS, REFERENCE_LOGPROBS] if settings.uses_reference else [OLD_LOGPROBS])
        # These take means or products over an episode, which may be several data.
        self.needs_whole_episodes = (
            "sequence" in self._policy_loss.inputs
            or settings.rho_mask_sequence_level
            or settings.rho_sequence_product
            or settings.rho_mask_tv_divergence
            or settings.off_policy_mask_threshold is not None
        )
        self.always_logs = ("loss/policy_avg", "loss/kl_avg", "loss/total_avg")
        self.beta = settings.beta

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        return self._averaging.weigh(data, whole_step)

    def __call__(self, batch: MicroBatch) -> Losses:
        settings = self.settings
        with_entropy = bool(settings.record_entropy or settings.entropy_coef) or "entropy" in self._policy_loss.inputs
        reading = batch.read(with_entropy, [name for name in (LIKELIEST_IDS, TEACHER_IDS) if name in batch])
        logprobs = reading.logprobs
        if not batch.data:  # A filler only has to take part in the backward pass.
            return Losses(logprobs)

        sampler = batch["sampler_logprobs"]
        # In a step of one update the policy is still the old one, so that needs no forward pass of its own.
        own_old = batch[OLD_LOGPROBS] if OLD_LOGPROBS in batch else logprobs.detach()
        old = sampler if settings.use_vllm_logprobs else own_old
        ratio = (logprobs - old).exp()
        gap = (own_old - sampler).abs() * batch["mask"].bool()
        by_token = {"val/ratio": ratio, MEAN_GAP: gap}

        policy = self._uncorrected_loss(batch, reading, old, ratio, by_token)
        policy = self._corrected_for_the_sampler(policy, batch, reading, own_old, by_token)

        kl = torch.zeros_like(policy)
        if settings.uses_reference:
            kl = kl_estimate(logprobs, batch[REFERENCE_LOGPROBS], ratio, settings)
        by_token["objective/kl_avg"] = kl
        terms = {"loss/policy_avg": policy, "loss/kl_avg": self.beta * kl}
        if TEACHER_IDS in batch:
            by_token["objective/teacher_kl"] = teacher_kl(reading.others[TEACHER_IDS], batch[TEACHER_LOGPROBS])
            terms["loss/teacher_avg"] = settings.teacher_weight * by_token["objective/teacher_kl"]

        total = functools.reduce(torch.add, terms.values())
        if reading.entropy is not None:
            by_token["policy/entropy_avg"] = reading.entropy
            if settings.entropy_coef:
                total = total - settings.entropy_coef * reading.entropy
        averages = shares_of_averages(batch, {**terms, "loss/total_avg": total}, by_token)
        return Losses(total, averages, {LARGEST_GAP: gap.max()})

    def _uncorrected_loss(
        self, batch: MicroBatch, reading: Reading, old: Tensor, ratio: Tensor, by_token: dict[str, Tensor]
    ) -> Tensor:
        """Calls the function that `loss_fn` names. This and the next add their metrics to `by_token`."""
        available = {
            **{column: column_values(batch, column) for column in self._policy_loss.columns},
            "logprobs": reading.logprobs,
            "old_logprobs": old,
            "sampler_logprobs": batch["sampler_logprobs"],
            "reference_logprobs": batch[REFERENCE_LOGPROBS] if self.settings.uses_reference else None,
            "entropy": reading.entropy,
            "ratio": ratio,
            "advantages": batch["advantages"],
            "mask": batch["mask"].bool(),
            "sequence": batch.episode_numbers,
            "settings": self.settings,
        }
        losses, by_token["policy/clipfrac_avg"] = self._policy_loss(available, by_token)
        return losses

    def _corrected_for_the_sampler(
        self, losses: Tensor, batch: MicroBatch, reading: Reading, own_old: Tensor, by_token: dict[str, Tensor]
    ) -> Tensor:
        settings = self.settings
        sampler, advantages = batch["sampler_logprobs"], batch["advantages"]
        mask, sequence = batch["mask"].bool(), batch.episode_numbers
        if settings.corrects_rho:
            # Other losses hold the ratio to the old policy themselves, and score centering's does not.
            trainer = reading.logprobs.detach() if settings.score_centering else own_old
            rho, is_clamped, is_dropped = rho_weights(trainer, sampler, mask, sequence, settings, advantages)
            by_token |= {"val/rho_weight": rho, "val/rho_clipfrac": is_clamped, "val/rho_drop_frac": is_dropped}
            losses = losses * rho
        if settings.score_centering and LIKELIEST_IDS in batch:
            likeliest = reading.others[LIKELIEST_IDS] - reading.log_kept_mass[:, None]
            losses = losses + advantages * expected_score(likeliest, batch[LIKELIEST_LOGPROBS], settings)
        if (threshold := settings.off_policy_mask_threshold) is not None:
            is_dropped = is_too_far_off_policy(reading.logprobs, sampler, advantages, mask, sequence, threshold)
            by_token["policy/off_policy_drop_avg"] = is_dropped
            losses = losses.masked_fill(is_dropped, 0)
        return losses


def mean_gap(data: list[Datum]) -> float:
    """Returns how far the sampler's log-probs are from the old ones, on average over the tokens that are trained on."""
    total = 0.0
    for datum in data:
        gaps = np.abs(datum.inputs[OLD_LOGPROBS] - datum.inputs["sampler_logprobs"])
        total += float(gaps.sum(dtype=float, where=datum.inputs["mask"]))
    return total / max(1, sum(map(trained_tokens, data)))
