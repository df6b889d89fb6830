"""Two learners with pictures, against transformers."""

import json

import pytest
import torch

from tests import seeing, tiny
from tests.support import assert_same_gradient, run_ranks, same_weights, traces_of

pytestmark = pytest.mark.slow
TOWER = {"train_vision_tower": True}
CASES = {
    "fsdp": ("idefics3", {}),
    "fsdp with a trained tower": ("qwen3_5", {**TOWER, "pack_length": 16}),
    "a rank without a picture": ("idefics3", {**TOWER, "num_unique_prompts_rollout": 1, "pack_length": 500}),
    "sequence parallelism": ("gemma3", {**TOWER, "sequence_parallel_size": 2}),
    "tensor parallelism": ("gemma3", {**TOWER, "tensor_parallel_degree": 2}),
}


@pytest.fixture(scope="module")
def runs(base_settings, vision_model, rows, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    common = {**base_settings, "dataset_mixer_list": [rows[0]], "num_unique_prompts_rollout": 4, "response_length": 6}
    common |= {"num_training_steps": 2, "save_freq": 1, "learning_rate": 1e-3, "reward_workers": 0}
    cases = {name: common | own | {"model_name_or_path": vision_model(family)} for name, (family, own) in CASES.items()}
    cases["one step"] = cases["fsdp with a trained tower"] | {"num_training_steps": 1}
    cases["resumed"] = dict(cases["fsdp with a trained tower"])
    cases["episodes"] = cases["fsdp"] | {"environment_factory": f"{seeing.CODE}:Slides", "reward_fn": []}
    cases["episodes"] |= {"dataset_mixer_list": [tiny.write_rows(root / "rows.jsonl", [{"prompt": "go"}] * 2)]}
    cases["episodes"] |= {"response_length": 400, "per_turn_max_tokens": 4, "num_unique_prompts_rollout": 2}
    cases = {name: settings | {"output_dir": root / name} for name, settings in cases.items()}
    cases["resumed"]["output_dir"] = root / "one step"
    (root / "cases.json").write_text(json.dumps(list(cases.values()), default=str))
    run_ranks(2, "tests.cluster.ranks", root / "cases.json")
    return {name: settings["output_dir"] for name, settings in cases.items()}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_one_process_gradient(runs, vision_model, rows, name):
    family, settings = CASES[name]
    gradients = torch.load(runs[name] / "notes.pt")["gradients"]
    for step, weights in enumerate([vision_model(family), runs[name] / "hf_steps" / "step1"], 1):
        model, samples = seeing.load_reference(weights), traces_of(runs[name], step)
        expected = seeing.policy_gradient(model, samples, rows[1], "train_vision_tower" in settings)
        assert_same_gradient(gradients[step], expected, 2e-5)


def test_an_episodes_pictures_reach_the_other_rank(runs, vision_model):
    expected = seeing.check_episodes(seeing.load_reference(vision_model()), traces_of(runs["episodes"], 1))
    assert_same_gradient(torch.load(runs["episodes"] / "notes.pt")["gradients"][1], expected)


def test_two_ranks_resume_a_trained_tower_exactly(runs):
    assert same_weights(runs["resumed"] / "hf", runs["fsdp with a trained tower"] / "hf")
