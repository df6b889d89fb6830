"""What a weight sync computes on the device."""

import pytest
import torch

from open_rl.engines.rounding import rounded_without_bias
from open_rl.engines.vllm.checksums import Checksums

pytestmark = pytest.mark.gpu


def test_checksums_are_the_sums_of_the_bits(device):
    tensors = {"large": torch.randn(2**24 + 5).bfloat16(), "small": torch.randn(7, 3).bfloat16()}
    found = Checksums((name, tensor.to(device)) for name, tensor in tensors.items()).read()
    assert found == {name: tensor.view(torch.int16).numpy().sum(dtype="int64") for name, tensor in tensors.items()}


def test_rounding_to_bfloat16_keeps_a_small_update_on_average(device):
    published = (0.2 * torch.randn(2**20, generator=torch.Generator().manual_seed(0))).bfloat16().float().to(device)
    trained = published + 1e-4 * torch.linspace(0.5, 1.5, len(published), device=device)
    assert (rounded_without_bias(trained).float() - published).mean().item() == pytest.approx(1e-4, rel=0.05)
