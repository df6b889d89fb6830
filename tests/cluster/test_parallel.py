"""Several learners under a user's own torchrun, against transformers on one sequence at a time."""

import json
import zlib

import pytest
import torch

import open_rl
from tests import talker, tiny
from tests.critic_reference import PPO, assert_critic_matches, save_critic
from tests.learner.test_muon import MUON, assert_is_torchs_muon
from tests.lora_reference import EVERY_LAYER, largest_gap, load_peft, peft_policy_gradient, save_peft_adapter
from tests.support import (
    Gradients,
    assert_same_gradient,
    load_reference,
    metrics_of,
    plain_gradient,
    plain_logprobs,
    relative_error,
    run_ranks,
    same_weights,
    traces_of,
    weights_of,
)

pytestmark = pytest.mark.slow

STRATEGIES = {
    "fsdp": ({}, {"mesh": {"dp": 2}, "share": 0.5}),
    "hsdp": ({"fsdp_num_replicas": 2}, {"mesh": {"dp_replicate": 2, "dp_shard": 1}, "share": 1.0}),
    "tp": ({"tensor_parallel_degree": 2}, {"mesh": {"dp": 1, "tp": 2}, "share": 0.5}),
    "sp": ({"sequence_parallel_size": 2}, {"mesh": {"dp": 2}, "share": 0.5}),
}
# One prompt leaves the second rank nothing to sample, and two samples of one token nothing to train on.
IDLE = {"num_unique_prompts_rollout": 1, "num_samples_per_prompt_rollout": 2, "response_length": 1}
TWO_STEPS = {"num_training_steps": 2, "save_freq": 1, "learning_rate": 1e-3, "max_grad_norm": 0.05}
WHOLE_VOCABULARY = {"vllm_top_p": 0.8, "score_centering": 4, "beta": 0.1, "pack_length": 40}
WHOLE_VOCABULARY |= {"teacher_context_key": "answer", "teacher_model_kind": "ema", "distillation_topk": 5}
CASES = {
    "fsdp": ("fsdp", "llama", {"pack_length": 40}),
    "fsdp untied and checkpointed": ("fsdp", "olmo3", {"gradient_checkpointing": True}),
    "fsdp with an idle rank": ("fsdp", "llama", IDLE),
    "hsdp": ("hsdp", "qwen2", {"pack_length": 40}),
    "hsdp with an idle rank": ("hsdp", "llama", IDLE),
    "tp": ("tp", "llama", {"pack_length": 40}),
    "tp with an idle sampler": ("tp", "llama", IDLE),
    "tp with biases": ("tp", "qwen2", {}),
    "tp with head norms": ("tp", "gemma3_text", {}),
    "tp with wide norms": ("tp", "olmo2", {}),
    "sp": ("sp", "llama", {"pack_length": 40}),
    "sp with windows, checkpointed": ("sp", "olmo3", {"gradient_checkpointing": True, "record_entropy": True}),
    "sp with a stretch that predicts nothing": ("sp", "qwen2", IDLE),
    "sp with one key-value head": ("sp", (4, 1), {}),
    "sp with heads that do not divide": ("sp", (9, 3), {}),
    "qwen3_5_moe": ("fsdp", "qwen3_5_moe", {"pack_length": 40}),
    "experts and recurrence with an idle rank": (
        "fsdp",
        "qwen3_5_moe_text",
        {**IDLE, "gradient_checkpointing": True, "seed": 3},
    ),
    "experts with sp": ("sp", "qwen3_moe", {}),
}


@pytest.fixture(scope="module")
def runs(base_settings, tiny_model, talker_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    common = {**base_settings, **TWO_STEPS}

    def model(family):
        if isinstance(family, str):
            return tiny_model(family)
        heads = dict(zip(("num_attention_heads", "num_key_value_heads"), family, strict=True))
        return tiny.save_model(root / f"heads{family[0]}", hidden_size=36, head_dim=8, **heads)

    cases = {
        name: {**common, **STRATEGIES[strategy][0], **settings, "model_name_or_path": model(family)}
        for name, (strategy, family, settings) in CASES.items()
    }
    critic = {**common, **PPO, "critic_name_or_path": save_critic(root / "critic"), "pack_length": 40}
    cases |= {f"critic with {strategy}": {**critic, **settings} for strategy, (settings, _) in STRATEGIES.items()}
    cases["reference"] = {
        **common,
        "beta": 0.5,
        "ref_policy_update_freq": 1,
        "num_mini_batches": 2,
        "loss_denominator": "sequence",
    }
    for strategy, (settings, _) in STRATEGIES.items():
        cases[f"muon with {strategy}"] = {**common, **settings, **MUON, "model_name_or_path": tiny_model("olmo2")}
        cases[f"whole vocabulary with {strategy}"] = {**common, **settings, **WHOLE_VOCABULARY}
    cases["whole vocabulary with an idle rank"] = {**common, **IDLE, **WHOLE_VOCABULARY}
    cases["muon with experts"] = {**common, **MUON, "model_name_or_path": tiny_model("qwen3_5_moe_text")}
    cases["muon for a step"] = {**cases["muon with fsdp"], "num_training_steps": 1}
    cases["muon resumed"] = dict(cases["muon with fsdp"])
    cases["read on one"] = {**common, "reading_ranks": [1]}
    cases["read and edited on both"] = {**common, "reading_ranks": [0, 1], "num_training_steps": 1}
    cases["steered"] = {**common, "rescoring": True}
    cases["steered for a step"] = {**cases["steered"], "num_training_steps": 1}
    cases["steered and resumed"] = dict(cases["steered"])
    cases["taught"] = {**common, "teacher_name_or_path": tiny_model("olmo3"), "num_training_steps": 1}
    for kind in ("tools", "rewritten"):
        cases[kind] = {**common, "model_name_or_path": talker_model, **talker.COMMON, **talker.KINDS[kind]}
    adapter = save_peft_adapter(tiny_model("qwen2"), root / "peft", target_modules=EVERY_LAYER)
    lora = {**common, "model_name_or_path": adapter, "use_peft": True, "pack_length": 40, "checkpoint_state_freq": 1}
    cases |= {f"lora with {strategy}": {**lora, **settings} for strategy, (settings, _) in STRATEGIES.items()}
    cases["lora with fsdp"] |= {"gradient_checkpointing": True}
    cases["lora in bfloat16"] = {**lora, "model_dtype": "bfloat16", "beta": 0.1}
    wrapped = {**common, "model_name_or_path": tiny_model("qwen3_5_moe_text")}
    cases["wrapped with lora"] = {**wrapped, "use_peft": True, "checkpoint_state_freq": 1}
    cases["wrapped in bfloat16"] = {**wrapped, "model_dtype": "bfloat16", "beta": 0.1}
    cases["bfloat16"] = {**common, "model_dtype": "bfloat16", "gradient_checkpointing": True}
    cases["from one rank"] = {**common, "num_training_steps": 3}
    open_rl.fit(**common, output_dir=root / "from one rank")
    cases = {name: {**settings, "output_dir": root / name} for name, settings in cases.items()}
    cases["steered and resumed"]["output_dir"] = root / "steered for a step"
    cases["muon resumed"]["output_dir"] = root / "muon for a step"
    cases["taught"]["model_name_or_path"] = root / "steered" / "checkpoints" / "step2"
    (root / "cases.json").write_text(json.dumps(list(cases.values()), default=str))
    run_ranks(2, "tests.cluster.ranks", root / "cases.json")
    return cases


def assert_steps_match_transformers(settings):
    """Returns the run's notes."""
    folder = settings["output_dir"]
    notes = torch.load(folder / "notes.pt")
    for row, weights in zip(
        metrics_of(folder), [settings["model_name_or_path"], folder / "hf_steps" / "step1"], strict=True
    ):
        model, samples = load_reference(weights), traces_of(folder, row["step"])
        expected = plain_gradient(model, samples)
        assert_same_gradient(notes["gradients"][row["step"]], expected)
        assert row["optim/grad_norm"] == pytest.approx(
            torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4
        )
        assert row["sampler/logprob_diff_max"] < 1e-4
    return notes


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_one_process_gradient(runs, name):
    notes = assert_steps_match_transformers(runs[name])
    assert notes["layout"] == STRATEGIES[CASES[name][0]][1]
    if "idle rank" in name:
        assert set(notes["rows"][1]) == {1}


@pytest.mark.long
def test_every_family_on_transformers_modules_gives_it_too(base_settings, tiny_model, tmp_path):
    common = {**base_settings, **TWO_STEPS, "pack_length": 40}
    cases = [
        {**common, "model_name_or_path": tiny_model(family), "output_dir": tmp_path / family}
        for family in [*tiny.WRAPPED, *tiny.MULTIMODAL]
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    run_ranks(2, "tests.cluster.ranks", tmp_path / "cases.json")
    for settings in cases:
        assert assert_steps_match_transformers(settings)["layout"] == STRATEGIES["fsdp"][1]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_critic_on_two_ranks_matches_transformers(runs, strategy):
    settings = runs[f"critic with {strategy}"]
    notes = torch.load(settings["output_dir"] / "notes.pt")
    assert notes["layout"] == STRATEGIES[strategy][1] and notes["critic layout"]
    assert_critic_matches(
        settings["critic_name_or_path"], traces_of(settings["output_dir"], 1), notes["values"], notes["gradients"][1]
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lora_on_two_ranks_matches_peft(runs, tiny_model, strategy):
    settings = runs[f"lora with {strategy}"]
    folder = settings["output_dir"]
    notes = torch.load(folder / "notes.pt")
    assert notes["layout"] == STRATEGIES[strategy][1]
    for step, adapter in enumerate([settings["model_name_or_path"], folder / "checkpoints" / "step1" / "adapter"], 1):
        model, samples = load_peft(tiny_model("qwen2"), adapter), traces_of(folder, step)
        assert largest_gap(model, samples) < 1e-4
        assert_same_gradient(notes["gradients"][step], peft_policy_gradient(model, samples))


def test_lora_on_a_sharded_bfloat16_base_stays_near_peft(runs, tiny_model):
    settings = runs["lora in bfloat16"]
    found = torch.load(settings["output_dir"] / "notes.pt")["gradients"][1]
    model = load_peft(tiny_model("qwen2"), settings["model_name_or_path"])
    expected = peft_policy_gradient(model, traces_of(settings["output_dir"], 1))
    assert 1e-4 < max(relative_error(found[name], expected[name]) for name in expected) < 0.05


def test_lora_on_a_sharded_hybrid_with_experts_matches_peft(runs):
    folder = runs["wrapped with lora"]["output_dir"]
    model = load_peft(runs["wrapped with lora"]["model_name_or_path"], folder / "checkpoints" / "step1" / "adapter")
    expected = peft_policy_gradient(model, traces_of(folder, 2))
    assert_same_gradient(torch.load(folder / "notes.pt")["gradients"][2], expected)


def test_the_reference_is_sharded_like_the_policy(runs):
    assert torch.load(runs["reference"]["output_dir"] / "notes.pt")["reference layout"]


def by_rank(settings):
    return torch.load(settings["output_dir"] / "notes.pt")["by rank"]


def test_the_first_rank_alone_scores_and_holds_the_batch(runs):
    assert [(rank["scorers"], rank["fetches"]) for rank in by_rank(runs["fsdp"])] == [(1, 0), (0, 0)]


def test_a_callback_on_any_rank_can_read_the_samples_for_one_copy_a_step(runs):
    folder, (first, second) = runs["read on one"]["output_dir"], by_rank(runs["read on one"])
    traced = traces_of(folder, 1) + traces_of(folder, 2)
    assert second["seen"] == [
        [s["prompt_tokens"], s["completion_tokens"], s["completion"], s["reward"]] for s in traced
    ]
    assert (first["fetches"], second["fetches"]) == (0, 2)


def test_edits_of_advantages_and_masks_act_once_and_every_rank_finds_the_unedited_batch(runs):
    settings = runs["read and edited on both"]
    first, second = by_rank(settings)
    assert first["seen"] == second["seen"] != []
    plain, edited = traces_of(runs["read on one"]["output_dir"], 1), traces_of(settings["output_dir"], 1)
    assert [s["advantage"] for s in edited] == pytest.approx([3 * s["advantage"] for s in plain])
    first_tokens = [{**sample, "completion_tokens": sample["completion_tokens"][:1]} for sample in edited]
    expected = plain_gradient(load_reference(settings["model_name_or_path"]), first_tokens)
    assert_same_gradient(torch.load(settings["output_dir"] / "notes.pt")["gradients"][1], expected)


def test_steering_acts_on_two_ranks_and_resumes_exactly(runs):
    folder = runs["steered"]["output_dir"]
    assert_steps_match_transformers(runs["steered"])
    samples = traces_of(folder, 1) + traces_of(folder, 2)
    assert all(s["reward"] == s["completion_tokens"][0] / 64 and s["row"] >= 4 for s in samples)
    assert {s["temperature"] for s in samples} == {0.7} and max(len(s["logprobs"]) for s in samples) == 5
    first, second = by_rank(runs["steered"])
    assert first["rescored"] == second["rescored"] and len(first["rescored"]) == 48
    assert same_weights(runs["steered and resumed"]["output_dir"] / "hf", folder / "hf")


def test_a_sharded_teacher_teaches_a_model_that_is_read_from_a_checkpoint(runs):
    folder = runs["taught"]["output_dir"]
    notes = torch.load(folder / "notes.pt")
    model, teacher = map(load_reference, [runs["steered"]["output_dir"] / "hf", runs["taught"]["teacher_name_or_path"]])
    samples = traces_of(folder, 1)
    for sample in samples:
        baseline = sum(other["reward"] for other in samples if other["group"] == sample["group"]) / 4
        theirs = plain_logprobs(teacher, sample["prompt_tokens"], sample["completion_tokens"]).detach()
        sample["advantage"] = sample["reward"] - baseline + theirs - torch.tensor(sample["logprobs"])
    assert_same_gradient(notes["gradients"][1], plain_gradient(model, samples))
    assert notes["teacher layout"]


@pytest.mark.parametrize("kind", ["tools", "rewritten"])
def test_episodes_on_two_ranks_match_transformers_turn_by_turn(runs, talker_model, kind):
    folder = runs[kind]["output_dir"]
    samples = traces_of(folder, 1)
    expected = talker.gradient_by_turn(load_reference(talker_model), samples)
    assert_same_gradient(torch.load(folder / "notes.pt")["gradients"][1], expected)
    assert any(map(talker.count_forks, samples)) == (kind == "rewritten")


def test_sequence_parallel_ranks_hold_half_of_each_row(runs):
    folder = runs["sp with one key-value head"]["output_dir"]
    first, second = torch.load(folder / "notes.pt")["rows"]
    assert first == second == [(row["batch/packed_tokens"] + 1) // 2 for row in metrics_of(folder)]


def test_each_rank_checksums_its_own_files(runs):
    checkpoint = runs["fsdp"]["output_dir"] / "checkpoints" / "step2"
    files = {str(path.relative_to(checkpoint)): zlib.crc32(path.read_bytes()) for path in checkpoint.glob("*/*")}
    assert json.loads((checkpoint / "checksums.json").read_text()) == files
    first, second = (rank["checksummed"] for rank in by_rank(runs["fsdp"]))
    assert len(first + second) == len(files) and len(second) > 1
    assert all(name.startswith(("__1_", "rank1")) for name in second)


def test_each_rank_reads_a_share_of_the_checkpoint_at_a_resume(runs):
    settings = runs["steered and resumed"]
    listed = json.loads((settings["output_dir"] / "checkpoints" / "step1" / "checksums.json").read_text())
    first, second = (rank["verified"] for rank in by_rank(settings))
    assert sorted(first + second) == sorted(listed) and abs(len(first) - len(second)) <= 1


def test_rows_are_balanced_over_the_ranks(runs):
    first, second = torch.load(runs["fsdp untied and checkpointed"]["output_dir"] / "notes.pt")["rows"]
    assert len(first) == len(second) == 2 and all(abs(a - b) < 0.25 * a for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(("name", "gap"), [("bfloat16", "max"), ("wrapped in bfloat16", "mean")])
def test_bfloat16_under_fsdp_keeps_float32_weights(runs, name, gap):
    """Rounding sends a few tokens to other experts, so there the largest gap says little."""
    folder = runs[name]["output_dir"]
    last = metrics_of(folder)[-1]
    assert last["optim/grad_norm"] > 0 and last[f"sampler/logprob_diff_{gap}"] < 0.1
    assert all(not torch.equal(value, value.bfloat16().float()) for value in weights_of(folder / "hf").values())


def test_bfloat16_under_fsdp_gives_nearly_the_float32_gradient(runs):
    folder = runs["bfloat16"]["output_dir"]
    found = torch.load(folder / "notes.pt")["gradients"][1]
    expected = plain_gradient(load_reference(runs["bfloat16"]["model_name_or_path"]), traces_of(folder, 1))
    assert 1e-4 < max(relative_error(found[name], expected[name]) for name in expected) < 0.05


@pytest.mark.long
def test_four_ranks_on_2_x_2_meshes_give_the_one_process_gradient(base_settings, tiny_model, tmp_path):
    meshes = [
        ("llama", {"fsdp_num_replicas": 2}, {"dp_replicate": 2, "dp_shard": 2}),
        ("qwen3", {"tensor_parallel_degree": 2, "gradient_checkpointing": True}, {"dp": 2, "tp": 2}),
        ("olmo2", {"tensor_parallel_degree": 2, "fsdp_num_replicas": 2}, {"dp_replicate": 2, "dp_shard": 1, "tp": 2}),
        ("qwen2", {"sequence_parallel_size": 2}, {"dp": 4}),
        ("olmo3", {"sequence_parallel_size": 2, "tensor_parallel_degree": 2}, {"dp": 2, "tp": 2}),
        ("gemma3_text", {"sequence_parallel_size": 4, "fsdp_num_replicas": 2}, {"dp_replicate": 2, "dp_shard": 2}),
    ]
    common = {**base_settings, "num_training_steps": 2, "save_freq": 1, "pack_length": 40, "learning_rate": 1e-3}
    cases = [
        {**common, **settings, "model_name_or_path": tiny_model(family), "output_dir": tmp_path / family}
        for family, settings, _ in meshes
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    run_ranks(4, "tests.cluster.ranks", tmp_path / "cases.json")
    for case, (_, _, mesh) in zip(cases, meshes, strict=True):
        notes = assert_steps_match_transformers(case)
        assert notes["layout"]["mesh"] == mesh and len(notes["rows"][0]) > 2


@pytest.mark.parametrize("name", ["from one rank", "fsdp", "tp", "reference", "critic with fsdp", "qwen3_5_moe"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(runs, name, tmp_path):
    settings = {**runs[name], "num_training_steps": 3, "tensor_parallel_degree": 1}
    resumed = settings["output_dir"]
    if name != "from one rank":  # Two ranks have taken that one's third step already.
        open_rl.fit(**settings)
    unbroken = open_rl.fit(**{**settings, "output_dir": tmp_path})
    assert [s["completion_tokens"] for s in traces_of(resumed, 3)] == [
        s["completion_tokens"] for s in traces_of(tmp_path, 3)
    ]
    torch.testing.assert_close(weights_of(resumed / "hf"), weights_of(unbroken.model_dir), atol=3e-5, rtol=0)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "experts"])
def test_muon_on_shards_is_muon_on_whole_matrices(runs, strategy):
    settings = runs[f"muon with {strategy}"]
    gradients = torch.load(settings["output_dir"] / "notes.pt")["gradients"]
    assert_is_torchs_muon(settings["model_name_or_path"], gradients.values(), settings["output_dir"] / "hf")


def test_muon_resumes_exactly_on_two_ranks(runs):
    assert same_weights(runs["muon resumed"]["output_dir"] / "hf", runs["muon with fsdp"]["output_dir"] / "hf")


@pytest.mark.parametrize("strategy", [*STRATEGIES, "an idle rank"])
def test_masks_centering_and_a_teachers_tokens_give_the_one_process_gradient(runs, fit, strategy):
    settings = runs[f"whole vocabulary with {strategy}"]
    alone = Gradients()
    fit(**TWO_STEPS, **WHOLE_VOCABULARY, **(IDLE if strategy == "an idle rank" else {}), callbacks={"g": alone})
    gradients = torch.load(settings["output_dir"] / "notes.pt")["gradients"]
    assert_same_gradient(gradients[1], alone[1])
    assert_same_gradient(gradients[2], alone[2], 1e-4)  # Adam magnifies the rounding of the first.


def test_a_rank_that_fails_alone_ends_the_job(base_settings, tmp_path):
    settings = {**base_settings, "output_dir": tmp_path / "run", "reward_workers": 0}
    (tmp_path / "settings.json").write_text(json.dumps(settings, default=str))
    with pytest.raises(AssertionError, match="Only this rank fails"):
        run_ranks(2, "tests.cluster.failing_rank", tmp_path / "settings.json", seconds=240)
