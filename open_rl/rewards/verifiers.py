"""Verifiers score a completion against a ground truth, from 0 to 1. They read model output, and never run it."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable
from decimal import Decimal

from open_rl.errors import InputError, suggest
from open_rl.rewards import ifeval, maths
from open_rl.rewards.sections import tagged_answer, without_thinking

Verifier = Callable[[str, str], float]
JUDGE = "general"

# A minus sign counts unless it joins two things, as in `5-3`. Commas count only between groups of three digits.
_NUMBER = re.compile(
    r"((?<![\w)])[-\N{MINUS SIGN}]\\?\$?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def _numbers(text: str) -> list[tuple[str, str]]:
    return _NUMBER.findall(text.replace("{,}", ",").replace(",\\!", ","))


def _value(sign: str, digits: str) -> Decimal:
    return Decimal("-" * bool(sign) + digits.replace(",", ""))


def _expected_number(ground_truth: str) -> Decimal:
    text = re.split(r"####|\nA:", ground_truth)[-1].strip()
    if re.fullmatch(r"[-+]?[\d.]*\d[eE][-+]?\d{1,3}", text) and text.count(".") < 2:
        return Decimal(text)
    if len(numbers := _numbers(text)) != 1 or re.search(r"[\\^/][a-z{(]|^\(.*\)$", re.sub(r"\\(boxed|text)", "", text)):
        raise ValueError(
            f"the gsm8k verifier needs one plain number as the ground truth, but got {ground_truth!r:.80}. "
            "Mend it, or use math"
        )
    return _value(*numbers[0])


def gsm8k(completion: str, ground_truth: str) -> float:
    """Whether the last number in the completion is the answer."""
    expected, numbers = _expected_number(ground_truth), _numbers(completion)
    return float(bool(numbers) and _value(*numbers[-1]) == expected)


def _words(text: str) -> list[str]:
    """Without letter case, articles or punctuation, but for a number's sign and inner marks."""
    words = re.findall(r"(?<!\w)-?\d+(?:[.,/:]\d+)*(?!\w)|\w+[+#]*", text.casefold().replace("'", ""))
    return [word for word in words if word not in ("a", "an", "the")] or words or text.strip(string.whitespace).split()


def _stated(completion: str) -> list[str]:
    text = without_thinking(completion)
    return _words(text if (tagged := tagged_answer(text)) is None else tagged)


def string_matcher(completion: str, ground_truth: str) -> float:
    return float(_stated(completion) == _words(ground_truth))


def string_f1(completion: str, ground_truth: str) -> float:
    found, expected = Counter(_stated(completion)), Counter(_words(ground_truth))
    return 2 * (found & expected).total() / (found.total() + expected.total())


def think_answer_format(completion: str, ground_truth: str = "") -> float:
    """Thinking that ends with `</think>`, and then nothing but one answer in tags. The prompt may open the thinking."""
    answer = completion.partition("</think>")[2].strip()
    has_tags = answer.startswith("<answer>") and answer.endswith("</answer>")
    return float(has_tags and all(completion.count(tag) == 1 for tag in ("</think>", "<answer>", "</answer>")))


def reasoning_gym(completion: str, ground_truth: str) -> float:
    from open_rl.data.gym import task

    truth, answer = json.loads(ground_truth), tagged_answer(without_thinking(completion))
    generator = task(truth["task"], truth["options"])
    return 0.0 if answer is None else float(generator.score_answer(answer, generator[truth["index"]]))


VERIFIERS: dict[str, Verifier] = {
    "gsm8k": gsm8k,
    "math": maths.lenient,
    "strict_math": maths.strict,
    "string_matcher": string_matcher,
    "string_f1": string_f1,
    "ifeval": ifeval.followed_share,
    "format": think_answer_format,
    "reasoning_gym": reasoning_gym,
}
TRUTH_CHECKS: dict[str, Callable[[str], object]] = {"gsm8k": _expected_number, "ifeval": ifeval.instructions}
"""Each raises ValueError for a ground truth that its verifier cannot use."""
WITHOUT_TRUTH = ("format", JUDGE)
_DATA_SOURCES = {
    "gsm8k": r"openai/gsm8k",
    "math": r"lighteval/math|digitallearninggmbh/math-lighteval|huggingfaceh4/math-500|math_dapo\w*|aime\S*|numina_\w+",
    "ifeval": r"google/ifeval",
    JUDGE: r"general\S*",
}


def verifier_name(name: str) -> str:
    """The verifier that a setting or a row's column names. verl's `data_source` names are known too."""
    found = (verifier for verifier, pattern in _DATA_SOURCES.items() if re.fullmatch(pattern, name.lower()))
    canonical = next(found, name.lower())
    if canonical.startswith("code"):
        raise InputError(
            f"The verifier {name} runs code, which is not supported yet. Score those rows with a reward_fn."
        )
    if canonical not in (*VERIFIERS, JUDGE):
        raise InputError(
            f"Unknown verifier {name}.{suggest(name, VERIFIERS)} Use one of {', '.join(VERIFIERS)}; "
            f"rename it with remap_verifier {name}=NEW; or set reward_fn."
        )
    return canonical


def warm_up(name: str) -> None:
    """Some verifiers load a library at their first call, which should not count against a sample's time."""
    if name in ("math", "strict_math"):
        VERIFIERS[name](r"\boxed{\frac{2}{4}}", "0.5")
    elif name == "ifeval":
        ifeval.language_of("warm")
