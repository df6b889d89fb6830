"""Expert parallelism, against transformers on one sequence at a time."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.learner.test_muon import MUON
from tests.lora_reference import save_peft_adapter
from tests.support import (
    as_flags,
    assert_same_gradient,
    load_reference,
    metrics_of,
    plain_gradient,
    run_ranks,
    same_weights,
    traces_of,
    weights_of,
)

FAMILIES = ["qwen3_moe", "olmoe", "qwen3_5_moe_text"]
IDLE = {"num_unique_prompts_rollout": 1, "num_samples_per_prompt_rollout": 2, "response_length": 1, "seed": 3}
COMMON = {"num_training_steps": 2, "checkpoint_state_freq": 1, "learning_rate": 1e-3, "pack_length": 40}
COMMON |= {"reward_workers": 0, "expert_parallel_degree": 2}


def train(ranks, cases, root):
    cases = [{"output_dir": root / name, **settings} for name, settings in cases.items()]
    (root / "cases.json").write_text(json.dumps(cases, default=str))
    run_ranks(ranks, "tests.cluster.ranks", root / "cases.json")


def with_equal_routers(model, folder):
    """Every token then takes the same expert, so one rank's get none."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights |= {name: value * 0 for name, value in weights.items() if name.endswith("mlp.gate.weight")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def on_two(base_settings, tiny_model, root):
    common = {**base_settings, **COMMON, "model_name_or_path": tiny_model("qwen3_moe")}
    cases = {family: {**common, "model_name_or_path": tiny_model(family)} for family in FAMILIES}
    lopsided = with_equal_routers(tiny.save_model(root / "one each", "olmoe", num_experts_per_tok=1), root / "equal")
    cases["no token for a rank"] = {**common, "model_name_or_path": lopsided}
    cases["an idle rank"] = {**cases["qwen3_5_moe_text"], **IDLE, "gradient_checkpointing": True}
    cases["split rows"] = {**common, "sequence_parallel_size": 2, "beta": 0.1, "ref_policy_update_freq": 1}
    cases["replayed"] = {**common, "router_replay": True, "gradient_checkpointing": True, "sequence_parallel_size": 2}
    adapter = save_peft_adapter(tiny_model("qwen3_moe"), root / "peft", target_modules=["q_proj", "v_proj"])
    cases["lora"] = {**common, "model_name_or_path": adapter, "use_peft": True}
    cases["bfloat16"] = {**common, "model_dtype": "bfloat16"}
    cases["muon"] = {**common, **MUON}
    cases["muon undivided"] = {**cases["muon"], "expert_parallel_degree": 1}
    for name, degree in (("resumed", 2), ("resumed undivided", 1)):
        cases[f"{name}, first step"] = {**common, "num_training_steps": 1, "output_dir": root / name}
        cases[name] = {**common, "expert_parallel_degree": degree}
    train(2, cases, root)
    return cases


def notes_of(folder):
    return torch.load(folder / "notes.pt", weights_only=False)


def assert_first_gradient(folder, model):
    expected = plain_gradient(load_reference(model), traces_of(folder, 1))
    assert_same_gradient(notes_of(folder)["gradients"][1], expected)
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    assert metrics_of(folder)[0]["optim/grad_norm"] == pytest.approx(norm, rel=1e-4)


def assert_close_weights(first, second):
    torch.testing.assert_close(weights_of(first / "hf"), weights_of(second / "hf"), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "no token for a rank", "an idle rank", "split rows", "replayed"])
def test_two_ranks_give_the_gradient_of_one_process(on_two, root, name):
    assert_first_gradient(root / name, on_two[name]["model_name_or_path"])
    notes = notes_of(root / name)
    assert set(notes["stored experts"]) == {(2, 0.5)} and notes["gathered experts"][0] == 2


@pytest.mark.slow
def test_the_lopsided_model_does_leave_a_rank_without_tokens(on_two, root):
    assert metrics_of(root / "no token for a rank")[0]["experts/idle_share"] == 0.75


@pytest.mark.slow
def test_an_adapter_muon_and_bfloat16(on_two, root, tiny_model):
    assert_close_weights(root / "muon", root / "muon undivided")
    first = metrics_of(root / "bfloat16")[0]
    assert first["sampler/logprob_diff_mean"] < 0.02 and "experts/rerouted_share" in first
    assert metrics_of(root / "lora")[0]["sampler/logprob_diff_max"] < 1e-4


@pytest.mark.slow
def test_a_checkpoint_resumes_exactly_and_also_under_another_degree(on_two, root):
    assert same_weights(root / "resumed" / "hf", root / "qwen3_moe" / "hf")
    assert_close_weights(root / "resumed undivided", root / "qwen3_moe")


@pytest.mark.long
def test_four_ranks(on_two, root, tmp_path):
    common = on_two["qwen3_moe"]
    cases = {family: {**on_two[family], "expert_parallel_degree": 4} for family in FAMILIES}
    cases["sharded"] = common
    cases["replicated"] = {**common, "fsdp_num_replicas": 2}
    first = {"resume_from_checkpoint": root / "qwen3_moe" / "checkpoints" / "step1"}
    cases["from two"] = {**common, **first, "expert_parallel_degree": 4}
    cases["from four"] = {**common, "resume_from_checkpoint": tmp_path / "qwen3_moe" / "checkpoints" / "step1"}
    train(4, cases, tmp_path)
    shares = dict.fromkeys(FAMILIES, (1, 0.25)) | {"sharded": (2, 0.25), "replicated": (2, 0.5)}
    for name, share in shares.items():
        assert_first_gradient(tmp_path / name, cases[name]["model_name_or_path"])
        notes = notes_of(tmp_path / name)
        assert set(notes["stored experts"]) == {share} and notes["gathered experts"][0] == share[0]
    for name in ("from two", "from four"):
        assert_close_weights(tmp_path / name, root / "qwen3_moe")


@pytest.mark.parametrize(
    ("family", "learners", "degree", "message"),
    [
        ("llama", 2, 2, "only for the families"),
        ("olmoe", 2, 4, "must divide the 2 learners"),
        ("olmoe", 3, 3, "must divide the 4 experts"),
        ("qwen3_moe", 6, 2, "sharded over 3 learners"),
    ],
)
def test_a_degree_that_does_not_fit_is_refused(cli, base_settings, tiny_model, family, learners, degree, message):
    settings = {**base_settings, "model_name_or_path": tiny_model(family), "num_learners_per_node": learners}
    status, _, errors = cli("check", *as_flags(settings), "--gpus", 8, "--expert_parallel_degree", degree)
    assert status == 2 and message in errors
