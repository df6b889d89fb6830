"""Router replay, against transformers with its routers' choices overwritten by hand."""

import contextlib
import dataclasses
import functools
import signal

import numpy as np
import pytest
import torch

from open_rl import InputError, Stopped
from open_rl.algorithms.to_data import with_one_routing
from open_rl.learner import trunk
from open_rl.types import Datum
from tests import tiny
from tests.stand_in_vllm import StandInVLLM
from tests.support import (
    Gradients,
    Hook,
    arguments_for_vllm,
    assert_same_gradient,
    load_reference,
    metrics_of,
    routing_of,
    same_weights,
    text_gradients,
)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """It has enough experts for rounding to swap some."""
    return functools.cache(
        lambda family="qwen3_moe": tiny.save_model(tmp_path_factory.mktemp(family), family, spread=0.3, num_experts=16)
    )


def first_step(fit, **settings):
    """Returns the data that were trained on, their gradient and the step's metrics."""
    data, gradients = [], Gradients()
    hooks = {
        "gradients": gradients,
        "data": Hook("pre_optim_step", lambda t: data.extend(t.train_module.progress.data)),
    }
    result = fit(**settings | {"num_training_steps": 1}, callbacks=hooks)
    return data, gradients[1], metrics_of(result.output_dir)[0]


def forced_experts(chosen, normalises, router, inputs, output):
    gates = (inputs[0].reshape(len(chosen), -1) @ router.weight.T).softmax(-1).gather(1, chosen)
    return output[0], gates / gates.sum(-1, keepdim=True) if normalises else gates, chosen


def literal_gradient(model, data):
    normalises = getattr(model.config, "norm_topk_prob", True)
    for datum in data:
        with contextlib.ExitStack() as hooks:
            for number, block in enumerate(model.model.layers):
                if hasattr(block.mlp, "experts"):
                    force = functools.partial(forced_experts, torch.tensor(datum.routing[:, number]).long(), normalises)
                    hooks.enter_context(block.mlp.gate.register_forward_hook(force))
            logits = model(torch.tensor(datum.tokens).long()[None], use_cache=False).logits[0]
        logprobs = logits.log_softmax(-1)[datum.positions.tolist(), datum.targets.tolist()]
        (
            -(torch.tensor(datum.per_target("advantages")) * logprobs).sum() / sum(len(d.targets) for d in data)
        ).backward()
    return text_gradients(model)


def differing_tokens(model, datum):
    return (np.sort(routing_of(model, datum.tokens)) != np.sort(datum.routing)).any(-1).sum()


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"pack_length": 40, "gradient_checkpointing": True, "beta": 1e-9}),
        ("olmoe", {}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_the_gradient_is_that_of_the_samplers_experts(fit, mixture, monkeypatch, family, settings):
    monkeypatch.setattr(trunk, "_PASS_COST", 0)
    settings |= {"sampler_dtype": "bfloat16", "use_rho_correction": False, "response_length": 32}
    data, gradient, metrics = first_step(fit, model_name_or_path=mixture(family), **settings)
    model = load_reference(mixture(family))
    assert sum(differing_tokens(model, datum) for datum in data) > 0 < metrics["experts/rerouted_share"] < 0.2
    assert_same_gradient(gradient, literal_gradient(model, data))


def test_it_lowers_the_largest_gap_under_a_bfloat16_sampler(fit, mixture):
    settings = {"model_name_or_path": mixture(), "sampler_dtype": "bfloat16", "response_length": 64}
    replayed, own = (first_step(fit, **settings, router_replay=is_on)[2] for is_on in (None, False))
    assert replayed["sampler/logprob_diff_max"] < own["sampler/logprob_diff_max"]
    assert "experts/rerouted_share" not in own


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("kind", ["Extending", "Rewriting"])
def test_each_token_of_an_episode_has_its_own_routing(fit, mixture, kind):
    """In float32, the sampler's experts are those that transformers chooses."""
    settings = {"environment_kind": f"{__file__}:{kind}", "response_length": 200, "router_replay": True}
    data, _, metrics = first_step(fit, model_name_or_path=mixture(), **settings)
    assert (len(data) > 12) == (kind == "Rewriting")
    model = load_reference(mixture())
    assert [differing_tokens(model, datum) for datum in data] == [0] * len(data)
    assert metrics["experts/rerouted_share"] == 0


class Extending:
    kept = None

    async def play(self, prompt, policy):
        tokens = list(prompt.tokens)
        for _ in range(3):
            completion = await policy.complete(tokens, max_tokens=5)
            tokens += [*completion.tokens[: self.kept], 9, 8]
        return policy.finish(None)


class Rewriting(Extending):
    kept = 2


def test_data_that_share_a_prefix_share_its_routing():
    def datum(tokens, expert):
        return dataclasses.replace(Datum.of(tokens, [0]), routing=np.full((len(tokens), 1, 1), expert))

    data = with_one_routing([datum([5, 7, 8], 1), datum([5, 6], 2), datum([5, 7, 9], 3), datum([4], 4)])
    assert [each.routing.ravel().tolist() for each in data] == [[2, 1, 1], [2, 2], [2, 1, 3], [4]]


@pytest.mark.slow
def test_a_stop_between_two_updates_keeps_the_routing(fit, mixture, tmp_path):
    settings = {"model_name_or_path": mixture(), "sampler_dtype": "bfloat16", "num_mini_batches": 3}
    settings |= {"num_training_steps": 1, "response_length": 32}
    stop = Hook("pre_first_update", lambda trainer: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "stopped", callbacks={"stop": stop})
    assert (tmp_path / "stopped" / "checkpoints" / "step0+1").is_dir()
    assert same_weights(fit(**settings, output_dir=tmp_path / "stopped").model_dir, fit(**settings).model_dir)


def test_a_vllm_servers_routing_is_replayed(fit, mixture):
    server = StandInVLLM(mixture())
    server.device = "cuda"  # A stock server on a CPU is refused any mixture.
    with server.serving() as url:
        settings = {"model_name_or_path": mixture(), "vllm_server_urls": [url], "router_replay": True}
        with pytest.raises(InputError, match="--enable-return-routed-experts"):
            fit(**settings)
        server.returns_routing = True
        data, gradient, metrics = first_step(fit, **settings, stop_strings=["e"])
    assert metrics["experts/rerouted_share"] == 0
    assert_same_gradient(gradient, literal_gradient(load_reference(mixture()), data))


def test_where_it_is_off_or_refused(fit, mixture, monkeypatch):
    assert first_step(fit, model_name_or_path=mixture())[0][0].routing is None
    with pytest.raises(InputError, match="router_replay is only for"):
        fit(router_replay=True)
    settings = {"model_name_or_path": mixture()}
    assert "--enable-return-routed-experts" not in arguments_for_vllm(fit, monkeypatch, **settings)
    with pytest.raises(InputError, match="cannot report its routing on a CPU"):
        fit(**settings, vllm_num_engines=1, router_replay=True)
    monkeypatch.setattr("open_rl.run.planning.has_gpu", lambda: True)
    assert "--enable-return-routed-experts" in arguments_for_vllm(fit, monkeypatch, **settings)
