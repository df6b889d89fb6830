"""What a run does about a GPU before it computes anything. Torch's answers about the GPU are stood in for."""

import os
import shutil
import subprocess

import pytest
import torch
import torch.distributed as dist

from open_rl import InputError
from open_rl.config import load_config
from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.engines.vllm.transfer import TransferGroup
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.run.machine import check_machine
from open_rl.run.planning import make_plan
from open_rl.types import Sampling
from tests import tiny
from tests.support import rows_while_sampling

CPU = torch.device("cpu")


@pytest.fixture
def gpu_with_driver_535(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 535.183.01\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    torch.cuda.is_available()  # CUDA reads the variable once, so a real GPU stays hidden.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("cuda", "message"),
    [
        ("13.0", r"CUDA 13\.0, which needs NVIDIA driver 580 or newer, and the driver here is 535\.183\.01"),
        (None, "built without CUDA"),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused(fit, gpu_with_driver_535, monkeypatch, cuda, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(InputError, match=message):
        fit()


def test_a_broken_driver_is_refused_and_an_image_without_a_gpu_is_not(gpu_with_driver_535, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    with pytest.raises(InputError, match=r"broken \(Driver/library version mismatch\)"):
        check_machine(load_config())
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    check_machine(load_config())


def test_hiding_the_gpus_asks_for_the_cpu(fit, gpu_with_driver_535, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert fit(num_training_steps=1).metrics["step"] == 1


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(InputError, match=r"capability 7\.0, .* needs 7\.5 or more"):
        check_machine(load_config())


@pytest.mark.parametrize("setting", [{"compile_model": True}, {"activation_memory_budget": 0.5}], ids=str)
def test_tensor_parallelism_with_compilation_is_refused_at_start(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} does not work with tensor_parallel_degree"):
        load_config(None, {"num_learners_per_node": 2, "tensor_parallel_degree": 2, **setting})


@pytest.mark.parametrize(
    ("settings", "is_compiled", "cache_tokens"),
    [
        ({}, True, None),
        ({"num_learners_per_node": 2, "tensor_parallel_degree": 2}, False, None),
        ({"kv_cache_gib": 1, "compile_model": False}, False, 2**30 // (2 * 2 * 2 * 8 * 2)),
    ],
)
def test_a_gpus_defaults(base_settings, monkeypatch, settings, is_compiled, cache_tokens):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    plan = make_plan(load_config(None, {**base_settings, **settings}))
    assert (plan.config.learner.compile_model, plan.kv_cache_tokens) == (is_compiled, cache_tokens)


@pytest.mark.parametrize(("free_mib", "running"), [(0, range(1, 2)), (0.7, range(4, 8)), (2, range(16, 17))])
def test_the_embedded_engine_runs_as_many_samples_as_free_memory_holds(
    tiny_model, monkeypatch, caplog, free_mib, running
):
    """A sample's keys and values take 25 KiB, and 0.5 MiB are set aside for logits."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free_mib * 2**20), 2**40))
    source = open_model(ModelSettings(str(tiny_model())))
    model, passes = load_model(source, CPU, torch.float32), rows_while_sampling(monkeypatch)
    requests = [DecodeRequest([3, 4], seed) for seed in range(16)]
    Decoder(model, source.tokenizer, None).submit(requests, Sampling(100, stop_ids=tuple(range(32))))
    counts = [rows for decodes, rows in passes if decodes]
    assert max(counts) in running and all(request.result.done() for request in requests)
    assert ("sampling is slow" in caplog.text) == (max(counts) < 8)


def test_opening_an_nccl_group_sets_its_variables_for_that_time_and_loses_no_other(monkeypatch):
    class Group:
        Options = type("Options", (), {})

        def __init__(self, *_):
            # NCCL reads them in C, as a child process does.
            seen.append(
                subprocess.check_output("echo $TORCH_NCCL_BLOCKING_WAIT $TORCH_NCCL_ASYNC_ERROR_HANDLING", shell=True)
            )
            monkeypatch.setenv("SET_BY_ANOTHER_THREAD", "1")

    seen = []
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "0")
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setattr(TransferGroup, "_connect", lambda self: None)
    before = dict(os.environ)
    TransferGroup(None, 0, 2, torch.device("cuda"), 1)
    assert seen == [b"1 0\n"] and dict(os.environ) == before | {"SET_BY_ANOTHER_THREAD": "1"}


@pytest.mark.parametrize(
    ("hidden_size", "gpu_gib", "given", "doublings"),
    [(1024, 80, None, 2), (1024, 3, None, 1), (1024, 1, None, 0), (8192, 80, None, 0), (1024, 80, 4096, 0)],
)
def test_a_small_model_gets_longer_rows_where_they_fit(
    base_settings, tmp_path, monkeypatch, hidden_size, gpu_gib, given, doublings
):
    folder = shutil.copytree(base_settings["model_name_or_path"], tmp_path / "model")
    shape = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "head_dim": 128}
    tiny.make_config("llama", **shape).save_pretrained(folder)
    config = load_config(None, {**base_settings, "model_name_or_path": folder, "pack_length": given})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    usual = make_plan(config).row_tokens
    monkeypatch.setattr("open_rl.run.planning.gpu_memory", lambda: gpu_gib * 2**30)
    assert 4096 <= usual < 4200 and make_plan(config).row_tokens == usual * 2**doublings
