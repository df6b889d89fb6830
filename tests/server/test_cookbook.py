"""tinker-cookbook's recipes, unmodified, against the server.

They fetch their tokenizer and data by fixed names, for which folders of those names stand in.
"""

import os
import subprocess
import sys
from statistics import fmean

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import tiny
from tests.served import serving
from tests.support import rows_of

pytestmark = pytest.mark.cookbook
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALIAS = "Qwen/Qwen3-4B-Instruct-2507"  # sl_loop and rl_loop take only names that the cookbook knows.
RENDERER = "qwen3_instruct"


def write_dataset(folder, config="default", **splits):
    folder.mkdir(parents=True)
    files = "".join(f"  - {{split: {split}, path: {split}.jsonl}}\n" for split in splits)
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n  data_files:\n{files}---\n")
    for split, rows in splits.items():
        tiny.write_rows(folder / f"{split}.jsonl", rows)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("cookbook")
    snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for seed, name in enumerate([ALIAS, "teacher"]):
        shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        tokenizer.save_pretrained(tiny.save_model(home / name, seed=seed, spread=0.1 + 0.2 * seed, **shape))

    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It."}]
    write_dataset(home / "HuggingFaceH4/no_robots", train=[{"messages": turns}] * 32)
    sums = [{"question": f"What is {n % 3} + 1?", "answer": f"#### {n % 3 + 1}"} for n in range(24)]
    write_dataset(home / "openai/gsm8k", "main", train=sums)
    write_dataset(home / "zwhe99/DeepMath-103K", train=sums)
    pair = {"chosen": "Human: Well? Assistant: Yes.", "rejected": "Human: Well? Assistant: No."}
    write_dataset(home / "Anthropic/hh-rlhf", train=[pair] * 16, test=[pair] * 1024)
    return home


@pytest.fixture(scope="module")
def tiny_server(home):
    names = {"served_model_name": ALIAS, "teacher_name_or_path": home / "teacher", "served_teacher_name": "teacher"}
    with serving(home / ALIAS, home / "tiny", **names) as served:
        yield served


@pytest.fixture(scope="module")
def smol_server(home):
    with serving(SMOL, home / "smol", {"OMP_NUM_THREADS": "2"}, served_model_name=ALIAS) as served:
        yield served


def run_recipe(recipe, served, home, **options):
    """Returns its rows of metrics."""
    log = home / "logs" / recipe
    options = {"model_name": ALIAS, "base_url": served.url, "log_path": log, **options}
    env = {"TINKER_BASE_URL": served.url, "HF_HUB_OFFLINE": "1", "TINKER_COOKBOOK_RUNS_DIR": str(home / "runs")}
    command = [sys.executable, "-m", f"tinker_cookbook.recipes.{recipe}", *(f"{k}={v}" for k, v in options.items())]
    done = subprocess.run(command, cwd=home, env=os.environ | env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr[-4000:]
    saved = served.folder_of(rows_of(log / "checkpoints.jsonl")[-1]["state_path"])
    adapter = load_file(saved / "adapter_model.safetensors")
    assert all(value.any() for value in adapter.values()), "nothing was trained"
    return rows_of(log / "metrics.jsonl")


def test_sl_loop_learns_and_resumes(tiny_server, home):
    options = {"batch_size": 4, "learning_rate": 0.01, "save_every": 2}
    run_recipe("sl_loop", tiny_server, home, max_steps=3, **options)
    checkpoints = home / "logs" / "sl_loop" / "checkpoints.jsonl"
    tiny.write_rows(checkpoints, rows_of(checkpoints)[:1])  # As if it had been killed before its final save.
    rows = run_recipe("sl_loop", tiny_server, home, **options)
    assert [row["step"] for row in rows] == [0, 1, 2, *range(2, 8)]
    assert (
        rows[2]["train_mean_nll"] == rows[3]["train_mean_nll"]
        and rows[-1]["train_mean_nll"] < rows[0]["train_mean_nll"] - 1
    )


def test_dpo_comes_to_prefer_the_chosen_answer(tiny_server, home):
    rows = run_recipe(
        "preference.dpo.train", tiny_server, home, renderer_name=RENDERER, batch_size=4, learning_rate=0.01
    )
    assert rows[0]["dpo_loss"] == pytest.approx(0.6931, abs=1e-3) and rows[-1]["dpo_loss"] < 0.6


def test_distillation_gets_the_teachers_logprobs(tiny_server, home):
    options = {"teacher_model": "teacher", "groups_per_batch": 8, "max_tokens": 8, "lora_rank": 8, "max_steps": 3}
    rows = run_recipe("distillation.on_policy_distillation", tiny_server, home, renderer_name=RENDERER, **options)
    assert len(rows) == 3 and all(row["teacher_kl"] > 0.5 for row in rows)
    assert all(abs(row["optim/kl_sample_train_v1"]) < 1e-4 for row in rows if "optim/kl_sample_train_v1" in row)


def test_rl_loop_trains_on_its_samples(smol_server, home):
    rows = run_recipe("rl_loop", smol_server, home, batch_size=8, group_size=8, max_tokens=24, max_steps=2)
    assert any(row.get("grad_norm", 0) > 0 for row in rows)


def test_math_rl_raises_the_reward(smol_server, home):
    options = {"model_name": SMOL, "renderer_name": RENDERER, "groups_per_batch": 16, "learning_rate": 1e-4}
    rows = run_recipe("math_rl.train", smol_server, home, max_steps=20, **options)
    rows = [row for row in rows if "env/all/reward/total" in row]
    rewards = [row["env/all/reward/total"] for row in rows]
    print("Correct:", " ".join(f"{row['env/all/correct']:.2f}" for row in rows))
    print("Rewards:", " ".join(f"{reward:.2f}" for reward in rewards))
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.1
