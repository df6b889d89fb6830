"""Sampler, trainer and export against transformers, for every family."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from open_rl import InputError
from tests import tiny
from tests.support import (
    Gradients,
    assert_same_gradient,
    load_reference,
    plain_gradient,
    plain_logprobs,
    relative_error,
    traces_of,
    weights_of,
)


@pytest.mark.parametrize("pack_length", [1, 70, 4096])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradients_match_transformers(fit, tiny_model, family, pack_length):
    gradients, trained = Gradients(), {}

    class Logprobs(Gradients):
        def pre_step(self, batch):
            trained["episodes"], trained["logprobs"] = batch["episodes"], self.trainer.train_module.eval_batch(batch)

    result = fit(
        model_name_or_path=tiny_model(family),
        temperature=0.7,
        pack_length=pack_length,
        num_training_steps=1,
        filter_zero_std_samples=False,
        callbacks={"gradients": gradients, "logprobs": Logprobs(), "checkpointer": None},
    )
    reference, samples = load_reference(tiny_model(family)), traces_of(result.output_dir, 1)
    expected = torch.cat([plain_logprobs(reference, s["prompt_tokens"], s["completion_tokens"], 0.7) for s in samples])
    sampled = torch.tensor([logprob for sample in samples for logprob in sample["logprobs"]])
    assert (sampled - expected).abs().max() < 1e-4
    assert (trained["logprobs"] - expected).abs().max() < 1e-4
    assert result.metrics["sampler/logprob_diff_max"] < 1e-4
    assert_same_gradient(gradients[1], plain_gradient(reference, samples, 0.7))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_export_is_the_trained_model_with_the_sources_metadata(fit, tiny_model, family):
    source = tiny_model(family)
    result = fit(model_name_or_path=source, num_training_steps=2, save_freq=1)
    exported = result.output_dir / "hf_steps" / "step1"
    model = load_reference(exported)
    for sample in traces_of(result.output_dir, 2):
        expected = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
        assert (torch.tensor(sample["logprobs"]) - expected).abs().max() < 1e-4
    before, after = weights_of(source), weights_of(result.model_dir)
    assert before.keys() == after.keys()
    assert all(after[name].dtype == torch.float32 and not torch.equal(before[name], after[name]) for name in before)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family in ("llama", "gemma3_text"))
    assert model.generation_config.top_k == 1
    assert AutoTokenizer.from_pretrained(exported).chat_template == tiny.TEMPLATE


def test_bfloat16_computation_stays_near_float32_and_keeps_float32_weights(fit):
    result = fit(model_dtype="bfloat16", num_training_steps=2, learning_rate=1e-5)
    sample, model = traces_of(result.output_dir, 2)[0], load_reference(result.model_dir)
    expected = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
    assert 1e-4 < (torch.tensor(sample["logprobs"]) - expected).abs().max() < 0.1
    assert all(not torch.equal(value, value.bfloat16().float()) for value in weights_of(result.model_dir).values())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_gradients_are_near_float32_ones(fit, tiny_model, family):
    gradients = Gradients()
    settings = {"model_name_or_path": tiny_model(family), "model_dtype": "bfloat16", "num_training_steps": 1}
    result = fit(**settings, callbacks={"gradients": gradients, "checkpointer": None})
    expected = plain_gradient(load_reference(tiny_model(family)), traces_of(result.output_dir, 1))
    assert 1e-4 < max(relative_error(gradients[1][name], expected[name]) for name in expected) < 0.05


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"something_new": 3}, "something_new"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name_before_weights_load(fit, tiny_model, tmp_path, change, named):
    folder = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=named):
        fit(model_name_or_path=folder)


def test_sharded_weights_load_and_large_exports_are_sharded(fit, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("open_rl.model.export._SHARD_BYTES", 20_000)
    first = fit(learning_rate=0, num_training_steps=1).model_dir
    assert len(list(first.glob("*.safetensors"))) > 2
    second = load_reference(fit(model_name_or_path=first, learning_rate=0, num_training_steps=1).model_dir).state_dict()
    assert all(torch.equal(second[name], value) for name, value in weights_of(tiny_model()).items())
