import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from open_rl import InputError
from open_rl.algorithms.losses import value_loss
from tests import tiny
from tests.critic_reference import PPO, assert_critic_matches, save_critic
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    load_reference,
    metrics_of,
    old_values_of,
    plain_logprobs,
    same_weights,
    traces_of,
    without_times,
)


def noting_values(values):
    return Hook(
        "pre_optim_step",
        lambda trainer: values.extend(old_values_of(trainer)),
    )


@pytest.mark.parametrize("pack_length", [30, 999])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_values_and_gradients_match_transformers(fit, tiny_model, tmp_path, family, pack_length):
    folder = save_critic(tmp_path / "critic", family)
    values = []
    of_critic = Gradients(of_critic=True)
    of_policy = Gradients()
    hooks = {"values": noting_values(values), "critic": of_critic, "policy": of_policy}
    result = fit(**PPO, critic_name_or_path=folder, pack_length=pack_length, stop_strings=list("12"), callbacks=hooks)
    samples = traces_of(result.output_dir, 1)
    advantages, returns = assert_critic_matches(folder, samples, values, of_critic[1])
    every, policy = torch.cat(advantages), load_reference(tiny_model())
    assert result.metrics["critic/explained_variance"] == pytest.approx(
        1 - (every.var() / torch.cat(returns).var()).item(), abs=1e-3
    )
    for sample, own in zip(samples, advantages, strict=True):
        whitened = (own - every.mean()) / every.std(correction=0)
        assert sample["advantage"] == pytest.approx(whitened.mean().item(), abs=1e-4)
        (
            -whitened @ plain_logprobs(policy, sample["prompt_tokens"], sample["completion_tokens"]) / len(every)
        ).backward()
    assert_same_gradient(of_policy[1], {name: value.grad for name, value in policy.named_parameters()})


def test_a_reward_model_starts_the_critic(fit, tmp_path):
    folder = tiny.save_model(tmp_path / "rm", "olmo2", kind=AutoModelForSequenceClassification, num_labels=1)
    values = []
    sample = traces_of(
        fit(**PPO, critic_name_or_path=folder, callbacks={"values": noting_values(values)}).output_dir, 1
    )[0]
    score = AutoModelForSequenceClassification.from_pretrained(folder)(
        torch.tensor([sample["prompt_tokens"]])
    ).logits.item()
    assert values[0][0] == pytest.approx(score, abs=1e-4)
    with pytest.raises(InputError, match="2 outputs"):
        fit(**PPO, critic_name_or_path=tiny.save_model(tmp_path / "two", kind=AutoModelForSequenceClassification))


def test_warm_up_trains_only_the_critic_at_its_own_rate_and_the_policy_keeps_its_config(fit, tiny_model):
    settings = {"advantage_estimator": "gae", "critic_warmup_steps": 2, "critic_learning_rate": 3e-3, "save_freq": 1}
    folder = fit(**settings, num_samples_per_prompt_rollout=1).output_dir
    rows = metrics_of(folder)
    assert same_weights(tiny_model(), folder / "hf_steps" / "step2") and not same_weights(tiny_model(), folder / "hf")
    assert rows[0]["critic/values_avg"] == 0 < rows[1]["critic/values_avg"] and rows[0]["critic/lr"] == 3e-3
    assert json.loads((folder / "hf" / "config.json").read_text()) == json.loads(
        (tiny_model() / "config.json").read_text()
    )


def test_a_run_with_a_critic_resumes_exactly_and_cannot_drop_it(fit, tmp_path):
    settings = {"advantage_estimator": "gae", "critic_learning_rate": 1e-2, "num_epochs": 2}
    fit(**settings, output_dir=tmp_path / "run", num_training_steps=2)
    resumed, unbroken = fit(**settings, output_dir=tmp_path / "run"), fit(**settings)
    assert same_weights(resumed.model_dir, unbroken.model_dir)
    assert without_times(metrics_of(resumed.output_dir)) == without_times(metrics_of(unbroken.output_dir))
    with pytest.raises(InputError, match="cannot gain or lose its critic"):
        fit(output_dir=tmp_path / "run", num_training_steps=4)


def test_without_whitening_the_advantage_is_the_reward_minus_the_value(fit):
    """A new critic's values are 0."""
    result = fit(advantage_estimator="gae", gae_lambda=1, whiten_advantages=False, num_training_steps=1)
    samples = traces_of(result.output_dir, 1)
    assert [sample["advantage"] for sample in samples] == pytest.approx([sample["reward"] for sample in samples])


def test_value_clip_acts_from_a_batchs_second_update_on(fit):
    settings = {"advantage_estimator": "gae", "num_epochs": 2, "num_training_steps": 1}
    tight, off = (fit(**settings, value_clip=clip).metrics["critic/clipfrac_avg"] for clip in (1e-9, None))
    assert off == 0 < tight <= 0.5


def test_the_value_loss_stops_pulling_beyond_the_clip():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    losses, clipped = value_loss(values, torch.zeros(3), torch.ones(3), 0.2)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125]) and values.grad.tolist() == pytest.approx(
        [-0.9, 0, -1.5]
    )
    assert clipped.tolist() == [False, True, False]
