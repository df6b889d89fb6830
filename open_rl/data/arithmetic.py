"""The quickstarts' questions."""

import random
from typing import Any

_LIMIT = 50
_HELD_OUT_SHARE = 0.1


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    """Returns sums and differences of numbers under 50.

    A pair of numbers belongs to one split, so that not even `b + a` is trained on when `a + b` is held out.
    """
    rng = random.Random(0)
    rows = []
    for large in range(_LIMIT):
        for small in range(large + 1):
            if (rng.random() < _HELD_OUT_SHARE) == (split == "test"):
                questions = {
                    f"{large} + {small}": large + small,
                    f"{small} + {large}": large + small,
                    f"{large} - {small}": large - small,
                }
                rows += [
                    {"question": f"What is {question}?", "answer": str(answer), "dataset": "gsm8k"}
                    for question, answer in questions.items()
                ]
    return rows


def calculator_rows(split: str) -> list[dict[str, Any]]:
    """Returns a x b + c of three-digit numbers, after one example that works it out in two calls of a calculator."""
    worked = "<calc>312*457</calc><output>\n142584\n</output>\n<calc>142584+268</calc><output>\n142852\n</output>\n"
    example = [
        {"role": "user", "content": "Multiply 312 by 457, then add 268."},
        {"role": "assistant", "content": f"{worked}The answer is 142852."},
    ]
    numbers = random.Random(0).sample(range(900**3), 2200)
    rows = []
    for number in numbers[:200] if split == "test" else numbers[200:]:
        a, b, c = (100 + number // 900**place % 900 for place in range(3))
        question = {"role": "user", "content": f"Multiply {a} by {b}, then add {c}."}
        rows.append({"messages": [*example, question], "answer": str(a * b + c), "dataset": "gsm8k"})
    return rows
