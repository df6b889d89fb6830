"""Checks the verifiers against published labels.

python -m benchmarks.verifiers DATA_FOLDER
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import fmean

from open_rl.rewards.verifiers import VERIFIERS, verify

# A row's answer takes the place of RIGHT, and the next row's that of WRONG.
RIGHT_FORMS = (
    r"\boxed{RIGHT \textrm{ grams}}",
    r"So it is $RIGHT \textbf{ litres}$",
    r"Final Answer: The smallest such $k$ is $RIGHT$.",
    r"Final Answer: The final answer is $RIGHT$. I hope it is correct.",
)
WRONG_FORMS = (
    *(form.replace("RIGHT", "WRONG") for form in RIGHT_FORMS),
    r"\boxed{WRONG} or \boxed{RIGHT}",
    r"\boxed{RIGHT \textbf{ or } WRONG}",
    r"\boxed{RIGHT \textrm{ or more}}",
    r"\boxed{RIGHT \textit{ million}}",
    r"The answer is $RIGHT$. Or maybe $WRONG$.",
    r"Final Answer: The smallest such $k$ is $WRONG$ or $RIGHT$.",
    r"Final Answer: The value of $k$ is $WRONG$, and it is $RIGHT$.",
    r"Final Answer: The smallest such $k$ is not $RIGHT$.",
    r"Final Answer: The smallest such $k$ is less than $RIGHT$.",
)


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


def math_forms(path, forms):
    """How many completions are accepted, when each row's answer is written in each form, and how many there are."""
    answers = list(dict.fromkeys(row["answer"] for row in _rows(path)))
    verdicts = [
        VERIFIERS["math"](form.replace("RIGHT", right).replace("WRONG", wrong), right)
        for right, wrong in itertools.pairwise(answers)
        for form in forms
    ]
    return int(sum(verdicts)), len(verdicts)


def ifeval(prompts, responses):
    """Strict prompt-level accuracy. The files list the prompts in one order."""
    truths = (repr([{"instruction_id": row["instruction_id_list"], "kwargs": row["kwargs"]}]) for row in _rows(prompts))
    pairs = zip(_rows(responses), truths, strict=True)
    return fmean(verify("ifeval", row["response"], truth, row["prompt"]) == 1 for row, truth in pairs)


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
    for name, forms in (("right", RIGHT_FORMS), ("wrong or hedged", WRONG_FORMS)):
        accepted, total = math_forms(folder / "math500_first_half.jsonl", forms)
        print(f"math accepts {accepted} of {total} {name} forms")
    print(f"ifeval: {ifeval(folder / 'ifeval_prompts.jsonl', folder / 'ifeval_gpt4_responses.jsonl'):.2%}")
