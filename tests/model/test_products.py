"""Each way of multiplying against plain torch in float64."""

import pytest
import torch

from open_rl.model.kernels import cpu_products as products
from tests.support import both_models, row_of


@pytest.mark.parametrize("prefers_onednn", [False, True])
@pytest.mark.parametrize("outputs", [128, 4096])
@pytest.mark.parametrize("count", [1, 8, 9, 31, 32, 97])
def test_a_product_is_the_same_through_either_library(monkeypatch, prefers_onednn, outputs, count):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", prefers_onednn)
    rows, weight = torch.randn(count, 256), torch.randn(outputs, 256)
    expected = (rows.double() @ weight.double().T).float()
    for laid_out in (rows, rows.T.contiguous().T):
        torch.testing.assert_close(products.product(laid_out, weight), expected, atol=1e-4, rtol=1e-5)
        total = torch.ones_like(expected)
        products.add_product_(total, laid_out, weight)
        torch.testing.assert_close(total, expected + 1, atol=1e-4, rtol=1e-5)


def test_a_callbacks_own_gradients_and_hooks_are_not_bypassed(tiny_model):
    model, _ = both_models(tiny_model("llama"))
    parameters, row = list(model.parameters()), row_of([([5, 6], [7, 8])], torch.device("cpu"))
    model.zero_grad()
    row.logprobs(model, 1.0).sum().backward()
    once = [parameter.grad.clone() for parameter in parameters]

    torch.testing.assert_close(list(torch.autograd.grad(row.logprobs(model, 1.0).sum(), parameters)), once)
    hooks = [parameter.register_hook(torch.neg) for parameter in parameters]
    with products.accumulating_in_place():
        row.logprobs(model, 1.0).sum().backward()
    for hook in hooks:
        hook.remove()
    assert max(gradient.abs().max() for gradient in once) > 0.1
    assert max(parameter.grad.abs().max() for parameter in parameters) < 1e-5
