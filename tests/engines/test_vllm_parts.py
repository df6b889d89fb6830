"""What can be shown of the vllm engine without vLLM. The rest is in `tests/real_vllm`."""

from types import SimpleNamespace

import pytest
import torch

from open_rl import InputError
from open_rl.config import load_config
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.checksums import checksum, mismatches
from open_rl.engines.vllm.placement import Place, engine_places
from open_rl.engines.vllm.process import serve_arguments
from open_rl.engines.vllm.sync import buckets
from tests.servers import json_server
from tests.support import metrics_of, traces_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksums_follow_fusing_and_tensor_parallel_splits_and_see_one_bit(dtype):
    q, k, v, norm = (torch.randn(rows, 8).to(dtype) for rows in (8, 4, 4, 1))
    sent = {"a.q_proj.w": checksum(q), "a.k_proj.w": checksum(k), "a.v_proj.w": checksum(v), "norm": checksum(norm)}
    config = SimpleNamespace(num_key_value_heads=1, tie_word_embeddings=False)

    def held():
        return [{"a.qkv_proj.w": checksum(torch.cat([part, k, v])), "norm": checksum(norm)} for part in q.chunk(2)]

    assert mismatches(sent, held(), config) == []
    assert mismatches({**sent, "unloaded": 0}, held(), config) == ["unloaded"]
    q[7, 7] = torch.nextafter(q[7, 7], q[7, 7] + 1)
    assert mismatches(sent, held(), config) == ["a.qkv_proj.w"]


@pytest.mark.parametrize("stacks", ["m.experts.routed_experts", "m.experts.base_layer.routed_experts"])
def test_checksums_cover_the_experts_and_repeat_no_key_of_a_recurrent_layer(stacks):
    sent = {"m.experts.gate_up_proj": 222, "m.experts.down_proj": 111}
    sent |= {f"m.linear_attn.{part}_proj.weight": 3 for part in "qkvg"}
    first = {f"{stacks}.w13_weight": 200, f"{stacks}.w2_weight": 100, "m.linear_attn.in_proj_qkvg.weight": 5}
    second = {f"{stacks}.w13_weight": 22, f"{stacks}.w2_weight": 11, "m.linear_attn.in_proj_qkvg.weight": 7}
    config = SimpleNamespace(num_key_value_heads=1, tie_word_embeddings=False)
    assert mismatches(sent, [first, second], config) == []
    assert mismatches({**sent, "m.experts.gate_up_proj": 221}, [first, second], config) == ["m.experts.w13_weight"]


def test_weights_are_gathered_only_as_their_bucket_needs_them(monkeypatch):
    monkeypatch.setattr("open_rl.engines.vllm.sync._BUCKET_BYTES", 100)
    tensors = iter([(str(number), torch.zeros(10)) for number in range(9)])
    assert list(next(buckets(tensors))) == ["0", "1"] and len(list(tensors)) == 6


def test_engines_get_the_gpus_that_learners_leave():
    config = load_config(None, {"vllm_num_engines": 3, "vllm_tensor_parallel_size": 2})
    assert [place.devices for place in engine_places(config.engine, config.learner.learners_by_node, 8)] == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    with pytest.raises(InputError, match="do not fit"):
        engine_places(config.engine, config.learner.learners_by_node, 6)
    assert engine_places(EngineSettings(vllm_num_engines=1, single_gpu_mode=True), [1], 1) == [Place(0, [0])]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"async_steps": 1}, "async_steps has no effect with the embedded engine"),
        ({"engine": "embedded", "vllm_num_engines": 1}, "vllm_num_engines has no effect"),
        ({"vllm_server_urls": "localhost:8000"}, "like http://"),
        ({"vllm_server_urls": "http://127.0.0.1:9", "vllm_num_engines": 1}, "running servers"),
        ({"vllm_server_urls": "http://127.0.0.1:9"}, "No vLLM server answers"),
        ({"active_sampling": True, "filter_zero_std_samples": False}, "active_sampling has no effect"),
    ],
)
def test_wrong_engine_settings_are_refused(fit, settings, message):
    with pytest.raises(InputError, match=message):
        fit(**settings)


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        ({}, ["--gpu-memory-utilization=0.9", "--enable-prefix-caching"], "--enforce-eager"),
        ({"single_gpu_mode": True}, ["--gpu-memory-utilization=0.3"], "--no-enable-chunked-prefill"),
        (
            {"vllm_gpu_memory_utilization": 0.5, "vllm_enforce_eager": True, "vllm_enable_prefix_caching": False},
            ["--gpu-memory-utilization=0.5", "--enforce-eager", "--no-enable-prefix-caching"],
            "--enable-prefix-caching",
        ),
    ],
)
def test_the_settings_reach_a_gpu_engines_command_line(settings, present, absent, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    arguments = serve_arguments(EngineSettings(vllm_num_engines=1, **settings), tmp_path, "bfloat16", 99, False)
    assert set(present) <= set(arguments) and absent not in arguments


def test_a_server_of_another_version_is_refused(fit):
    with json_server(lambda _: (200, {"version": "0.11.0"})) as url, pytest.raises(InputError, match=r"vLLM 0\.11\.0"):
        fit(vllm_server_urls=url)


def test_active_sampling_refills_filtered_groups_up_to_its_cap(fit, caplog):
    def only_some(completions, ground_truth):
        return [number * (ground_truth[0] in "02") for number in range(len(completions))]

    folder = fit(reward_fn=only_some, active_sampling=True).output_dir
    for row in metrics_of(folder):
        samples = traces_of(folder, row["step"])
        assert len({sample["group"] for sample in samples if sample["advantage"]}) == 3
        assert row["batch/filtered_prompts"] == len(samples) / 4 - 3
    assert metrics_of(folder)[-1]["episode"] > 36
    capped = fit(reward_fn=lambda completions: [0] * len(completions), active_sampling=True, active_sampling_cap=2)
    assert capped.metrics["batch/sampled_prompts"] == 6 and "Raise active_sampling_cap" in caplog.text
