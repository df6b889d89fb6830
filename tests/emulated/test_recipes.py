"""The GPU launch scripts' own training settings, through Triton's interpreter, on real GSM8K questions.

The model is narrow and the batch small. A stand-in takes vLLM's place, and two learners that of four or eight.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tokenizers import ByteLevelBPETokenizer

from open_rl.cli.flags import config_from
from tests import tiny
from tests.stand_in_vllm import StandInVLLM
from tests.support import (
    REWARDS,
    ROOT,
    load_reference,
    metrics_of,
    plain_gradient,
    real_data,
    relative_error,
    rows_of,
    run_ranks,
    traces_of,
)

QWEN3_4B = "qwen3", {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
MODELS = {
    "qwen3_4b_dapo_math.sh": QWEN3_4B,
    "qwen3_4b_dapo_math_oc.sh": QWEN3_4B,
    "olmo2_7b_two_nodes.sh": ("olmo2", {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}),
    "one_gpu.sh": ("llama", {"num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64, "hidden_size": 60}),
}


def script_settings(script):
    """The settings that the script would train with, but for its model, data, engines, folders and trackers."""
    env = {**os.environ, "DRY_RUN": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    spec = subprocess.run([ROOT / "launch" / script], env=env, capture_output=True, text=True, check=True).stdout
    config = config_from(yaml.safe_load(spec)["tasks"][0]["command"][2:])
    parts = (config.rollout, config.algorithm, config.optimizer, config.learner)
    settings = {name: value for part in parts for name, value in dataclasses.asdict(part).items()}
    learners = min(2, sum(config.learner.learners_by_node))
    return {
        **settings,
        "seed": config.run.seed,
        "chat_template_name": config.data.chat_template_name,
        # What a GPU makes of the unset ones.
        "compile_model": config.learner.compiles(has_gpu=True),
        "model_dtype": "bfloat16",
        "num_nodes": None,
        "num_learners_per_node": [learners],
        "fsdp_shard_degree": config.learner.fsdp_shard_degree and learners,
    }


def save_narrow_model(folder, family, heads, data):
    shape = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 1, "rope_parameters": None, **heads}
    tiny.save_model(folder, family, spread=0.02, **shape)
    tokenizer = ByteLevelBPETokenizer()
    questions = (row["question"] for row in rows_of(data))
    tokenizer.train_from_iterator(questions, 1024, special_tokens=["<eos>", "<bos>", "<unk>"], show_progress=False)
    tiny.make_tokenizer(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("script", MODELS)
def test_the_script_takes_steps_and_its_first_gradient_is_transformers(script, tmp_path):
    data, run = real_data("gsm8k_train.jsonl"), tmp_path / "run"
    model = save_narrow_model(tmp_path / "model", *MODELS[script], data)
    with StandInVLLM(model).serving() as url:
        settings = {
            **script_settings(script),
            "model_name_or_path": model,
            "dataset_mixer_list": [data, 32],
            "reward_fn": f"{REWARDS}:varied",
            "vllm_server_urls": url,
            "num_training_steps": 2,
            "num_unique_prompts_rollout": 2,
            "num_samples_per_prompt_rollout": 4,
            "response_length": 24,
            "save_traces": True,
            "output_dir": run,
        }
        (tmp_path / "cases.json").write_text(json.dumps([settings], default=str))
        run_ranks(settings["num_learners_per_node"][0], "tests.emulated.recipe_ranks", tmp_path / "cases.json")

    notes, rows = torch.load(run / "notes.pt"), metrics_of(run)
    assert [row["step"] for row in rows] == [1, 2] and all(row["optim/grad_norm"] > 0 for row in rows)
    assert rows[0]["batch/packed_tokens"] > 2 * 128
    # Attention and the two halves of a block: without gradients for the probes, and with them for the steps.
    assert notes["graphs"] == 6 and any("flex_attention_backward" in name for name in notes["kernels"])
    expected = plain_gradient(load_reference(model), traces_of(run, 1))
    errors = {name: relative_error(notes["gradient"][name], expected[name]) for name in expected}
    assert max(errors.values()) < 0.05, errors
    print(f"{script}: the largest relative error of a parameter's gradient is {max(errors.values()):.2%}")
