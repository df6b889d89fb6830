"""LoRA against PEFT on transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from open_rl import InputError, Stopped
from open_rl.model.checkpoint_files import stored_tensors
from tests import talker, tiny
from tests.lora_reference import EVERY_LAYER, largest_gap, load_peft, peft_policy_gradient, save_peft_adapter
from tests.support import (
    Gradients,
    Hook,
    as_flags,
    assert_same_gradient,
    killed,
    load_reference,
    metrics_of,
    plain_logprobs,
    relative_error,
    same_weights,
    traces_of,
    weights_of,
    without_times,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def peft_adapter(tiny_model, tmp_path_factory):
    return save_peft_adapter(tiny_model(), tmp_path_factory.mktemp("peft"), target_modules=EVERY_LAYER)


@pytest.mark.parametrize(
    ("family", "options", "settings"),
    [
        ("llama", {"target_modules": EVERY_LAYER}, {"pack_length": 40, "record_entropy": True}),
        ("qwen2", {"target_modules": ["v_proj", "layers.1.mlp.down_proj"], "use_rslora": True}, {}),
        ("olmo3", {"target_modules": EVERY_LAYER}, {"gradient_checkpointing": True}),
        ("gemma3_text", {}, {}),
    ],
)
def test_gradients_and_samples_match_peft(fit, tiny_model, tmp_path, family, options, settings):
    adapter, gradients = save_peft_adapter(tiny_model(family), tmp_path / "peft", **options), Gradients()
    callbacks = {"gradients": gradients, "checkpointer": None}
    result = fit(model_name_or_path=adapter, use_peft=True, num_training_steps=1, callbacks=callbacks, **settings)
    model, samples = load_peft(tiny_model(family), adapter), traces_of(result.output_dir, 1)
    assert largest_gap(model, samples) < 1e-4 and result.metrics["sampler/logprob_diff_max"] < 1e-4
    assert_same_gradient(gradients[1], peft_policy_gradient(model, samples))


@pytest.mark.parametrize("targets", [[], ["all-linear", "lm_head"]])
def test_every_export_is_the_model_that_sampled(fit, cli, tiny_model, tmp_path, targets):
    settings = {"use_peft": True, "lora_r": 2, "lora_target_modules": targets, "output_dir": tmp_path / "run"}
    folder = fit(**settings, num_training_steps=2).output_dir
    for name in ("hf", "adapter"):
        shutil.copytree(folder / name, tmp_path / name)
    fit(**settings, num_training_steps=3, checkpoint_state_freq=1)
    samples = traces_of(folder, 3)
    assert cli("export", folder, tmp_path / "hf again", "--step", 2)[0] == 0
    assert cli("export", folder, tmp_path / "adapter again", "--adapter", "--step", 2)[0] == 0
    for adapter in (tmp_path / "adapter", tmp_path / "adapter again", folder / "checkpoints" / "step2" / "adapter"):
        assert largest_gap(load_peft(tiny_model(), adapter), samples) < 1e-4
    assert largest_gap(load_reference(tmp_path / "hf"), samples) < 1e-4
    assert largest_gap(load_reference(tiny_model()), samples) > 0.01
    assert same_weights(tmp_path / "hf", tmp_path / "hf again")

    before, after = weights_of(tiny_model()), weights_of(tmp_path / "hf")
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "_proj" in name
    }
    assert after.keys() - before.keys() == ({"lm_head.weight"} if targets else set())
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template == tiny.TEMPLATE
    saved = stored_tensors(folder / "checkpoints" / "step2")
    assert len(saved) == 2 * (14 + bool(targets)) and all(".lora_" in name for name in saved)


def test_the_base_is_the_reference_and_gets_neither_gradients_nor_state(fit, tiny_model):
    def look(trainer):
        module = trainer.train_module
        assert module.reference.model is module.model
        assert all(value.grad is None and value not in module.optim.state for value in module.model.parameters())

    result = fit(use_peft=True, beta=0.1, kl_estimator=0, save_freq=1, callbacks={"look": Hook("pre_optim_step", look)})
    base, samples = load_reference(tiny_model()), traces_of(result.output_dir, 3)
    gaps = [
        torch.tensor(s["logprobs"]) - plain_logprobs(base, s["prompt_tokens"], s["completion_tokens"]) for s in samples
    ]
    assert metrics_of(result.output_dir)[0]["loss/kl_avg"] == pytest.approx(0, abs=1e-7)
    assert result.metrics["loss/kl_avg"] == pytest.approx(0.1 * torch.cat(gaps).mean().item(), abs=1e-6)
    assert abs(result.metrics["loss/kl_avg"]) > 1e-4


def test_a_run_from_an_adapter_has_that_adapter_as_its_reference(fit, peft_adapter):
    rows = metrics_of(fit(model_name_or_path=peft_adapter, use_peft=True, beta=0.1, num_training_steps=2).output_dir)
    assert rows[0]["loss/kl_avg"] == pytest.approx(0, abs=1e-7) and rows[1]["loss/kl_avg"] > 1e-5


def test_episodes_resume_exactly(fit, talker_model, tmp_path):
    settings = {"model_name_or_path": talker_model, **talker.COMMON, **talker.KINDS["tools"], "use_peft": True}
    settings |= {"beta": 0.1, "checkpoint_state_freq": 1, "num_training_steps": 3, "learning_rate": 1e-3}
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "run", callbacks=killed("pre_optim_step", 2))
    resumed, unbroken = fit(**settings, output_dir=tmp_path / "run"), fit(**settings)
    assert same_weights(resumed.model_dir, unbroken.model_dir) and not same_weights(resumed.model_dir, talker_model)
    assert without_times(metrics_of(resumed.output_dir)) == without_times(metrics_of(unbroken.output_dir))
    assert resumed.metrics["sampler/logprob_diff_max"] < 1e-4


def test_in_bfloat16_the_base_is_rounded_and_the_adapter_and_the_export_are_not(fit, tiny_model, peft_adapter):
    def look(trainer):
        assert {value.dtype for value in trainer.train_module.model.parameters() if value.ndim > 1} == {torch.bfloat16}

    gradients = Gradients()
    callbacks = {"gradients": gradients, "look": Hook("pre_train", look)}
    settings = {"use_peft": True, "model_dtype": "bfloat16", "num_training_steps": 1, "learning_rate": 0}
    settings["use_rho_correction"] = False  # The expected gradient has no rho, which in bfloat16 is not quite 1.
    result = fit(model_name_or_path=peft_adapter, callbacks=callbacks, **settings)
    model, samples = load_peft(tiny_model(), peft_adapter), traces_of(result.output_dir, 1)
    expected = peft_policy_gradient(model, samples)
    assert 1e-4 < max(relative_error(gradients[1][name], expected[name]) for name in expected) < 0.05
    assert largest_gap(model, samples) < 0.1 < largest_gap(load_reference(tiny_model()), samples)
    ids = torch.tensor([samples[0]["prompt_tokens"]])
    torch.testing.assert_close(load_reference(result.model_dir)(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


def test_without_use_peft_an_adapter_is_merged_and_all_weights_are_trained(fit, tiny_model, peft_adapter):
    folder = fit(model_name_or_path=peft_adapter, num_training_steps=2, save_freq=1).output_dir
    assert largest_gap(load_peft(tiny_model(), peft_adapter), traces_of(folder, 1)) < 1e-4
    assert largest_gap(load_reference(folder / "hf_steps" / "step1"), traces_of(folder, 2)) < 1e-4
    assert not (folder / "adapter").exists()


def test_a_checkpoint_serves_as_a_model_and_cannot_change_its_adapter(fit, cli, tiny_model, eval_data, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    folder = fit(model_name_or_path=base, use_peft=True, lora_r=2, num_training_steps=1).output_dir
    checkpoint = folder / "checkpoints" / "step1"
    second = fit(model_name_or_path=checkpoint, use_peft=True, num_training_steps=1).output_dir
    assert largest_gap(load_reference(folder / "hf"), traces_of(second, 1)) < 1e-4
    assert len(next(iter(load_file(second / "adapter" / "adapter_model.safetensors").values()))) == 2

    flags = as_flags({"dataset_mixer_eval_list": eval_data, "response_length": 8, "eval_temperature": 0})
    evals = [cli("eval", "--model_name_or_path", folder / name, *flags) for name in ("adapter", "hf")]
    assert evals[0][0] == 0 and evals[0][1] == evals[1][1]
    for changes in ({"use_peft": True, "lora_r": 3}, {}):
        with pytest.raises(InputError, match="use_peft was rank 2"):
            fit(model_name_or_path=base, output_dir=folder, **changes)
    tiny.save_model(base, seed=1)
    assert "no longer the model" in cli("export", folder, tmp_path / "out")[2]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lora_r": 8}, "lora_r has no effect while use_peft is off"),
        ({"use_peft": True, "lora_target_modules": ["qproj"]}, "Did you mean q_proj"),
        ({"use_peft": True, "lora_dropout": 0.05}, "no dropout"),
        ({"use_peft": True, "lora_dropout": 0.05, "like": "open-instruct"}, "lora_dropout 0.05 is not supported"),
        ({"use_peft": True, "beta": 0.1, "ref_policy_update_freq": 2}, "ref_policy_update_freq"),
    ],
)
def test_bad_settings_are_refused_by_name(fit, settings, named):
    with pytest.raises(InputError, match=named):
        fit(**settings)


@pytest.mark.parametrize(
    ("change", "settings", "named"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "rank_pattern"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 8}, {}, "does not fit its base model"),
        ({"base_model_name_or_path": "/no/such/model"}, {}, "base_model_name_or_path in"),
        ({}, {"lora_r": 8}, "has rank 4"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(fit, peft_adapter, tmp_path, change, settings, named):
    path = shutil.copytree(peft_adapter, tmp_path / "peft") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=named):
        fit(model_name_or_path=path.parent, use_peft=True, **settings)
