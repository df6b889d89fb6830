import torch

from open_rl.algorithms.off_policy import rho_weights
from open_rl.algorithms.settings import AlgorithmSettings


def test_only_tokens_that_would_widen_a_large_gap_are_dropped():
    # The first response's mean |rho - 1| is 0.5, and the second's 0.1.
    rho = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1, 0.9])
    advantages = torch.tensor([1.0, 1, -1, -1, 1, -1])
    settings = AlgorithmSettings(rho_mask_tv_divergence=True, rho_mask_upper_bound=0.3)
    sequence = torch.tensor([0, 0, 0, 0, 1, 1])
    weights, _, _ = rho_weights(
        rho.log(), torch.zeros(6), torch.ones(6, dtype=torch.bool), sequence, settings, advantages
    )
    torch.testing.assert_close(weights, torch.tensor([0, 0.5, 1.5, 0, 1.1, 0.9]))
