"""Training's forward and backward passes."""

import pytest
import torch

from open_rl.model.logprobs import token_logprobs
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from tests.gpu.checks import MODELS, TOLERANCES, assert_close_gradient, words
from tests.support import gradients_of, load_reference, plain_logprobs, relative_error, row_of

pytestmark = pytest.mark.gpu

CASES = [("qwen3", torch.float32), *((family, torch.bfloat16) for family in MODELS)]


@pytest.mark.parametrize(("family", "dtype"), CASES, ids=str)
def test_rows_that_are_trees_give_transformers_logprobs_and_gradients(device, model_of, family, dtype):
    folder = model_of(family)
    model = load_model(open_model(ModelSettings(str(folder))), device, dtype)
    model.compile_blocks(device.type != "cpu")
    reference = load_reference(folder)
    prompt = words(200 if device.type == "cpu" else 1000, 0)
    branched = [(prompt, words(length, length)) for length in (1, 40, 130)] + [(prompt[:90], words(20, 1))]
    for pairs in (branched, [(words(84, 2), words(16, 3))], [(words(1, 4), words(1, 5))]):
        found = row_of(pairs, device).logprobs(model, 1.0).cpu()
        expected = torch.cat([plain_logprobs(reference, *pair) for pair in pairs])
        torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype][0], rtol=0)
        weights = torch.linspace(-1, 2, len(found))
        (found @ weights).backward()
        (expected @ weights).backward()
    assert_close_gradient(gradients_of(model), {name: each.grad for name, each in reference.named_parameters()}, dtype)


@pytest.mark.parametrize("with_entropy", [False, True])
def test_the_output_layer_matches_float64_over_a_real_vocabulary(device, with_entropy):
    torch.manual_seed(0)
    rows = 32 if device.type == "cpu" else 600  # Either way the vocabulary takes several slices.
    dtype = torch.bfloat16
    hidden, weight = (torch.randn(count, 32).to(device, dtype).requires_grad_() for count in (rows, 151_936))
    index = torch.arange(rows + 8, device=device) % rows
    targets = torch.randint(151_936, index.shape, device=device)
    factors = torch.linspace(-1, 2, len(index), device=device)

    found = token_logprobs(hidden, weight, index, targets, 1.0, with_entropy)
    exact = (hidden.double() @ weight.double().T).log_softmax(-1)[index]
    expected = exact.gather(1, targets[:, None])[:, 0], -(exact.exp() * exact).sum(-1) * with_entropy
    # Logits reach 30 here, so rounding them to bfloat16 would be a hundred times off.
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0, check_dtype=False)
    ours, theirs = (
        torch.autograd.grad((factors * (logprobs + entropy if with_entropy else logprobs)).sum(), (hidden, weight))
        for logprobs, entropy in (found, expected)
    )
    assert max(relative_error(a.float(), b.float()) for a, b in zip(ours, theirs, strict=True)) < 0.01
