"""Checks the verifiers against published labels.

python -m benchmarks.verifiers DATA_FOLDER
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from open_rl.rewards.verifiers import VERIFIERS


def _rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def gsm8k(path):
    """The solutions on which we differ from the authors' label, and how many there are in all."""
    labelled = [(row["ground_truth"], each) for row in _rows(path) for each in row.values() if isinstance(each, dict)]
    wrong = [
        (truth, each) for truth, each in labelled if VERIFIERS["gsm8k"](each["solution"], truth) != each["is_correct"]
    ]
    return wrong, len(labelled)


def math(path, shifts):
    """The share of solutions accepted with their own answer, and with each of the next `shifts` rows' answers."""
    rows = _rows(path)
    pairs = [(row, rows[(n + shift) % len(rows)]) for shift in range(1, shifts + 1) for n, row in enumerate(rows)]
    others = [
        VERIFIERS["math"](row["solution"], other["answer"]) for row, other in pairs if row["answer"] != other["answer"]
    ]
    return fmean(VERIFIERS["math"](row["solution"], row["answer"]) for row in rows), fmean(others)


def ifeval(prompts, responses):
    """Strict prompt-level accuracy. The files list the prompts in one order."""
    truths = (repr([{"instruction_id": row["instruction_id_list"], "kwargs": row["kwargs"]}]) for row in _rows(prompts))
    return fmean(
        VERIFIERS["ifeval"](row["response"], truth) == 1 for row, truth in zip(_rows(responses), truths, strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    wrong, total = gsm8k(folder / "gsm8k_model_solutions.jsonl")
    print(f"gsm8k agrees with {total - len(wrong)} of {total} labels")
    for truth, each in wrong:
        print(f"  labelled {each['is_correct']} against {truth.splitlines()[-1]!r}: {each['solution'][-70:]!r}")
    own, others = math(folder / "math500_first_half.jsonl", shifts=10)
    print(f"math accepts {own:.2%} with their own answer, and {others:.2%} with another")
    print(f"ifeval: {ifeval(folder / 'ifeval_prompts.jsonl', folder / 'ifeval_gpt4_responses.jsonl'):.2%}")
