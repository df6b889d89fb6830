"""Under top-p and top-k, the policy that is trained is the one that was sampled from."""

import os
import signal

import pytest
import torch

from open_rl import InputError, Stopped
from open_rl.model import truncation, whole_logits
from tests import talker, tiny
from tests.algorithms.literal import (
    among,
    at_the_samples,
    clipped,
    gradient_of,
    kept_by,
    on_policy_gradient,
    second_update,
    whole_logprobs,
)
from tests.lora_reference import EVERY_LAYER, load_peft, peft_gradients, save_peft_adapter
from tests.support import (
    Gradients,
    Hook,
    as_flags,
    assert_same_gradient,
    load_reference,
    plain_gradient,
    rows_of,
    same_weights,
    traces_of,
)

RULES = [{"vllm_top_p": 0.6}, {"top_k": 3}, {"vllm_top_p": 0.8, "top_k": 6}]


def engine_settings(engine, server):
    server.returns_masks = engine == "vLLM with masks"
    return {} if engine == "embedded" else {"vllm_server_urls": server.url}


@pytest.mark.parametrize(
    ("engine", "rule"),
    [*((engine, rule) for engine in ("embedded", "vLLM") for rule in RULES), ("vLLM with masks", RULES[2])],
    ids=str,
)
def test_rho_is_one_and_the_gradient_is_that_of_the_truncated_policy(
    fit, tiny_model, server, engine, rule, monkeypatch
):
    monkeypatch.setitem(whole_logits._CHUNK_LOGITS, "cpu", 7 * 64)
    folder, gradients = tiny_model("olmo2"), Gradients()
    settings = {"model_name_or_path": folder, "temperature": 0.7, "num_training_steps": 1, **rule}
    result = fit(**settings, **engine_settings(engine, server), callbacks={"g": gradients})
    assert result.metrics["val/rho_weight"] == pytest.approx(1, abs=1e-5)
    assert result.metrics["sampler/logprob_diff_max"] < 1e-4
    samples = traces_of(result.output_dir, 1)
    assert_same_gradient(gradients[1], on_policy_gradient(load_reference(folder), samples, lambda _: rule))


@pytest.mark.parametrize("engine", ["embedded", "vLLM", "vLLM with masks"])
def test_later_updates_and_the_reference_keep_the_samplers_mask(fit, tiny_model, server, engine):
    rule = RULES[2]
    run = second_update(fit, tiny_model("olmo2"), beta=0.5, **rule, **engine_settings(engine, server))
    changes = []

    def losses(sample):
        start, now = whole_logprobs(run.start, sample), whole_logprobs(run.moved, sample)
        kept = kept_by(start, **rule)
        changes.append((kept != kept_by(now, **rule)).any())
        d = at_the_samples(among(now, kept), sample) - at_the_samples(among(start, kept), sample)
        return clipped(d.exp(), sample["advantage"]) + 0.5 * ((-d).exp() - 1 + d)

    assert_same_gradient(run.gradient, gradient_of(run.moved, run.samples, losses))
    assert any(changes)


def test_a_mask_that_is_too_long_to_list_is_derived(fit, tmp_path):
    folder, gradients, sizes = tiny.save_model(tmp_path / "wide", vocab_size=600), Gradients(), []

    def note_sizes(batch):
        for episode in batch["episodes"]:
            lists = " ".join(map(str, episode.sample.completion.alternatives.sampling_mask)).split("-1")[:-1]
            sizes.extend(len(each.split()) for each in lists)

    hooks = {"g": gradients, "sizes": Hook("pre_step", lambda trainer: note_sizes(trainer.data_loader.batch))}
    result = fit(model_name_or_path=folder, vllm_top_p=0.645, num_training_steps=1, callbacks=hooks)
    assert min(sizes) == 0 and 200 < max(sizes) <= 256
    samples = traces_of(result.output_dir, 1)
    expected = on_policy_gradient(load_reference(folder), samples, lambda _: {"vllm_top_p": 0.645})
    assert_same_gradient(gradients[1], expected)


@pytest.mark.parametrize("may_wait", [False, True])
def test_the_rule_is_transformers_for_narrow_and_wide_rows_alike(may_wait):
    logits = torch.randn(8, 2000, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 9)[:, None]
    kept = truncation.kept_probabilities(logits.log_softmax(-1), 0.9, 0, may_wait) > 0
    assert torch.equal(kept, kept_by(logits, 0.9)) and kept[0].sum() > 256 > kept[-1].sum()


def test_tasks_with_and_without_a_mask_share_a_row(fit, tiny_model, base_settings):
    rules = {"narrow": {"top_k": 2}, "nucleus": {"vllm_top_p": 0.5, "temperature": 1.5}, "whole": {}}
    gradients = Gradients()
    result = fit(tasks=rules, num_training_steps=1, pack_length=4096, callbacks={"g": gradients})
    samples = traces_of(result.output_dir, 1)
    assert {sample["task"] for sample in samples} == rules.keys()

    def rule_of(sample):
        return {name: value for name, value in rules[sample["task"]].items() if name != "temperature"}

    assert_same_gradient(gradients[1], on_policy_gradient(load_reference(tiny_model()), samples, rule_of))


def test_an_adapter_of_the_output_layer_gets_pefts_gradient(fit, tiny_model, tmp_path):
    adapter = save_peft_adapter(tiny_model("qwen2"), tmp_path / "peft", target_modules=EVERY_LAYER)
    gradients = Gradients()
    result = fit(model_name_or_path=adapter, use_peft=True, top_k=5, num_training_steps=1, callbacks={"g": gradients})
    model = load_peft(tiny_model("qwen2"), adapter)
    on_policy_gradient(model, traces_of(result.output_dir, 1), lambda _: {"top_k": 5})
    assert_same_gradient(gradients[1], peft_gradients(model))


def test_every_turn_of_an_episode_has_its_mask(fit, talker_model):
    episodes = {"model_name_or_path": talker_model, **talker.COMMON, **talker.KINDS["tools"]}
    metrics = fit(**episodes | {"num_training_steps": 1}, top_k=100, score_centering=4).metrics
    assert metrics["val/turns"] > 1 and metrics["sampler/logprob_diff_max"] < 1e-4


def test_without_the_replay_logprobs_are_over_the_whole_vocabulary(fit, tiny_model, server):
    settings = {"model_name_or_path": server.folder, "vllm_top_p": 0.5, "replay_sampling_mask": False}
    gradients = Gradients()
    result = fit(**settings, num_training_steps=1, callbacks={"g": gradients})
    assert_same_gradient(gradients[1], plain_gradient(load_reference(server.folder), traces_of(result.output_dir, 1)))
    assert 0.5 < fit(**settings, num_training_steps=1, vllm_server_urls=server.url).metrics["val/rho_weight"] < 0.7


def test_a_greedy_eval_works_on_a_server_that_returns_masks(fit, server, eval_data):
    settings = {"model_name_or_path": server.folder, "top_k": 4, "learning_rate": 0, "num_training_steps": 1}
    settings |= {"dataset_mixer_eval_list": eval_data, "eval_temperature": 0}
    runs = [fit(**settings, **engine_settings(engine, server)) for engine in ("embedded", "vLLM with masks")]
    own, served = ([row["completion"] for row in rows_of(run.output_dir / "evals" / "step1.jsonl")] for run in runs)
    assert own == served and any(own)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, {"top_k": 3}, "which ignore vllm_top_p and top_k"),
        ({"max_logprobs": 20}, {"score_centering": 20}, "score_centering needs 21"),
        ({}, {"vllm_top_p": 0.9}, "Set top_k, or start it without"),
    ],
)
def test_a_server_that_cannot_give_what_is_needed_is_refused(fit, server, options, settings, message):
    server.options |= options
    server.returns_masks = not options
    with pytest.raises(InputError, match=message):
        fit(model_name_or_path=server.folder, vllm_server_urls=server.url, **settings)


def test_a_stop_between_updates_keeps_the_masks_and_the_likeliest_tokens(fit, tmp_path):
    settings = {"vllm_top_p": 0.7, "score_centering": 5, "num_epochs": 3, "num_training_steps": 2}
    stop = {"stop": Hook("pre_step", lambda _: os.kill(os.getpid(), signal.SIGTERM), at=2)}
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "stopped", callbacks=stop)
    assert (tmp_path / "stopped" / "checkpoints" / "step1+1").exists()
    assert same_weights(fit(**settings, output_dir=tmp_path / "stopped").model_dir, fit(**settings).model_dir)


def test_a_server_that_returns_masks_serves_any_eval_with_a_top_k(fit, cli, server, eval_data):
    server.returns_masks = True
    settings = {"model_name_or_path": server.folder, "vllm_server_urls": server.url, "response_length": 4}
    status, _, errors = cli("eval", *as_flags(settings | {"top_k": 4, "dataset_mixer_eval_list": eval_data}))
    assert status == 0, errors
    tasks = {"trained": {"top_k": 4}, "watched": {"dataset_mixer_list": [], "dataset_mixer_eval_list": eval_data}}
    with pytest.raises(InputError, match="Set top_k"):
        fit(**settings, tasks=tasks, num_training_steps=1)
