import json
import shutil
import subprocess
import sys

import pytest

from open_rl.cli import COMMANDS
from open_rl.cli.train import summary
from open_rl.files import write_jsonl
from open_rl.stored.folder import RunFolder
from tests.support import as_flags, metrics_of, rows_of, same_weights


def test_help_imports_no_torch():
    calls = "; ".join(f"main([{name!r}, '--help'])" for name in COMMANDS)
    script = f"import sys; from open_rl.cli import main; main(['--help']); {calls}; sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "--learning_rate" in result.stdout


def test_the_summary_shows_an_eval_row_whose_environment_writes_the_prompt(tmp_path):
    folder = RunFolder(tmp_path)
    write_jsonl(folder.metrics, [{"step": 1, "eval/pass_at_1": 0.0, "eval/scores": 0.5}])
    sample = {"row": 7, "messages": [], "completion": "north", "reward": 0.5, "correct": False}
    write_jsonl(folder.evals / "step1.jsonl", [sample])
    assert "\n\nRow 7\n  after (0.500): north\n" in summary(folder.result(), has_verifiers=False)


def test_the_help_of_train_is_short_and_has_groups(cli):
    usual, group, everything = (cli("train", "--help", *words)[1] for words in ([], ["lora"], ["all"]))
    assert usual.count("\n  --") == 12 and "--lora_r" not in usual
    assert "--lora_r" in group and "--learning_rate" not in group
    assert "--lora_r" in everything and "--learning_rate" in everything
    assert "Did you mean lora" in cli("train", "--help", "lor")[2]


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temprature", "1"], "Did you mean temperature"),
        (["--seed"], "--seed needs a value"),
        (["--dataset_mixer_list", "missing.jsonl"], "missing.jsonl"),
        (["--model_name_or_path", "./nowhere"], "./nowhere"),
        (["--reward_fn", "missing.py:f"], "missing.py"),
        (["--response_length", "600"], "exceed the context"),
        (["--kv_cache_gib", "0.000001"], "Raise kv_cache_gib"),
        (["--output_dir", "/dev/null/run"], "Choose another output_dir"),
    ],
)
def test_bad_input_ends_with_status_2_and_one_message(cli, base_settings, tmp_path, command, flags, message):
    status, _, errors = cli(command, *as_flags(base_settings), "--output_dir", tmp_path / "run", *flags)
    assert status == 2 and message in errors and len(errors.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_model_that_the_hub_lacks_is_named(cli, base_settings, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, errors = cli("check", *as_flags(base_settings), "--model_name_or_path", "nobody/nothing")
    assert status == 2 and "Cannot find the model nobody/nothing" in errors


def test_check_prints_the_plan_without_weights(cli, base_settings, tmp_path):
    model = shutil.copytree(
        base_settings["model_name_or_path"], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    status, plan, _ = cli(
        "check",
        *as_flags(base_settings),
        "--model_name_or_path",
        model,
        "--total_episodes",
        60,
        "--num_training_steps",
        "null",
    )
    assert status == 0 and "5 steps = 60 episodes" in plan and "3 prompts x 4 samples" in plan and "GiB" in plan


def test_train_then_eval_and_export(cli, base_settings, eval_data, tmp_path):
    run = tmp_path / "run"
    settings = {**base_settings, "output_dir": run, "dataset_mixer_eval_list": eval_data, "eval_pass_at_k": 2}
    status, summary, errors = cli(
        "train", *as_flags(settings), "--eval_on_step_0", "--save_freq=1", "--checkpoint_state_freq=1"
    )
    assert status == 0 and "step 3/3" in errors
    assert all(text in summary for text in ("before (step 0)", "after (step 3)", "answer with care", str(run / "hf")))

    status, printed, _ = cli(
        "eval", run / "config.yaml", "--model_name_or_path", run / "hf", "--samples", tmp_path / "s.jsonl"
    )
    assert status == 0 and json.loads(printed).items() <= metrics_of(run)[-1].items()
    assert rows_of(tmp_path / "s.jsonl") == rows_of(run / "evals" / "step3.jsonl")

    moved = run.rename(tmp_path / "moved")
    assert cli("export", moved, tmp_path / "two", "--step", 2)[0] == cli("export", moved, tmp_path / "last")[0] == 0
    assert same_weights(tmp_path / "two", moved / "hf_steps" / "step2") and same_weights(
        tmp_path / "last", moved / "hf"
    )
    assert "It has steps 1, 2, 3" in cli("export", moved, tmp_path / "seven", "--step", 7)[2]
    assert "not empty" in cli("export", moved, tmp_path / "two")[2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [([], "needs a model"), (["m", "--host", "0.0.0.0"], "Set VLLM_API_KEY"), (["m", "--prot", "1"], "mean port")],
)
def test_a_bad_start_of_an_engine_is_refused(cli, monkeypatch, arguments, named):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    status, _, errors = cli("engine", *arguments)
    assert status == 2 and named in errors
