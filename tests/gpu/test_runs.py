"""Whole runs under the device's defaults."""

import os
import signal

import pytest
import torch

from open_rl import Stopped
from open_rl.learner import trunk
from tests import lora_reference
from tests.algorithms.literal import among, at_the_samples, gradient_of, kept_by, whole_logprobs
from tests.gpu.checks import assert_close_gradient
from tests.support import Gradients, Hook, load_reference, metrics_of, plain_gradient, traces_of, weights_of

pytestmark = pytest.mark.gpu


def test_a_run_trains_stops_and_resumes(model_of, fit, eval_data, tmp_path):
    folder = model_of("qwen3")
    settings = {
        "model_name_or_path": folder,
        "dataset_mixer_eval_list": eval_data,
        "gradient_checkpointing": True,
        "learning_rate": 1e-3,
    }
    gradients = Gradients()
    unbroken = fit(**settings, callbacks={"gradients": gradients})
    assert_close_gradient(gradients[1], plain_gradient(load_reference(folder), traces_of(unbroken.output_dir, 1)))

    def note_state(trainer):
        state = trainer.train_module.state_dict()
        states.append(torch.utils._pytree.tree_map(lambda value: value.cpu().clone(), state))

    states = []
    stop = {"stop": Hook("pre_optim_step", lambda _: os.kill(os.getpid(), signal.SIGTERM), at=2)}
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "run", callbacks={**stop, "note": Hook("post_train", note_state)})
    resumed = fit(**settings, output_dir=tmp_path / "run", callbacks={"note": Hook("pre_train", note_state)})
    # A GPU adds in no fixed order, so the two runs may part. What is loaded must still be what was saved.
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert [row["step"] for row in metrics_of(resumed.output_dir)] == [1, 2, 3]
    for step in (1, 2, 3):
        assert [row["row"] for row in traces_of(resumed.output_dir, step)] == [
            row["row"] for row in traces_of(unbroken.output_dir, step)
        ]
    before, after = weights_of(folder), weights_of(resumed.model_dir)
    assert all(after[name].isfinite().all() and not torch.equal(before[name], after[name]) for name in before)


def test_a_bfloat16_sampler_beside_float32_training_with_a_header_for_all_rows(model_of, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(trunk, "_PASS_COST", 0)
    monkeypatch.setattr(trunk, "_GPU_PASS_COST", 0)
    header = "add the two numbers " * 10
    (tmp_path / "header.txt").write_text(header)
    folder, gradients = model_of("qwen3"), Gradients()
    settings = {"model_dtype": "float32", "sampler_dtype": "bfloat16", "num_training_steps": 1, "pack_length": 1}
    result = fit(
        model_name_or_path=folder,
        system_prompt_override_file=tmp_path / "header.txt",
        callbacks={"gradients": gradients},
        **settings,
    )
    assert_close_gradient(gradients[1], plain_gradient(load_reference(folder), traces_of(result.output_dir, 1)))
    (step,) = metrics_of(result.output_dir)
    assert 1e-5 < step["sampler/logprob_diff_mean"] < 0.02
    assert step["batch/packed_tokens"] < len(header) + 12 * 30


def test_an_adapter_gets_pefts_gradient(model_of, fit, tmp_path):
    adapter = lora_reference.save_peft_adapter(model_of("qwen3"), tmp_path / "adapter")
    gradients = {}

    def note(trainer):
        gradients.update({name: each.grad.clone() for name, each in trainer.train_module.policy.parameters.items()})

    hook = {"note": Hook("pre_optim_step", note)}
    result = fit(model_name_or_path=adapter, use_peft=True, num_training_steps=1, callbacks=hook)
    reference = lora_reference.load_peft(model_of("qwen3"), adapter)
    assert_close_gradient(gradients, lora_reference.peft_policy_gradient(reference, traces_of(result.output_dir, 1)))


def test_a_model_learns_beside_a_critic_and_a_reference(model_of, fit):
    def digits(completions, **_):
        return [sum(map(str.isdigit, str(text))) / 12 for text in completions]

    algorithm = {"advantage_estimator": "gae", "beta": 0.01, "entropy_coef": 0.001, "learning_rate": 5e-3}
    sizes = {"num_samples_per_prompt_rollout": 16, "num_training_steps": 20}
    result = fit(model_name_or_path=model_of("qwen3"), reward_fn=digits, **algorithm, **sizes)
    rows = metrics_of(result.output_dir)
    assert not torch.cuda.is_available() or torch.cuda.get_sync_debug_mode() == 0
    assert rows[0]["scores"] < 0.4 and rows[-1]["scores"] > 0.8
    assert max(row["sampler/logprob_diff_mean"] for row in rows) < 0.02


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
@pytest.mark.parametrize("rule", [{"vllm_top_p": 0.7}, {"top_k": 5}], ids=str)
def test_rho_is_one_under_top_p_and_top_k(model_of, fit, eval_data, engine, rule):
    """With a top-k, vLLM reports its masks. Without one, the trainer derives them."""
    folder, gradients = model_of("qwen3"), Gradients()
    settings = {"model_name_or_path": folder, "model_dtype": "float32", "num_training_steps": 1, **rule}
    settings |= {"dataset_mixer_eval_list": eval_data, "eval_temperature": 0}
    if engine == "vllm":
        pytest.importorskip("vllm")
        settings |= {"vllm_num_engines": 1, "single_gpu_mode": True, "vllm_enforce_eager": True}
    result = fit(**settings, score_centering=8, callbacks={"gradients": gradients})
    assert result.metrics["val/rho_weight"] == pytest.approx(1, abs=5e-3)
    model = load_reference(folder)

    def losses(sample):  # On policy, centering changes nothing.
        whole = whole_logprobs(model, sample)
        kept = kept_by(whole, **rule).scatter(1, torch.tensor(sample["completion_tokens"])[:, None], True)
        return -sample["advantage"] * at_the_samples(among(whole, kept), sample)

    assert_close_gradient(gradients[1], gradient_of(model, traces_of(result.output_dir, 1), losses))


def test_muon_learns_from_an_averaged_teachers_likeliest_tokens(model_of, fit):
    teacher = {"teacher_context_key": "answer", "teacher_model_kind": "ema", "distillation_topk": 8, "reward_fn": []}
    settings = {"optim": "muon", "learning_rate": 1e-3, "num_training_steps": 10, "apply_verifiable_reward": False}
    rows = metrics_of(fit(model_name_or_path=model_of("qwen3"), **teacher, **settings).output_dir)
    assert rows[-1]["objective/teacher_kl"] < 0.9 * rows[0]["objective/teacher_kl"]
