"""The quickstart's questions: sums and differences of numbers under 50."""

import random

NAME = "builtin:arithmetic"
_LIMIT = 50
_HELD_OUT_SHARE = 0.1


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    """A pair of numbers belongs to one split, so that not even `b + a` is trained on when `a + b` is held out."""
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
