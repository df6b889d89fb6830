"""Parallelism and the weight transfer, through NCCL."""

import json

import pytest
import torch

from tests.gpu.checks import assert_close_gradient, save_model
from tests.support import load_reference, metrics_of, plain_gradient, run_ranks, traces_of

pytestmark = pytest.mark.gpu

HEADER = "add the two numbers " * 5
CASES = {
    "FSDP": {},
    "HSDP": {"fsdp_num_replicas": 2},
    "sequence-parallel": {"sequence_parallel_size": 2},
    "tensor-parallel": {"tensor_parallel_degree": 2},
}


@pytest.fixture(scope="module")
def folder(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_learners")
    model = save_model(folder / "model", "qwen3", num_key_value_heads=2)
    common = {**base_settings, "model_name_or_path": model, "num_training_steps": 2, "kv_cache_gib": 1}
    (folder / "header.txt").write_text(HEADER)
    common |= {"system_prompt_override_file": folder / "header.txt", "pack_length": 1}  # A row for each answer.
    cases = [{**common, **own, "output_dir": folder / name} for name, own in CASES.items()]
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    run_ranks(2, "tests.gpu.two_learners", folder / "cases.json")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_learners_get_transformers_gradient(folder, name):
    expected = plain_gradient(load_reference(folder / "model"), traces_of(folder / name, 1))
    assert_close_gradient(torch.load(folder / name / "gradient.pt"), expected)
    step = next(row for row in metrics_of(folder / name) if "batch/packed_tokens" in row)
    assert step["batch/packed_tokens"] < 2 * len(HEADER) + 12 * 30  # Once a learner, not once a row.


def test_a_transfer_group_delivers_its_bucket(folder):
    assert torch.equal(torch.load(folder / "received.pt"), torch.arange(2**20))


def test_every_group_outlasts_a_long_export(folder):
    hours = json.loads((folder / "hours.json").read_text())
    assert len(hours) > 4 and set(hours) == {3}
