"""A Learner driven by hand, with no Trainer, against transformers on one sequence at a time."""

import math

import numpy as np
import pytest
import torch

from open_rl import InputError
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses
from open_rl.learner.optimizer import AdamParams
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.types import Datum
from tests import tiny
from tests.support import assert_same_gradient, gradients_of, load_reference


def make_data():
    """They share prefixes, predict at scattered positions, and their targets are not the next tokens."""
    random, data = np.random.default_rng(0), []
    header = random.integers(0, 64, 12)
    for length in (1, 4, 9, 9, 20):
        tokens = np.concatenate([header[: 2 + length], random.integers(0, 64, length)])
        positions = np.sort(random.choice(len(tokens), len(tokens) // 2, replace=False))
        datum = Datum(tokens, positions, random.integers(0, 64, len(positions)))
        data.append(datum.with_inputs(weights=random.normal(size=len(positions)) / 20 if length > 1 else 0.1))
    return data


DATA = make_data()


def cross_entropy(batch):
    logprobs = batch.logprobs()
    return Losses(-logprobs, {"targets": logprobs.new_tensor(len(logprobs))}, {"likeliest": logprobs.max()})


def expected_logprobs(model, datum):
    logits = model(torch.tensor(datum.tokens)[None]).logits[0]
    return logits.log_softmax(-1)[datum.positions, datum.targets]


def expected_loss(model):
    return sum(-(expected_logprobs(model, d) * torch.tensor(d.per_target("weights"))).sum() for d in DATA)


@pytest.fixture
def make_learner(tiny_model):
    def make(family="llama", row_tokens=30):
        source = open_model(ModelSettings(str(tiny_model(family))))
        return Learner(load_model(source, torch.device("cpu"), torch.float32), row_tokens)

    return make


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_three_updates_by_hand_match_transformers_and_torchs_adamw(make_learner, tiny_model, family):
    learner, reference = make_learner(family), load_reference(tiny_model(family))
    # Gemma stores its gains minus one, so weight decay would pull them another way.
    decay = 0 if family == "gemma3_text" else 0.1
    optimizer = torch.optim.AdamW(reference.parameters(), betas=(0.8, 0.9), eps=1e-4, weight_decay=decay)
    for rate in (1e-3, 3e-3, 2e-3):
        expected = [expected_logprobs(reference, datum).detach().numpy() for datum in DATA]
        for found, wanted in zip(learner.forward(DATA), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)

        output, loss = learner.forward_backward(DATA, cross_entropy), expected_loss(reference)
        optimizer.zero_grad()
        loss.backward()
        assert output.loss == pytest.approx(loss.item(), abs=1e-4)
        everything = np.concatenate(expected)
        assert output.metrics == pytest.approx({"targets": len(everything), "likeliest": everything.max()}, abs=1e-4)
        assert_same_gradient(
            gradients_of(learner.model), {name: each.grad for name, each in reference.named_parameters()}
        )

        result = learner.optim_step(AdamParams(rate, (0.8, 0.9), 1e-4, decay, max_grad_norm=0.5))
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        assert result == (pytest.approx(norm.item(), rel=1e-4), False) and norm > 0.5
    torch.testing.assert_close(dict(learner.weights()), dict(reference.named_parameters()), atol=2e-5, rtol=0)


def test_several_calls_add_up_to_the_gradient_of_one(make_learner):
    at_once, in_parts = make_learner(row_tokens=999), make_learner(row_tokens=1)
    whole = at_once.forward_backward(DATA, cross_entropy)
    parts = [in_parts.forward_backward(part, cross_entropy) for part in (DATA[:2], [], DATA[2:])]
    assert_same_gradient(gradients_of(in_parts.model), gradients_of(at_once.model))
    assert sum(part.loss for part in parts) == pytest.approx(whole.loss, abs=1e-5)
    prefixes = {tuple(datum.tokens[: end + 1]) for datum in DATA for end in range(len(datum.tokens))}
    assert whole.packed_tokens == len(prefixes) < sum(part.packed_tokens for part in parts)


def test_a_gradient_that_is_not_finite_changes_nothing_and_is_cleared(make_learner):
    learner = make_learner()
    before = {name: value.clone() for name, value in learner.weights()}
    learner.forward_backward([DATA[0].with_inputs(weights=math.inf)], cross_entropy)
    assert learner.optim_step(AdamParams(0.1)).is_skipped
    assert all(torch.equal(value, before[name]) for name, value in learner.weights())
    assert learner.optim_step(AdamParams(0.1)) == (0, False)


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (Datum.of([3, 64], [4]).with_inputs(weights=1), "tokens of datum 1 must be integers from 0 to 63"),
        (Datum.of([3], [-1]).with_inputs(weights=1), "targets of datum 1"),
        (Datum(np.array([3]), np.array([1]), np.array([4])).with_inputs(weights=1), "positions of datum 1"),
        (Datum.of([3], [4]), "Datum 1 lacks the input weights"),
    ],
)
def test_a_bad_datum_is_named_before_anything_is_computed(make_learner, datum, message):
    learner = make_learner()
    with pytest.raises(InputError, match=message):
        learner.forward_backward([DATA[0], datum], cross_entropy)
    assert learner.gradient_norm() == 0


def test_an_input_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="one value for each of the 2 targets"):
        Datum.of([3], [4, 5]).with_inputs(weights=[1, 1, 1])


def test_a_hook_or_a_wrapper_on_a_layer_is_not_bypassed_by_the_cpus_kernels(make_learner, tiny_model):
    learner, reference = make_learner(), load_reference(tiny_model())
    ours, theirs = learner.model.blocks["0"].feed_forward, reference.model.layers[0].mlp
    ours.w2, theirs.down_proj = (torch.nn.Sequential(layer, torch.nn.Tanh()) for layer in (ours.w2, theirs.down_proj))
    for layer in (learner.model.blocks["1"].feed_forward.w1, reference.model.layers[1].mlp.gate_proj):
        layer.register_forward_hook(lambda _, __, output: 2 * output)
    np.testing.assert_allclose(learner.forward(DATA)[-1], expected_logprobs(reference, DATA[-1]).detach(), atol=1e-4)
