"""Rows that share their first tokens compute them once, with the result of transformers on one sequence at a time."""

import numpy as np
import pytest
import torch

from open_rl.learner import trunk
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses
from open_rl.model.kernels import cpu_attention, cpu_block_attention, cpu_products
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.types import Datum
from tests.lora_reference import load_peft, peft_gradients, save_peft_adapter
from tests.support import assert_same_gradient, both_models, gradients_of, plain_logprobs

HEADER = 40
_random = np.random.default_rng(0)
_header = _random.integers(0, 64, HEADER).tolist()
_prompts = [[*_header, first, *_random.integers(0, 64, 4).tolist()] for first in range(4)]
PAIRS = [(prompt, [first, *_random.integers(0, 64, 6).tolist()]) for prompt in _prompts for first in range(2)]
BELOW = 5 + 2 * 6
"""The tokens of one prompt and its answers, without the header. A row has room for one of these."""


@pytest.fixture(autouse=True)
def even_short_trunks(monkeypatch):
    monkeypatch.setattr(trunk, "_PASS_COST", 0)


def train_and_compare(model, reference, pairs=PAIRS):
    model.zero_grad()  # Other tests share these models, and may have left gradients.
    reference.zero_grad()
    weights = [torch.linspace(-1, 2 + number, len(answer)) / 50 for number, (_, answer) in enumerate(pairs)]
    data = [Datum.of(*pair).with_inputs(weights=own.numpy()) for pair, own in zip(pairs, weights, strict=True)]
    learner = Learner(model, HEADER + BELOW)
    expected = [plain_logprobs(reference, *pair) for pair in pairs]
    np.testing.assert_allclose(np.concatenate(learner.forward(data)), torch.cat(expected).detach(), atol=1e-4)

    output = learner.forward_backward(data, lambda batch: Losses(batch.logprobs()))
    (torch.cat(expected) @ torch.cat(weights)).backward()
    assert_same_gradient(gradients_of(model), {name: each.grad for name, each in reference.named_parameters()})
    return output.packed_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_header_is_trained_once_for_all_rows(tiny_model, family, checkpoints):
    model, reference = both_models(tiny_model(family))
    model.checkpoint_blocks(checkpoints, 1.0)
    assert train_and_compare(model, reference) == HEADER + 4 * BELOW


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("through_onednn", [False, True])
def test_a_trunk_of_many_blocks_some_of_them_beyond_the_window(tiny_model, monkeypatch, family, through_onednn):
    monkeypatch.setattr(cpu_attention, "_SMALL_BLOCK", 3)
    monkeypatch.setattr(cpu_attention, "_LARGE_BLOCK", 7)
    monkeypatch.setattr(cpu_products, "_PREFERS_ONEDNN", through_onednn)
    monkeypatch.setattr(cpu_block_attention, "_FEW_SCORES", 1)
    assert train_and_compare(*both_models(tiny_model(family))) == HEADER + 4 * BELOW


def test_the_trunk_ends_before_the_first_token_that_predicts(tiny_model):
    pairs = [*PAIRS, (_header[:30], _header[30:35])]
    assert train_and_compare(*both_models(tiny_model()), pairs) == 29 + 4 * (HEADER - 29 + BELOW)


def test_the_kept_keys_and_values_are_bounded(tiny_model, monkeypatch):
    model, reference = both_models(tiny_model())
    bytes_of_a_token = sum(4 * 4 * layer.self_attn.k_proj.out_features for layer in reference.model.layers)
    monkeypatch.setattr(trunk, "_MOST_BYTES", 10 * bytes_of_a_token)
    assert train_and_compare(model, reference) == 10 + 4 * (HEADER - 10 + BELOW)


def test_a_model_with_recurrent_layers_has_the_header_in_each_row(tiny_model):
    assert train_and_compare(*both_models(tiny_model("qwen3_5_text"))) == 4 * (HEADER + BELOW)


@pytest.mark.parametrize(
    ("target", "first_block_is_trained"), [("q_proj", True), ("down_proj", True), ("layers.1.self_attn.v_proj", False)]
)
def test_an_adapter_gets_pefts_gradient_through_the_same_blocks_in_every_row(
    tiny_model, tmp_path, target, first_block_is_trained
):
    """FSDP gathers a block again only if a gradient reaches it, so ranks whose rows differed in that would hang."""
    cpu = torch.device("cpu")
    source = open_model(ModelSettings(str(save_peft_adapter(tiny_model(), tmp_path, target_modules=[target]))))
    model = load_model(source, cpu, torch.float32, lambda model: model.checkpoint_blocks(True, 1.0), as_base=True)
    adapter = source.adapter.load(cpu, is_trained=True)
    is_reached = []
    model.block_list()[0].register_forward_hook(lambda block, inputs, output: is_reached.append(output.requires_grad))

    data = [Datum.of(*pair).with_inputs(weights=0.1) for pair in PAIRS]
    Learner(model, HEADER + BELOW, adapter=adapter).forward_backward(data, lambda batch: Losses(batch.logprobs()))
    assert is_reached == [False, *[first_block_is_trained] * 4]  # The trunk's own pass, and then the rows.
    reference = load_peft(tiny_model(), tmp_path)
    sum(0.1 * plain_logprobs(reference, *pair).sum() for pair in PAIRS).backward()
    assert_same_gradient({name: each.grad for name, each in adapter.parameters.items()}, peft_gradients(reference))
