"""Verifiers score a completion against a ground truth, from 0 to 1. They read model output, and never run it."""

import functools
import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from open_rl.data.sections import tagged_answer, without_thinking
from open_rl.errors import InputError, suggest
from open_rl.rewards import choice, ifeval, maths
from open_rl.rewards.code_tests import CODE, STDIO
from open_rl.rewards.rubric import read_rubric

Verifier = Callable[[str, Any], float]
JUDGE = "general"
RUBRIC = "rubric"
JUDGED = (JUDGE, RUBRIC)
"""These are in `judge.py`."""
CHOICE = "choice"
DAPO = "math_dapo"
"""Its rows count as those of `math`, but their answer is found otherwise."""
PASSTHROUGH = "passthrough"
"""open-instruct's name for rows that their environment alone rewards."""

# A minus sign counts unless it joins two things, as in `5-3`. Commas count only between groups of three digits.
_NUMBER = re.compile(
    r"((?<![\w)])[-\N{MINUS SIGN}\N{EN DASH}]\\?\$?)?"
    r"(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_BEFORE_ANSWER = re.compile(r"(\\boxed\{)?\\?[$€£+]?")
_AFTER_ANSWER = re.compile(r"\\?%?\}?( (?!hundred|thousand|\w+illion|dozen)[a-z]{2,})*\.?")
_NUMBER_MARK = re.compile(r"(?<!\w)[-.]\d|(?<=\d)[.,/:]\d")


def _with_plain_commas(text: str) -> str:
    return text.replace("{,}", ",").replace(",\\!", ",")


def _value(number: re.Match) -> Decimal:
    sign = "-" if number[1] else ""
    return Decimal(sign + number[2].replace(",", ""))


def _expected_number(ground_truth: str) -> Decimal:
    text = _with_plain_commas(re.split(r"####|\nA:", ground_truth)[-1].strip())
    if re.fullmatch(r"[-+]?\d+(\.\d+)?[eE][-+]?\d{1,3}", text):
        return Decimal(text)
    number = _NUMBER.search(text)
    if not (
        number and _BEFORE_ANSWER.fullmatch(text[: number.start()]) and _AFTER_ANSWER.fullmatch(text[number.end() :])
    ):
        raise ValueError(
            f"the gsm8k verifier needs one plain number as the ground truth, but got {ground_truth!r:.80}. "
            "Mend it, or use math"
        )
    return _value(number)


def gsm8k(completion: str, ground_truth: str) -> float:
    """Whether the last number in the completion is the answer. A denominator or an exponent is none."""
    expected = _expected_number(ground_truth)
    text = _with_plain_commas(without_thinking(completion))
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return 0.0
    last = numbers[-1]
    is_denominator_or_exponent = re.search(r"(\d/|\^\{?|\d\}\{)$", text[: last.start()][-3:])
    return float(not is_denominator_or_exponent and _value(last) == expected)


def strict_gsm8k(completion: str, ground_truth: str) -> float:
    """verl's rule: near the end, `#### ` is followed by the answer, spelt as the ground truth is but for commas."""
    marked = re.findall(r"#### (-?[0-9.,]+)", without_thinking(completion)[-300:])
    return float(bool(marked) and marked[-1].replace(",", "") == ground_truth.replace(",", ""))


def _words(text: str) -> list[str]:
    """Returns the words without letter case, articles or punctuation, but for a number's sign and inner marks."""
    # These marks join what they stand between: "it's", "U.S." and "1,000".
    text = re.sub(
        r"['\N{RIGHT SINGLE QUOTATION MARK}]|(?<=\b[^\W\d])\.|(?<=\d),(?=\d{3}\b)",
        "",
        unicodedata.normalize("NFC", text),
    )
    # A capital A is an article only before a word: otherwise it is an option's letter.
    bare = re.sub(r"\b(?:(?i:the|an)|a|^A(?= (?!and\b|or\b)\w\w)) (?=\w)", "", text.strip())
    kept = []
    for index, character in enumerate(bare):
        is_punctuation = unicodedata.category(character).startswith("P") and character != "#"
        kept.append(" " if is_punctuation and not _NUMBER_MARK.match(bare, index) else character)
    return "".join(kept).casefold().split() or text.split()


def _words_of_the_answer(completion: str) -> list[str]:
    text = without_thinking(completion)
    tagged = tagged_answer(text)
    return _words(text if tagged is None else tagged)


def string_matcher(completion: str, ground_truth: str) -> float:
    return float(_words_of_the_answer(completion) == _words(ground_truth))


def tagged_string_matcher(completion: str, ground_truth: str) -> float:
    """open-instruct's matcher: the last answer in tags, compared as SQuAD compares answers."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(?:the|an|a)\b", " ", bare).split()

    answer = tagged_answer(without_thinking(completion))
    return float(answer is not None and words(answer) == words(ground_truth))


def string_f1(completion: str, ground_truth: str) -> float:
    found = Counter(_words_of_the_answer(completion))
    expected = Counter(_words(ground_truth))
    return 2 * (found & expected).total() / max(1, found.total() + expected.total())


def think_answer_format(completion: str, ground_truth: str = "") -> float:
    """Whether thinking ends with `</think>`, followed by nothing but one answer in tags, which is not blank.

    The prompt may open the thinking.
    """
    answer = completion.partition("</think>")[2].strip()
    has_tags = answer.startswith("<answer>") and answer.endswith("</answer>")
    is_one = completion.count("<answer>") == completion.count("</answer>") == 1
    return float(has_tags and is_one and bool(tagged_answer(answer)))


def loose_think_answer_format(completion: str) -> float:
    """Whether, anywhere, an answer in tags comes right after `</think>`. This is open-instruct's check."""
    opening = re.search(r"</think>\s*<answer>", completion)
    return float(opening is not None and "</answer>" in completion[opening.end() :])


def reasoning_gym(completion: str, ground_truth: str) -> float:
    from open_rl.data.gym import task

    truth = json.loads(ground_truth)
    answer = tagged_answer(without_thinking(completion))
    generator = task(truth["task"], truth["options"])
    return 0.0 if answer is None else float(generator.score_answer(answer, generator[truth["index"]]))


VERIFIERS: dict[str, Verifier] = {
    "gsm8k": gsm8k,
    "strict_gsm8k": strict_gsm8k,
    "math": maths.lenient,
    "strict_math": maths.strict,
    DAPO: maths.dapo,
    CHOICE: choice.choice,
    "string_matcher": string_matcher,
    "tagged_string_matcher": tagged_string_matcher,
    "string_f1": string_f1,
    "ifeval": ifeval.followed_share,
    "format": think_answer_format,
    "reasoning_gym": reasoning_gym,
}
RUN_CODE = (CODE, STDIO)
"""These are in `code.py`."""
NAMES = (*VERIFIERS, *RUN_CODE, RUBRIC)
TRUTH_CHECKS: dict[str, Callable[[str], object]] = {
    "gsm8k": _expected_number,
    "strict_gsm8k": _expected_number,
    "ifeval": ifeval.instructions,
    CHOICE: choice.right_letter,
    RUBRIC: read_rubric,
}
"""Each raises ValueError for a ground truth that its verifier cannot use."""
ANSWER_MATCHING = (
    "gsm8k",
    "strict_gsm8k",
    "math",
    "strict_math",
    "string_matcher",
    "tagged_string_matcher",
    "string_f1",
)
"""For these, a list of answers means that any of them is right."""
WITHOUT_TRUTH = ("format", JUDGE, PASSTHROUGH)
_DATA_SOURCES = {
    "gsm8k": r"openai/gsm8k",
    "math": r"lighteval/math|digitallearninggmbh/math-lighteval|huggingfaceh4/math-500|math_dapo\w*|aime\S*|numina_\w+",
    "tagged_string_matcher": r"searchr1_\w+|nq|triviaqa|popqa|hotpotqa|2wikimultihopqa|musique|bamboogle",
    "ifeval": r"google/ifeval|ifeval_old",
    STDIO: r"codecontests|apps|codeforces|taco",
    JUDGE: r"general\S*",
}


def verify(name: str, completion: str, truth: str | tuple[str, ...], question: str = "") -> float:
    verifier = functools.partial(ifeval.followed_share, question=question) if name == "ifeval" else VERIFIERS[name]
    return max(verifier(completion, answer) for answer in (truth if isinstance(truth, tuple) else [truth]))


def verifier_name(name: str) -> str:
    """The verifier that a setting or a row's column names. verl's `data_source` names are known too."""
    found = (verifier for verifier, pattern in _DATA_SOURCES.items() if re.fullmatch(pattern, name.lower()))
    canonical = next(found, name.lower())
    if canonical not in (*NAMES, JUDGE, PASSTHROUGH):
        raise InputError(
            f"Unknown verifier {name}.{suggest(name, NAMES)} Use one of {', '.join(NAMES)}; "
            f"rename it with remap_verifier {name}=NEW; or set reward_fn."
        )
    return canonical


def warm_up(name: str) -> None:
    """Some verifiers load a library at their first call, which should not count against a sample's time."""
    if name in ("math", "strict_math"):
        VERIFIERS[name](r"\boxed{\frac{2}{4}}", "0.5")
    elif name == "ifeval":
        ifeval.paper.language_of("warm")
