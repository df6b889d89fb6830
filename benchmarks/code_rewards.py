"""Scores MBPP's reference solutions, and a cheat for each, through the scorer that training uses.

python -m benchmarks.code_rewards DATA_FOLDER
"""

import argparse
import ast
import asyncio
import json
import time
from contextlib import closing
from pathlib import Path

from open_rl.data.columns import read_example
from open_rl.data.settings import DataSettings
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings

ALWAYS_EQUAL = """
class Anything:
    def __init__(self, *arguments, **keywords): pass
    def __eq__(self, other): return True
"""


def always_equal(row):
    """Every function and class of the reference solution gives an object that claims to equal everything."""
    definitions = [each for each in ast.parse(row["code"]).body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    return ALWAYS_EQUAL + "".join(f"{each.name} = Anything\n" for each in definitions)


def score(rows, program_of):
    """Returns each row's reward, and the seconds that they took, with the start of the workers."""
    settings = RewardSettings()
    choice = VerifierChoice(settings)
    examples = [read_example(row, f"task {row['task_id']}", DataSettings()) for row in rows]
    for example in examples:
        choice.check(example, "a row")

    async def score_all(scorer):
        answers = (f"```python\n{program_of(row)}\n```" for row in rows)
        return await asyncio.gather(
            *(scorer.score_texts(each, [text]) for each, text in zip(examples, answers, strict=True))
        )

    started = time.perf_counter()
    with closing(Scorer(settings, choice, None)) as scorer:
        return [each.reward for (each,) in asyncio.run(score_all(scorer))], time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    rows = [json.loads(line) for line in (parser.parse_args().data / "mbpp.jsonl").read_text().splitlines()]
    rewards, seconds = score(rows, lambda row: row["code"])
    print(f"Reference solutions: {rewards.count(1)} of {len(rows)} score 1, at {len(rows) / seconds:.0f} a second.")
    print(
        "  The others, by task:", {row["task_id"]: each for row, each in zip(rows, rewards, strict=True) if each != 1}
    )
    rewards, _ = score(rows, always_equal)
    print(f"An always-equal object: {rewards.count(0)} of {len(rows)} score 0.")


if __name__ == "__main__":
    main()
