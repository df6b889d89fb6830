"""Counts the filtered groups with and without the curriculum, on questions of mixed difficulty.

python -m benchmarks.curriculum [--seeds 1 2]
"""

import argparse
import random
import tempfile
from pathlib import Path

from datasets import Dataset

import open_rl
from open_rl.files import read_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_A_STEP = 12
STEPS = 16


def questions():
    """Sums that the model sometimes gets right, and twice as many products that it nearly never does."""
    rng = random.Random(0)
    sums = [(rng.randrange(2, 30), rng.randrange(2, 10)) for _ in range(16)]
    products = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(32)]
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums]
    rows += [{"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in products]
    return Dataset.from_list(rows)


def filtered_groups(seed, callbacks):
    """Returns their count in each step."""
    with tempfile.TemporaryDirectory() as folder:
        open_rl.fit(
            model_name_or_path=MODEL,
            dataset_mixer_list=[questions()],
            verifier="gsm8k",
            seed=seed,
            num_training_steps=STEPS,
            num_unique_prompts_rollout=PROMPTS_A_STEP,
            num_samples_per_prompt_rollout=8,
            response_length=16,
            checkpoint_state_freq=0,
            callbacks={"hf_export": None, "progress": None, "health": None, **callbacks},
            output_dir=folder,
        )
        return [int(row["batch/filtered_prompts"]) for row in read_jsonl(Path(folder, "metrics.jsonl"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    first_pass = len(questions()) // PROMPTS_A_STEP
    for seed in parser.parse_args().seeds:
        for name, callbacks in {"uniform": {}, "curriculum": {"curriculum": "curriculum.py:Curriculum"}}.items():
            counts = filtered_groups(seed, callbacks)
            print(
                f"seed {seed}, {name}: {sum(counts)} of {STEPS * PROMPTS_A_STEP} filtered; after the first pass, "
                f"{sum(counts[first_pass:])} of {(STEPS - first_pass) * PROMPTS_A_STEP}"
            )


if __name__ == "__main__":
    main()
