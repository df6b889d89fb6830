import json
import urllib.request

import pytest
import torch

from open_rl import InputError, RunError
from open_rl.engines.vllm import sync
from tests import tiny
from tests.algorithms import literal
from tests.support import (
    Hook,
    as_flags,
    load_reference,
    metrics_of,
    plain_logprobs,
    rows_of,
    same_weights,
    steps_in,
    traces_of,
)

pytestmark = pytest.mark.vllm


def gap_to_transformers(folder, step, weights, temperature=1.0):
    model = load_reference(weights)
    gaps = [
        torch.tensor(s["logprobs"]) - plain_logprobs(model, s["prompt_tokens"], s["completion_tokens"], temperature)
        for s in traces_of(folder, step)
    ]
    return torch.cat(gaps).abs().max()


def is_paused(url):
    return json.load(urllib.request.urlopen(f"{url}/is_paused"))["is_paused"]


@pytest.mark.parametrize("name", ["llama", "stock", "qwen3", "olmo3"])
def test_sampler_and_trainer_agree_over_several_syncs(served, name, tmp_path, monkeypatch):
    """Every step has the same prompts, each longer than a cache block, so an old prefix cache would show."""
    monkeypatch.setattr(sync, "_BUCKET_BYTES", 50_000)
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"question": "a long question. " * 5 + end} for end in "xyz"])
    temperature = 1.0 if name == "stock" else 0.7
    folder = served(
        name, dataset_mixer_list=data, num_training_steps=4, temperature=temperature, save_freq=1
    ).output_dir
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(folder)) < 1e-3
    assert gap_to_transformers(folder, 4, folder / "hf_steps" / "step3", temperature) < 1e-3
    assert gap_to_transformers(folder, 4, folder / "hf_steps" / "step2", temperature) > 0.05
    assert not (folder / "weights_for_engines").exists()


@pytest.mark.parametrize("of_what_arrived", [False, True])
def test_checksums_catch_a_missed_update_that_logprobs_would_hide(
    served, server, tmp_path, monkeypatch, of_what_arrived
):
    if of_what_arrived:  # As for FP8 weights, whose kernels need a GPU.
        monkeypatch.setattr(sync.Server, "has_fp8_weights", property(lambda _: True, lambda *_: None), raising=False)
        monkeypatch.setattr(sync, "mismatches", lambda *arguments: [])
    send, kept = sync.WeightSender._send_bucket, {}
    name = "model.layers.1.self_attn.k_proj.weight"

    def send_one_stale(self, bucket, servers):
        send(self, {**bucket, name: kept.setdefault(name, bucket[name].clone())}, servers)

    monkeypatch.setattr(sync.WeightSender, "_send_bucket", send_one_stale)
    with pytest.raises(RunError, match=r"sync is broken.*layers\.1\.self_attn\.(qkv|k)_proj"):
        served(learning_rate=1e-7, output_dir=tmp_path / "run")
    assert steps_in(tmp_path / "run" / "checkpoints") == ["step1"] and not is_paused(server())


def test_the_logprob_gap_catches_a_stock_server_that_reloads_nothing(served, monkeypatch):
    write, calls = sync.write_model, []
    monkeypatch.setattr(sync, "write_model", lambda *arguments: calls or calls.append(write(*arguments)))
    with pytest.raises(RunError, match="sync is broken: at step 1"):
        served("stock", async_steps=2)


def test_without_the_sync_the_gap_stops_the_run_before_it_trains_on_it(served, cli, tmp_path):
    with pytest.raises(RunError, match="sync is broken: at step 2"):
        served(callbacks={"weight_sync": None}, output_dir=tmp_path / "run", save_freq=1)
    assert same_weights(tmp_path / "run" / "hf_steps" / "step1", tmp_path / "run" / "hf_steps" / "step2")


def test_max_logprob_gap_sets_the_limit(served):
    result = served(callbacks={"weight_sync": None}, max_logprob_gap=50)
    assert result.metrics["step"] == 3 and result.metrics["sampler/logprob_diff_mean"] > 0.005


def test_a_failed_transfer_leaves_the_server_unpaused_and_usable(served, server, monkeypatch):
    send = sync.WeightSender._send_bucket
    with monkeypatch.context() as patch, pytest.raises(RunError, match="sync of step 0 failed"):
        patch.setattr(
            sync.WeightSender,
            "_send_bucket",
            lambda self, _, servers: send(self, {"no.such.weight": torch.ones(4)}, servers),
        )
        served()
    assert not is_paused(server())
    assert served().metrics["sampler/logprob_diff_max"] < 1e-3


def test_a_server_that_is_given_up_in_a_sync_is_not_left_paused(served, server, monkeypatch):
    def cut_off(*_):
        raise RuntimeError("no route")

    monkeypatch.setattr(sync, "open_store", cut_off)
    with pytest.raises(RunError, match=r"(?s)No engine is left.*no route"):
        served(vllm_max_restarts=0)
    assert not is_paused(server())


def test_after_a_resume_the_engine_has_the_checkpoints_weights_before_any_sample(served, tmp_path):
    served(output_dir=tmp_path / "run", num_training_steps=2, save_freq=2)
    served(num_training_steps=1, seed=5)
    folder = served(output_dir=tmp_path / "run", save_freq=2).output_dir
    assert gap_to_transformers(folder, 3, folder / "hf_steps" / "step2") < 1e-3


def test_two_servers_share_the_load_and_one_prompt_gets_different_samples(served, server, tmp_path):
    def computed():
        pages = [urllib.request.urlopen(f"{server(name)}/metrics").read().decode() for name in ("llama", "stock")]
        return [
            float(
                next(line for line in page.splitlines() if line.startswith("vllm:generation_tokens_total")).split()[-1]
            )
            for page in pages
        ]

    data, before = tiny.write_rows(tmp_path / "d.jsonl", [{"question": "x"}, {"question": "y"}]), computed()
    settings = {
        "dataset_mixer_list": data,
        "num_unique_prompts_rollout": 6,
        "learning_rate": 0,
        "num_training_steps": 2,
    }
    folder = served(**settings, vllm_server_urls=[server(), server("stock")]).output_dir
    samples = [
        tuple(s["completion_tokens"])
        for step in (1, 2)
        for s in traces_of(folder, step)
        if len(s["completion_tokens"]) > 4
    ]
    assert len(samples) == len(set(samples)) > 30
    assert all(now - then > 200 for then, now in zip(before, computed(), strict=True))


@pytest.mark.parametrize("name", ["llama", "qwen3"], ids=["without a tokenizer", "with one"])
def test_stop_strings_and_top_p(served, name):
    samples = traces_of(served(name, stop_strings=list("12345"), vllm_top_p=0.9, num_training_steps=1).output_dir, 1)
    stopped = [sample for sample in samples if set(sample["completion"]) & set("12345")]
    assert stopped
    for sample in stopped:
        assert not set(sample["completion"][:-1]) & set("12345") and sample["finish_reason"] == "stop"
        assert len(sample["logprobs"]) == len(sample["completion_tokens"])


@pytest.mark.parametrize("rule", [{}, {"vllm_top_p": 0.7}, {"top_k": 3, "num_epochs": 2}], ids=str)
def test_rho_is_one_under_a_mask_and_the_likeliest_tokens_are_the_models(served, model, rule):
    def note(trainer):
        turns.extend(episode.sample.turns[0] for episode in trainer.data_loader.batch["episodes"])

    turns, reference = [], load_reference(model())
    result = served(**rule, score_centering=24, num_training_steps=1, callbacks={"note": Hook("pre_step", note)})
    assert result.metrics["sampler/logprob_diff_max"] < 1e-3 and turns
    for turn in turns:
        sample = {"prompt_tokens": turn.prompt.tolist(), "completion_tokens": turn.completion.tokens, "temperature": 1}
        whole = literal.whole_logprobs(reference, sample).detach()
        expected = literal.among(whole, literal.kept_by(whole, rule.get("vllm_top_p", 1), rule.get("top_k", 0))).exp()
        _, ids, logprobs = turn.completion.alternatives
        reported = torch.tensor(logprobs).exp()
        torch.testing.assert_close(reported, expected.topk(24).values, atol=1e-4, rtol=0)
        torch.testing.assert_close(reported, expected.gather(1, torch.tensor(ids).long()), atol=1e-4, rtol=0)


def test_more_prompt_tokens_than_one_engine_step_takes(served, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"question": f"{n} " + "x" * 100} for n in range(64)])
    result = served(dataset_mixer_list=data, num_unique_prompts_rollout=64, num_training_steps=1, response_length=2)
    assert result.metrics["sampler/logprob_diff_max"] < 1e-3


def test_a_server_that_does_not_fit_is_refused(served, model):
    with pytest.raises(InputError, match="serves another model"):
        served(model_name_or_path=model("qwen3"))
    with pytest.raises(InputError, match="context length of 128"):
        served(response_length=200)
    with pytest.raises(InputError, match="ignore temperature"):
        served("stock", temperature=0.5)


@pytest.mark.parametrize("inflight", [True, False])
def test_sampling_runs_ahead_by_at_most_async_steps_and_eval_does_not(served, eval_data, inflight):
    settings = {"dataset_mixer_eval_list": eval_data, "local_eval_every": 2, "eval_temperature": 0, "save_freq": 1}
    settings["max_off_policy_steps"] = 2
    folder = served(
        "qwen3", **settings, async_steps=2, inflight_updates=inflight, num_training_steps=6, response_length=30
    ).output_dir
    lags = [step - 1 - sample["policy_step"] for step in range(1, 7) for sample in traces_of(folder, step)]
    assert (min(lags), max(lags)) == (0, 2) and all(len(traces_of(folder, step)) == 12 for step in range(1, 7))
    assert metrics_of(folder)[3]["val/rho_weight"] != pytest.approx(1, abs=1e-3)
    if not inflight:  # Then one set of weights sampled all of a sample.
        assert gap_to_transformers(folder, 5, folder / "hf_steps" / "step2") < 1e-3
    model = load_reference(folder / "hf_steps" / "step2")
    for sample in rows_of(folder / "evals" / "step2.jsonl"):
        greedy = model.generate(torch.tensor([sample["prompt_tokens"]]), do_sample=False, max_new_tokens=30)
        assert greedy[0].tolist() == sample["prompt_tokens"] + sample["completion_tokens"]


def test_a_resume_loses_no_prompt_that_was_sampled_ahead_and_repeats_none(served, fit, tmp_path):
    def rows(folder):
        return [[sample["row"] for sample in traces_of(folder, step)] for step in range(1, 6)]

    settings = {"async_steps": 2, "num_training_steps": 5, "checkpoint_state_freq": 2, "output_dir": tmp_path / "run"}
    settings["max_off_policy_steps"] = 2  # In order, as the run that it is compared with.
    with pytest.raises(ZeroDivisionError):
        served(**settings, callbacks={"crash": Hook("pre_step", lambda _: 1 / 0, at=4)})
    assert rows(served(**settings).output_dir) == rows(fit(num_training_steps=5).output_dir)


def test_the_eval_command_samples_its_own_model_on_the_server(cli, base_settings, model, server, eval_data):
    settings = {
        **base_settings,
        "model_name_or_path": model(),
        "dataset_mixer_eval_list": eval_data,
        "eval_temperature": 0,
    }
    embedded = cli("eval", *as_flags(settings))
    served = cli("eval", *as_flags(settings), "--vllm_server_urls", server())
    assert embedded[0] == served[0] == 0 and json.loads(embedded[1]) == json.loads(served[1])
