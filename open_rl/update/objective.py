"""The policy's loss for one row, put together from the pure functions of `algorithms`."""

import torch
from torch import Tensor

from open_rl.algorithms.losses import kl_estimate, load_loss
from open_rl.algorithms.off_policy import rho_weights
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.model.transformer import TreeTransformer
from open_rl.update.micro_batches import MicroBatch, Terms


class Objective:
    def __init__(self, model: TreeTransformer, settings: AlgorithmSettings, temperature: float) -> None:
        self.model, self.settings, self.temperature = model, settings, temperature
        self._loss = load_loss(settings.loss_fn)
        self.largest_gap = 0.0
        """Between the sampler's and the trainer's log-probs, on this rank, since it was last set to 0."""

    def terms(self, micro: MicroBatch) -> Terms:
        settings, sampler = self.settings, micro["sampler_logprobs"]
        by_token: dict[str, Tensor] = {}
        if settings.record_entropy or settings.entropy_coef:
            logprobs, by_token["policy/entropy_avg"] = micro.row.logprobs_and_entropy(self.model, self.temperature)
        else:
            logprobs = micro.row.logprobs(self.model, self.temperature)
        # In a batch's first update the policy is still the old one, so that needs no forward pass of its own.
        is_first = not micro.episodes or micro.episodes[0].old_logprobs is None
        own_old = logprobs.detach() if is_first else micro["old_logprobs"]
        old = sampler if settings.use_vllm_logprobs else own_old
        ratio = (logprobs - old).exp()
        inputs = {"logprobs": logprobs, "old_logprobs": old, "sampler_logprobs": sampler, "ratio": ratio}
        inputs |= {"advantages": micro["advantages"], "mask": micro.mask, "sequence": micro.sequence}
        policy, by_token["policy/clipfrac_avg"] = self._loss({**inputs, "settings": settings})
        if settings.corrects_rho:
            rho = rho_weights(own_old, sampler, micro.mask, micro.sequence, settings)
            by_token |= dict(zip(("val/rho_weight", "val/rho_clipfrac", "val/rho_drop_frac"), rho, strict=True))
            policy = policy * rho[0]
        kl = (
            kl_estimate(logprobs, micro["reference_logprobs"], ratio, settings.kl_estimator)
            if settings.uses_reference
            else torch.zeros_like(policy)
        )
        total = policy + settings.beta * kl
        if settings.entropy_coef:
            total = total - settings.entropy_coef * by_token["policy/entropy_avg"]
        gap = (own_old - sampler).abs() * micro.mask
        self.largest_gap = max(self.largest_gap, gap.max().item())
        by_token |= {"val/ratio": ratio, "sampler/logprob_diff_mean": gap, "objective/kl_avg": kl}
        return total, {"loss/policy_avg": policy, "loss/kl_avg": settings.beta * kl, "loss/total_avg": total}, by_token
