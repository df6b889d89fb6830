"""What the speed benchmarks share: the prompts, and one timed run of open_rl."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, SEED = 4, 8, 64, 42
FILES = {"ordinary": "gsm8k_train.jsonl", "few-shot": "open_instruct_rlvr.jsonl"}


def conversations(folder, workload, count):
    """The first `count` prompts. A file of GSM8K's or open-instruct's rows is read as it is published."""
    path = Path(folder, FILES[workload])
    if not path.exists():
        sys.exit(f"There is no {path}. docs/performance.md says where it comes from; DATA=FOLDER names another folder.")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if workload == "ordinary":
        prompts = [row["question"] for row in rows]
    else:
        prompts = [row["messages"][0]["content"] for row in rows if row["dataset"] == "gsm8k"]
    return [[{"role": "user", "content": prompt}] for prompt in prompts[:count]]


def alternating(completions, **_):
    """Differs within every group, so that nothing is filtered."""
    return [float(index % 2) for index in range(len(completions))]


def train(config=None, **settings):
    """The rows of metrics.jsonl, with nothing saved."""
    import open_rl

    with tempfile.TemporaryDirectory() as folder:
        callbacks = {"checkpointer": None, "hf_export": None, **settings.pop("callbacks", {})}
        open_rl.fit(config, output_dir=folder, callbacks=callbacks, **settings)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def workload_settings(prompts, steps, per_step=PROMPTS):
    import datasets

    return {
        "model_name_or_path": MODEL,
        "model_dtype": "float32",
        "compile_model": False,
        "dataset_mixer_list": datasets.Dataset.from_dict({"prompt": prompts}),
        "max_prompt_token_length": 2048,
        "reward_fn": f"{__file__}:alternating",
        "num_unique_prompts_rollout": per_step,
        "num_samples_per_prompt_rollout": SAMPLES,
        "response_length": NEW_TOKENS,
        "num_training_steps": steps,
        "seed": SEED,
    }


def peak_gib():
    """On a GPU its memory, and otherwise the process's."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process(module, *arguments, seconds=None):
    """Runs a measurement alone, so that its peak memory is its own. It prints its result as a last line of JSON."""
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    # TRL would spread its model over every GPU that it sees.
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=seconds
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
