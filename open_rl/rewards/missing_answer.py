"""Tells a completion in which a verifier finds no answer at all from one whose answer is wrong."""

import re
from collections.abc import Callable

from open_rl.data.sections import tagged_answer
from open_rl.rewards.final_answer import has_words, marked

LACKS_AN_ANSWER: dict[str, Callable[[str], bool]] = {
    "gsm8k": lambda text: not re.search(r"\d", text),
    "strict_gsm8k": lambda text: not re.search(r"#### -?[0-9.,]", text),
    "strict_math": lambda text: marked(text) is None and has_words(text),
    "tagged_string_matcher": lambda text: tagged_answer(text) is None,
    "reasoning_gym": lambda text: tagged_answer(text) is None,
    "format": lambda text: True,
}
"""For the verifiers that ask for a form. Each takes what follows the thinking, in a completion that it has failed."""
