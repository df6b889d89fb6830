"""Sampling in another precision than training."""

import pytest
import torch
from torch import nn

from open_rl import InputError, RunError
from open_rl.config import load_config
from open_rl.engines.rounding import rounded_without_bias
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.checksums import unquantised_parameters
from open_rl.engines.vllm.process import serve_arguments
from tests.stand_in_vllm import StandInVLLM
from tests.support import Gradients, assert_same_gradient, load_reference, plain_gradient, plain_logprobs, traces_of


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
@pytest.mark.slow_after_first_case
def test_bfloat16_samples_get_the_float32_gradient_weighted_by_rho(fit, tiny_model, family):
    gradients = Gradients()
    settings = {"model_name_or_path": tiny_model(family), "num_training_steps": 1}
    settings["router_replay"] = False  # transformers, below, chooses its own experts.
    samples = traces_of(fit(**settings, sampler_dtype="bfloat16", callbacks={"g": gradients}).output_dir, 1)

    model = load_reference(tiny_model(family))
    gaps = []
    for sample in samples:
        exact = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"]).detach()
        gaps.append(exact - torch.tensor(sample["logprobs"]))
        sample["advantage"] *= gaps[-1].exp().clamp(max=2)
    assert torch.cat(gaps).abs().max() > 1e-3 and torch.cat(gaps).abs().mean() < 0.1
    assert_same_gradient(gradients[1], plain_gradient(model, samples))


@pytest.mark.parametrize("update", [1e-5, -1e-4])
def test_an_update_far_below_bfloat16s_step_reaches_the_sampler_on_average(update):
    published = (0.2 * torch.randn(2**20, generator=torch.Generator().manual_seed(0))).bfloat16()
    assert torch.equal(rounded_without_bias(published.float()), published)
    trained = published.float() + update * torch.linspace(0.5, 1.5, len(published))
    rounded = rounded_without_bias(trained).float()
    assert (rounded - published.float()).mean() == pytest.approx(update, rel=0.05)
    assert (trained.bfloat16().float() - published.float()).mean().abs() < 0.3 * abs(update)
    assert ((rounded - trained).abs() <= trained.abs() / 128).all()


def test_float32_sampling_works_on_an_adapters_bfloat16_base(fit, tiny_model):
    result = fit(sampler_dtype="float32", model_dtype="bfloat16", use_peft=True, num_training_steps=1)
    model = load_reference(tiny_model())
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data = parameter.data.bfloat16().float()
    for sample in traces_of(result.output_dir, 1):
        exact = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
        assert sample["logprobs"] == pytest.approx(exact.tolist(), abs=1e-4)


FLOAT32_LOGITS = '--hf-overrides={"head_dtype": "float32"}'


@pytest.mark.parametrize(
    ("sampler_dtype", "expected"),
    [
        (None, ["--dtype=float32"]),
        ("bfloat16", ["--dtype=bfloat16", FLOAT32_LOGITS]),
        ("fp8_cache", ["--dtype=bfloat16", FLOAT32_LOGITS, "--kv-cache-dtype=fp8"]),
        ("fp8", ["--dtype=bfloat16", FLOAT32_LOGITS, "--kv-cache-dtype=fp8", "--quantization=fp8_per_channel"]),
    ],
)
def test_it_reaches_a_gpu_engines_command_line(tmp_path, monkeypatch, sampler_dtype, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    settings = EngineSettings(vllm_num_engines=1, sampler_dtype=sampler_dtype)
    arguments = serve_arguments(settings, tmp_path, "float32", 99, False)
    assert [each for each in arguments if "dtype" in each.partition("/")[0] or each.startswith("--quant")] == expected
    assert ("--moe-backend=triton" in arguments) == (sampler_dtype == "fp8")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "fp8 needs vLLM"),
        ({"vllm_num_engines": 1}, "fp8 needs a GPU"),
        ({"vllm_server_urls": "http://127.0.0.1:9"}, "no effect on the running servers"),
    ],
)
def test_fp8_is_refused_where_it_cannot_apply(fit, settings, message):
    with pytest.raises(InputError, match=message):
        fit(sampler_dtype="fp8", **settings)


@pytest.mark.parametrize("like", ["trl", "verl"])
def test_it_turns_rho_on_under_a_peers_preset(like):
    assert not load_config(None, {"like": like}).algorithm.corrects_rho
    assert load_config(None, {"like": like, "sampler_dtype": "bfloat16"}).algorithm.corrects_rho


@pytest.mark.parametrize(("error", "passes"), [(0.3, True), (0.6, False)])
def test_the_gaps_limit_follows_what_the_server_rounds_to(fit, tiny_model, error, passes):
    server = StandInVLLM(tiny_model())
    config = server._config()
    server._config = lambda: config | {"cache_config": {"cache_dtype": "fp8"}}
    server.sample_error = error
    with server.serving() as url:
        settings = {"vllm_server_urls": url, "num_training_steps": 1, "response_length": 2}
        if passes:
            assert fit(**settings).metrics["sampler/logprob_diff_mean"] == pytest.approx(error, abs=1e-3)
        else:
            with pytest.raises(RunError, match=r"the limit is 0\.5"):
                fit(**settings)


def test_a_quantised_layer_is_left_out_of_the_checksums_with_its_scales():
    model = nn.ModuleDict({"norm": nn.RMSNorm(2), "fp8": nn.Linear(2, 2), "packed": nn.Linear(2, 2)})
    model.fp8.weight = nn.Parameter(torch.ones(2, 2).to(torch.float8_e4m3fn), requires_grad=False)
    model.fp8.weight_scale = nn.Parameter(torch.ones(2))
    model.packed.weight = nn.Parameter(torch.ones(2, dtype=torch.int32), requires_grad=False)
    assert [name for name, _ in unquantised_parameters(model)] == ["norm.weight"]
