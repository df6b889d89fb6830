"""Whether the quickstart with pictures has learned to look: its eval, with the pictures shuffled among the rows.

python -m benchmarks.shapes RUN [RUN ...]
"""

import json
import random
import sys
from pathlib import Path

import datasets

from open_rl.config import load_config
from open_rl.run.evaluating import evaluate_model


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def shuffled_accuracy(run, lines):
    images = [line["images"] for line in lines]
    random.Random(0).shuffle(images)
    questions = [line["messages"][0]["content"].partition(">")[2] for line in lines]
    answers = [line["ground_truth"] for line in lines]
    rows = datasets.Dataset.from_dict({"question": questions, "images": images, "answer": answers})
    settings = {"model_name_or_path": run / "hf", "dataset_mixer_eval_list": [rows], "verifier": "gsm8k"}
    return evaluate_model(load_config("quickstart_images", settings))[1]["eval/scores"]


for run in map(Path, sys.argv[1:]):
    scores = {row["step"]: row["eval/scores"] for row in lines_of(run / "metrics.jsonl") if "eval/scores" in row}
    shuffled = shuffled_accuracy(run, lines_of(run / "evals" / f"step{max(scores)}.jsonl"))
    print(f"{run}: {scores[0]:.1%} before, {scores[max(scores)]:.1%} after, {shuffled:.1%} with shuffled pictures")
