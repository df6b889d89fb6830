"""Corrects for a sampler that differs from the trainer, because it is stale or computes more coarsely."""

import torch
from torch import Tensor

from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.types import IMPOSSIBLE


def _totals(values: Tensor, mask: Tensor, sequence: Tensor) -> Tensor:
    """Returns the sum of each sequence's unmasked values, by the sequence's number."""
    zeros = values.new_zeros(len(values))  # Reading the number of sequences would make the host wait for a GPU.
    return zeros.index_add(0, sequence, torch.where(mask, values, 0))


def sequence_mean(values: Tensor, mask: Tensor, sequence: Tensor) -> Tensor:
    """For each token, the mean of `values` over the unmasked tokens of its sequence. `sequence` numbers them."""
    counts = _totals(torch.ones_like(values), mask, sequence).clamp(min=1)
    return (_totals(values, mask, sequence) / counts).index_select(0, sequence)


def rho_weights(
    old: Tensor,
    sampler: Tensor,
    mask: Tensor,
    sequence: Tensor,
    settings: AlgorithmSettings,
    advantages: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weight, whether it was clamped, and whether it was dropped. A bound of 0 is off.

    Only `rho_mask_tv_divergence` needs the advantages.
    """
    log_rho = (old - sampler).clamp(-10, 10)
    if settings.rho_sequence_product:
        # The cap keeps a long response's product within float32.
        rho = _totals(old - sampler, mask, sequence).index_select(0, sequence).clamp(max=80).exp()
    elif settings.rho_mask_sequence_level:
        rho = sequence_mean(log_rho, mask, sequence).exp()
    else:
        rho = log_rho.exp()
    clamped = _clamped(rho, settings)
    if settings.rho_mask_tv_divergence:
        assert advantages is not None
        distance = sequence_mean(log_rho.expm1().abs(), mask, sequence)
        dropped = _is_outside(distance, settings) & (log_rho.sign() * advantages > 0)
    else:
        dropped = _is_outside(rho, settings)
    return clamped.masked_fill(dropped, 0), clamped != rho, dropped


def _clamped(rho: Tensor, settings: AlgorithmSettings) -> Tensor:
    return rho.clamp(settings.rho_clamp_lower_bound, settings.rho_clamp_upper_bound or None)


def _is_outside(values: Tensor, settings: AlgorithmSettings) -> Tensor:
    return (values < settings.rho_mask_lower_bound) | (values > (settings.rho_mask_upper_bound or torch.inf))


def is_too_far_off_policy(
    logprobs: Tensor, sampler: Tensor, advantages: Tensor, mask: Tensor, sequence: Tensor, threshold: float
) -> Tensor:
    """Whether each token would be pushed down in a sample that the policy has already left behind."""
    return (advantages < 0) & (sequence_mean(sampler - logprobs.detach(), mask, sequence) > threshold)


def expected_score(logprobs: Tensor, samplers: Tensor, settings: AlgorithmSettings) -> Tensor:
    """Returns, for each position, a term whose gradient is the sampler's mean of (weight x the log-prob's gradient).

    That mean is 0 on policy. Off policy it is not, so even a constant advantage would move the policy, and score
    centering subtracts it. Both arguments are (positions, k), at the sampler's likeliest tokens. Beyond those, the
    sampler is taken to be a multiple of the policy.
    """

    def weight(rho: Tensor) -> Tensor:
        if not settings.corrects_rho:
            return torch.ones_like(rho)
        return _clamped(rho, settings).masked_fill(_is_outside(rho, settings), 0)

    # Under a sampling mask, fewer than k tokens may be possible at all.
    is_possible = samplers > IMPOSSIBLE
    with torch.no_grad():
        q = samplers.exp()
        p = logprobs.exp() * is_possible
        head = q * weight((logprobs - samplers).clamp(-10, 10).exp())
        tail_ratio = (1 - q.sum(-1, keepdim=True)).clamp(min=1e-6) / (1 - p.sum(-1, keepdim=True)).clamp(min=1e-6)
        # The policy's mean gradient is 0, so the tail's part of it is minus the head's.
        tail = -tail_ratio * weight(1 / tail_ratio) * p
    return ((head + tail) * logprobs).sum(-1)
