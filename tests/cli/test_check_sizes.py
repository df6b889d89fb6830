"""`open-rl check` sizes a job for GPUs that this machine does not have."""

import json
import re
import shutil

import pytest

from benchmarks import memory
from open_rl import InputError
from tests import tiny
from tests.support import Gradients, as_flags, assert_same_gradient, load_reference, plain_gradient, traces_of

LARGE = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
LARGE |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 100_000, "max_position_embeddings": 40_000}


@pytest.fixture
def sizes(cli, base_settings, tiny_model, tmp_path):
    """Returns the GiB of each part of the estimate for a 32B model, of which only the config exists."""
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | LARGE))
    settings = {**base_settings, "model_name_or_path": model, "output_dir": "/proc/not/here", "reward_workers": 0}
    settings |= {"response_length": 32768, "num_learners_per_node": [8] * 4, "gradient_checkpointing": True}

    def estimate(*flags):
        status, printed, errors = cli("check", *as_flags(settings), "--gpus", 8, *flags)
        assert status == 0, errors
        line = re.search("GiB a learner: (.*)", printed)[1]
        return {name.strip(", "): float(size) for name, size in re.findall(r"(\D+) ([\d.]+)", line)}

    return estimate


def test_activations_follow_the_longest_row_the_type_and_the_split(sizes):
    vllm = ["--num_nodes", 5, "--vllm_num_engines", 8]
    usual = sizes(*vllm)["activations"]
    assert sizes(*vllm, "--pack_length", 4096)["activations"] == usual
    assert sizes(*vllm, "--model_dtype", "float32")["activations"] == pytest.approx(2 * usual, rel=0.05)
    assert sizes(*vllm, "--sequence_parallel_size", 2)["activations"] == pytest.approx(usual / 2, rel=0.05)


def test_the_embedded_engine_needs_the_whole_model(sizes):
    assert sizes()["gathered model for sampling"] == pytest.approx(60, abs=1)


def test_the_estimate_is_near_the_tensors_that_a_learner_makes():
    estimate, peak = memory.compare("wide", "checkpointed", 256)
    assert estimate == pytest.approx(peak, rel=0.25)


def test_each_gpu_is_shown_and_idle_ones_are_warned_of(cli):
    flags = "--num_nodes 2 --num_learners_per_node 3 --vllm_num_engines 2 --vllm_tensor_parallel_size 2"
    status, printed, errors = cli("check", "--settings_only", "quickstart", "--gpus", 4, *flags.split())
    assert status == 0 and "1 of 8 GPUs would be idle" in printed + errors
    assert "Node 0     GPU 0: learner 0, GPU 1: learner 1, GPU 2: learner 2, GPU 3: idle" in printed
    assert "Node 1     GPU 0: engine 0, GPU 1: engine 0, GPU 2: engine 1, GPU 3: engine 1" in printed


def test_more_engines_than_gpus_are_refused(cli):
    flags = ["check", "quickstart", "--settings_only", "--num_nodes", 2, "--num_learners_per_node", 8]
    status, _, errors = cli(*flags, "--vllm_num_engines", 64, "--gpus", 8)
    assert status == 2 and "num_nodes 9" in errors
    assert "takes 72 GPUs" in "".join(cli(*flags, "--vllm_num_engines", 64)[1:])


def test_a_context_beyond_the_models_can_be_allowed(fit, tmp_path):
    model = tiny.save_model(tmp_path / "short", max_position_embeddings=8)
    with pytest.raises(InputError, match="max_position_embeddings"):
        fit(model_name_or_path=model)
    gradients = Gradients()
    result = fit(model_name_or_path=model, max_position_embeddings=99, num_training_steps=1, callbacks={"g": gradients})
    assert_same_gradient(gradients[1], plain_gradient(load_reference(model), traces_of(result.output_dir, 1)))
    assert json.loads((result.model_dir / "config.json").read_text())["max_position_embeddings"] == 99


def test_a_reward_model_has_its_gpu(cli):
    flags = [
        "check",
        "quickstart",
        "--settings_only",
        "--gpus",
        2,
        "--reward_model_path",
        "a/b",
        "--reward_model_device",
    ]
    assert "GPU 1: reward model" in cli(*flags, "cuda:1")[1] and cli(*flags, "cuda:2")[0] == 2


@pytest.fixture
def check_4b(cli, base_settings, tiny_model, tmp_path):
    """Returns the lines of `check` by their names, for the shipped recipe's batch on a model of Qwen3-4B's shape."""
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    shape |= {"vocab_size": 151_936, "tie_word_embeddings": True}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | LARGE | shape))
    settings = {**base_settings, "model_name_or_path": model, "output_dir": "/proc/not/here", "reward_workers": 0}
    settings |= {"response_length": 8192, "num_unique_prompts_rollout": 8, "num_samples_per_prompt_rollout": 16}

    def check(flags):
        status, printed, errors = cli("check", *as_flags(settings), "--pack_length", 10240, *flags.split())
        assert status == 0, errors
        return dict(re.findall(r"^(\w+) +(.*)", printed, re.M))

    return check


def test_the_proposed_split_follows_the_work_and_is_kept_once_it_is_taken(check_4b):
    job = "--gpus 8 --active_sampling --mean_response_length 3800"
    even = check_4b(f"{job} --num_learners_per_node 4 --vllm_num_engines 4 --async_steps 4")
    training, sampling = map(float, re.search(r"training (.*), sampling (.*)", even["Step"]).groups())
    # By hand: 128 answers, at 6 FLOP for each of 4.02e9 weights and 12 x 36 x 4096 for each of 2,850 keys.
    assert training == pytest.approx(128 * 3800 * (6 * 4.02e9 + 12 * 36 * 4096 * 2850) / (4 * 400e12), rel=0.02)
    # Each engine decodes 128 at once, with 144 KiB for each key, and 65% of what they sample is trained on.
    assert sampling == pytest.approx(3800 / 0.65 / 4 * (8.04e9 + 128 * 2850 * 144 * 1024) / 2.8e12, rel=0.02)
    assert even["Proposed"] == "--num_learners_per_node 2 --vllm_num_engines 6 --gradient_checkpointing true"
    assert "have room without" in even["Recompute"]

    from_embedded = check_4b(job)["Proposed"]
    assert from_embedded == f"{even['Proposed']} --async_steps 4"
    taken = check_4b(f"{job} {from_embedded}")
    assert taken["Proposed"] == "keep this split" and "need gradient_checkpointing" in taken["Recompute"]


def test_an_engine_that_is_wider_than_its_key_value_heads_reads_copies_of_the_cache(check_4b):
    job = "--gpus 16 --num_nodes 2 --num_learners_per_node 16 --mean_response_length 3800 --async_steps 1"
    step = check_4b(f"{job} --vllm_num_engines 1 --vllm_tensor_parallel_size 16")["Step"]
    # Two of the 16 GPUs hold each of the 8 heads. Each doubling of an engine costs 15%.
    by_hand = 3800 * (8.04e9 + 2 * 128 * 2850 * 144 * 1024) / (16 * 2.8e12) * 1.15**4
    assert float(step.rpartition(" ")[2]) == pytest.approx(by_hand, rel=0.02)


def test_the_proposal_follows_the_stated_rates(check_4b, cli):
    # Where multiplying bounds both sides, 65% of the tokens take three passes, and all take one to sample: 5.3 to 2.7.
    assert check_4b("--gpus 8 --training_tflops 40")["Proposed"].startswith("--num_learners_per_node 5 ")
    # With a tenth of the tokens trained, that is 1.8 to 6.2.
    few_signals = check_4b("--gpus 8 --training_tflops 40 --signal_share 0.1")
    assert few_signals["Proposed"].startswith("--num_learners_per_node 2 ")
    slow_memory = check_4b("--gpus 8 --training_tflops 40 --sampling_tb_per_second 0.1")
    assert int(slow_memory["Proposed"].split()[1]) < 5
    assert "no split has room" in check_4b("--gpus 2 --gpu_gib 24")["Proposed"]
    assert "no effect without --gpus" in cli("check", "quickstart", "--gpu_gib", 24)[2]
