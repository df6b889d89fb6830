"""Per-token losses. Each policy loss returns them with whether clipping acted on the token.

A loss names the inputs that it wants as its parameters, and so does a user's own.
"""

import torch
from torch import Tensor

from open_rl.algorithms.off_policy import sequence_mean
from open_rl.algorithms.settings import AlgorithmSettings

Losses = tuple[Tensor, Tensor]


def dapo(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Losses:
    """PPO's clipped loss, with bounds of their own below and above."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.clip_lower, 1 + settings.clip_higher)
    if settings.delta is None:
        return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped
    # The usual clip leaves the loss of a negative advantage without bound. This is the second one.
    capped = -advantages * ratio.clamp(max=settings.delta)
    return torch.where(clipped > capped, clipped, capped), (clipped > capped) | (capped < unclipped)


def cispo(logprobs: Tensor, ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Losses:
    """REINFORCE weighed by the capped ratio, so that a clipped token still has a gradient."""
    limit = 1 + settings.clip_higher
    return -advantages * ratio.detach().clamp(max=limit) * logprobs, ratio > limit


def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    sequence: Tensor,
    settings: AlgorithmSettings,
) -> Losses:
    """Each token has its sequence's ratio: the geometric mean of its tokens' ratios."""
    return dapo(sequence_mean(logprobs - old_logprobs, mask, sequence).exp(), advantages, settings)


def sapo(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Losses:
    """A smooth gate on the ratio takes the clip's place."""
    temperature = torch.where(advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
    gate = torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature
    return -advantages * gate, torch.zeros_like(ratio, dtype=torch.bool)


def dppo(
    logprobs: Tensor, old_logprobs: Tensor, ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings
) -> Losses:
    """Bounds how far a token's probability moves. A bound on the ratio is too tight for rare tokens."""
    new, old = logprobs.detach().exp(), old_logprobs.exp()
    if settings.dppo_divergence == "tv":
        is_far = (new - old).abs() > (settings.dppo_threshold or 0.15)
    else:
        of_the_rest = (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
        is_far = old * (old_logprobs - logprobs.detach()) + of_the_rest > (settings.dppo_threshold or 0.05)
    is_masked = is_far & (advantages * (new - old) > 0)
    weights = ratio.detach().clamp(max=settings.dppo_ratio_cap).masked_fill(is_masked, 0)
    return -advantages * weights * logprobs, is_masked


def reinforce(logprobs: Tensor, advantages: Tensor) -> Losses:
    """The loss that score centering corrects."""
    return -advantages * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)


def teacher_kl(logprobs: Tensor, teachers: Tensor) -> Tensor:
    """Returns the KL from the teacher's likeliest tokens, renormalised, to the policy. Both are (tokens, k)."""
    teachers = teachers.log_softmax(dim=-1)
    return (teachers.exp() * (teachers - logprobs)).sum(dim=-1)


def kl_estimate(logprobs: Tensor, reference: Tensor, ratio: Tensor, settings: AlgorithmSettings) -> Tensor:
    """Returns each token's estimate of the KL to the reference. The names k1 to k3 are Schulman's."""
    k1 = (logprobs - reference).clamp(-40, 40)
    if settings.kl_estimator == 0:
        return k1
    if settings.kl_estimator == 1:
        return k1**2 / 2
    if settings.kl_estimator == 3:
        return ratio * k1
    k3 = torch.expm1(-k1) + k1
    if settings.kl_max is not None:
        k3 = k3.clamp(max=settings.kl_max)
    return ratio * k3 if settings.use_bias_correction_kl else k3


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Losses:
    """PPO's clipped squared error for the critic."""
    unclipped = (values - returns) ** 2 / 2
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2 / 2 if clip else unclipped
    return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """Returns the share of the returns' variance that the values explain, or None if they do not vary."""
    variance = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / variance) if variance > 0 else None
