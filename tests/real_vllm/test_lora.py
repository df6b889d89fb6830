"""Adapters on a real server, against PEFT."""

import json
import os
import time
import urllib.request

import pytest
from transformers import AutoConfig

from open_rl import InputError, RunError
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm import served_adapter
from open_rl.engines.vllm.model_arguments import lora_target_arguments
from open_rl.engines.vllm.process import EngineProcess, lora_arguments, serve_arguments
from tests import tiny
from tests.lora_reference import largest_gap, load_peft
from tests.real_vllm.conftest import is_up
from tests.served import assert_samplers_are_frozen_and_right, serving, trained_state
from tests.support import metrics_of, traces_of, wait_until

pytestmark = pytest.mark.vllm
LORA = {"use_peft": True, "lora_r": 4, "lora_alpha": 6, "lora_target_modules": ["all-linear", "lm_head"]}


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    arguments = serve_arguments(EngineSettings(vllm_num_engines=1, kv_cache_gib=0.05), model(), "float32", 128, False)
    arguments += lora_target_arguments(AutoConfig.from_pretrained(model()))
    log = tmp_path_factory.mktemp("logs") / "vllm.log"
    process = EngineProcess([*arguments, *lora_arguments(4, 2)], log, [max(os.sched_getaffinity(0))])
    url = process.start()
    wait_until(lambda: time.sleep(0.2) or process.has_ended or is_up(url), seconds=600)
    assert not process.has_ended, log.read_text()
    yield url
    process.stop()


@pytest.fixture
def train(fit, model, url):
    return lambda **settings: fit(model_name_or_path=model(), vllm_server_urls=[url], **{**LORA, **settings})


def test_each_sample_comes_from_the_version_that_it_names(train, model, url, tmp_path):
    """Every step has the same prompts, each longer than a cache block, so an old prefix cache would show."""
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"question": "a long question. " * 5 + end} for end in "xyz"])
    settings = {"num_training_steps": 5, "checkpoint_state_freq": 1, "keep_last_n_checkpoints": 9}
    folder = train(dataset_mixer_list=data, async_steps=2, inflight_updates=True, **settings).output_dir
    samples = [sample for sample in traces_of(folder, 5) if sample["policy_step"]]
    for step in {sample["policy_step"] for sample in samples}:
        own = [sample for sample in samples if sample["policy_step"] == step]
        gaps = {n: largest_gap(load_peft(model(), folder / f"checkpoints/step{n}/adapter"), own) for n in (step, 5)}
        assert gaps[step] < 1e-3 and gaps[5] > 0.01
    assert samples and not (folder / "adapters_for_engines").exists()
    assert len(json.load(urllib.request.urlopen(f"{url}/v1/models"))["data"]) == 1


def test_the_exported_adapter_loads_in_vllm(train, model, url):
    folder = train().output_dir
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(folder)) < 1e-3

    def post(route, body):
        request = urllib.request.Request(url + route, json.dumps(body).encode(), {"content-type": "application/json"})
        return urllib.request.urlopen(request).read()

    post("/v1/load_lora_adapter", {"lora_name": "mine", "lora_path": str(folder / "adapter")})
    options = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    reply = post("/inference/v1/generate", {"model": "mine", "token_ids": [5, 6, 7], "sampling_params": options})
    post("/v1/unload_lora_adapter", {"lora_name": "mine"})
    (choice,) = json.loads(reply)["choices"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    sample = {"prompt_tokens": [5, 6, 7], "completion_tokens": choice["token_ids"], "logprobs": logprobs}
    assert largest_gap(load_peft(model(), folder / "adapter"), [sample]) < 1e-3


def test_checksums_catch_an_adapter_that_vllm_would_silently_not_apply(train, monkeypatch):
    monkeypatch.setattr("open_rl.model.adapter_files._PREFIX", "base_model.model.wrong.")
    with pytest.raises(RunError, match=r"sync is broken.*checksums of 18 matrices"):
        train()


def test_checksums_catch_a_stale_version(train, monkeypatch):
    write, first = served_adapter.write_adapter, []
    monkeypatch.setattr(served_adapter, "write_adapter", lambda new, *rest: first.append(new) or write(first[0], *rest))
    with pytest.raises(RunError, match=r"sync is broken.*lora_B"):
        train(learning_rate=1e-7)


def test_a_server_without_room_for_the_rank_is_refused(train):
    with pytest.raises(InputError, match="--max_lora_rank 9"):
        train(lora_r=9)


def test_the_training_server_samples_with_vllm(model, url, tmp_path):
    settings = {"vllm_server_urls": url, "max_sequence_length": 64, "max_lora_rank": 8, "max_samplers": 2}
    with serving(model(), tmp_path / "output", **settings) as served, served.client() as service:
        state = trained_state(served)
        for _ in range(2):
            assert_samplers_are_frozen_and_right(served, service, state, tolerance=1e-3)
        # Beside the two samplers, it holds the base model and that model's adapter of zeros.
        assert len(json.load(urllib.request.urlopen(f"{url}/v1/models"))["data"]) == 4
