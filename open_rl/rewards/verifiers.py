"""Verifiers score a completion against a ground truth, from 0 to 1."""

import re
from collections.abc import Callable
from decimal import Decimal

from open_rl.errors import InputError, suggest

Verifier = Callable[[str, str], float]

# A minus sign counts unless it joins two things, as in `5-3`. Commas count only between groups of three digits.
_NUMBER = re.compile(
    r"((?<![\w)])[-\N{MINUS SIGN}]\\?\$?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def last_number(text: str) -> Decimal | None:
    matches = _NUMBER.findall(text.replace("{,}", ","))
    return Decimal("-" * bool(matches[-1][0]) + matches[-1][1].replace(",", "")) if matches else None


def gsm8k(completion: str, ground_truth: str) -> float:
    """Whether the last number in the completion is the answer."""
    expected = last_number(ground_truth)
    if expected is None:
        raise ValueError(f"the gsm8k verifier needs a number as the ground truth, but got {ground_truth!r:.80}")
    return float(last_number(completion) == expected)


VERIFIERS: dict[str, Verifier] = {"gsm8k": gsm8k}
_DATA_SOURCES = {"openai/gsm8k": "gsm8k"}


def verifier_name(name: str) -> str:
    """The verifier that a setting or a row's column names."""
    canonical = _DATA_SOURCES.get(name.lower(), name.lower())
    if canonical not in VERIFIERS:
        raise InputError(
            f"Unknown verifier {name}.{suggest(name, VERIFIERS)} Use one of {', '.join(VERIFIERS)}, or set reward_fn."
        )
    return canonical
