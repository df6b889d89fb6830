"""Compares mathematical answers with math-verify, guarded against its false matches.

Left to itself it matches on a fragment of an answer, drops letters that could be units, and takes any two numbers as
equal that are very small. So an answer is parsed whole, and a match is checked again by relative error.
"""

import dataclasses
import functools
import logging
import re
from fractions import Fraction
from typing import Any

from open_rl.data.boxed import boxed_answer, final_boxes
from open_rl.data.sections import without_thinking
from open_rl.rewards import units
from open_rl.rewards.final_answer import (
    MAX_LENGTH,
    as_latex,
    as_list,
    bare_value,
    has_words,
    last_formula,
    marked,
    on_answer_line,
    with_plain_variables,
    without_grouping,
    without_name,
    without_sentence,
)
from open_rl.rewards.letters import USUAL_LETTERS, chosen_letter, without_markup

# What the parser would misread: a word as a product, `2 3` as a mixed number, a time as a ratio, `5 or 6`.
_TEXT = re.compile(r"^\(?[a-zA-Z][a-zA-Z ]{2,}\)?$|\d +\d|^\d+:\d\d|\d [a-z]{2,} |\d (hundred|thousand|[a-z]+illion)")
_SENTENCE = re.compile(r"(?<![\\\w])(?:is|not|than|more|less|[Tt]he|[a-z]+illion)\b")
_BASE = re.compile(r"^\w+_\{?(\d+)\}?$")
_INTEGERS = re.compile(r"-?\d{1,2}(, ?-?\d{1,2})+")
_LONG_RATIO = re.compile(r"\d+(:\d+){2,}")
_OPTION = re.compile(rf"[{USUAL_LETTERS}]|\( ?[{USUAL_LETTERS}] ?\)")
# An option's letter before its text. `(B) + 1` is a formula.
_LABEL = re.compile(r"(?:[Oo]ption )?\(?[A-Z] ?[).:](?: (?![-+*/^=] |\^)|$)|[Oo]ption [A-Z]\b")
# As the AMC prints an option: `\textbf{(C) } 12`. Outside a text command, a space and a digit have to follow.
_LABEL_BEFORE_VALUE = re.compile(
    r"\s*\\(?:text|textbf|mathrm|mathbf)\s*\{ ?\(?[A-E][).:][\\ ]*\}(?:[\s~]|\\[ ,;])*"
    r"|\s*\(?[A-E][).](?:[\s~]|\\[ ,;])+(?=\d)"
)
# DAPO's questions often ask for a sum such as `m + n`, which the answer then names.
_ASKED_FOR = re.compile(r"\d*[a-zA-Z](?: ?\+ ?\d*[a-zA-Z])+ ?=([^=]+)")


def strict(completion: str, ground_truth: str) -> float:
    """Checks the answer that is marked as such, or else the whole completion."""
    text = without_thinking(completion)
    answer = marked(text)
    return _is_same(text, _expected(ground_truth)) if answer is None else _compare(answer, text, ground_truth)


def lenient(completion: str, ground_truth: str) -> float:
    """Checks the answer that is marked as such, or else the last formula."""
    text = without_thinking(completion)
    answer = marked(text)
    return _compare(last_formula(text) if answer is None else answer, text, ground_truth)


def dapo(completion: str, ground_truth: str) -> float:
    """Checks the last "Answer:" line, which DAPO's prompts ask for, before any box. Without one, this is `strict`."""
    answer = on_answer_line(without_thinking(completion))
    if answer is None:
        return strict(completion, ground_truth)
    if "=" not in ground_truth and (named := _ASKED_FOR.fullmatch(as_latex(answer))):
        answer = named[1]
    return _compare(answer, answer, ground_truth)


def _expected(ground_truth: str) -> str:
    return boxed_answer(ground_truth) or ground_truth


def _compare(answer: str, text: str, ground_truth: str) -> float:
    """Returns 1 if any reading of the answer is right, and 0 otherwise. `text` is what the answer was taken from."""
    expected = _expected(ground_truth)
    if len(answer) > MAX_LENGTH:
        return 0.0
    if _is_same(answer, expected):
        return 1.0
    if _OPTION.fullmatch(option := without_markup(expected)):
        if _LABEL.match(without_markup(answer)) and chosen_letter(answer) == option.strip("( )"):
            return 1.0
    elif (label := _LABEL_BEFORE_VALUE.match(answer)) and chosen_letter(answer):
        answer = answer[label.end() :]
        if _is_same(answer, expected):
            return 1.0
    if any(_is_same(*pair) for pair in _other_readings(answer, expected)):
        return 1.0
    # Boxes joined by "or" may be one value in two forms.
    boxes = final_boxes(text)
    return float(len(boxes) > 1 and all(_is_same(box, expected) for box in boxes))


def _other_readings(answer: str, expected: str) -> list[tuple[str, str]]:
    """Returns the pair in its other spellings. Only one side may lose its words or its name: `5 km` is not `5 cm`."""
    pairs = [(answer, expected), (as_list(answer), as_list(expected)), (without_sentence(answer), expected)]
    pairs.append((with_plain_variables(answer), with_plain_variables(expected)))
    if not has_words(expected):
        pairs.append((bare_value(answer), expected))
    if not has_words(answer):
        pairs.append((answer, bare_value(expected)))
    for found, wanted in list(pairs):
        if ("=" in found) != ("=" in wanted):
            found, wanted = without_name(found), without_name(wanted)
        pairs += [(found, wanted), (without_grouping(found), without_grouping(wanted))]
    return [pair for pair in dict.fromkeys(pairs) if pair != (answer, expected)]


def _is_same(answer: str, expected_text: str) -> float:
    """Returns 1 if the two are equal as they are written, and 0 otherwise. The parser is asked last."""
    if len(answer) > MAX_LENGTH:
        return 0.0
    answer, unit = units.split_unit(as_latex(answer))
    expected_text, expected_unit = units.split_unit(as_latex(expected_text))
    if not answer or units.are_different(unit, expected_unit):
        return 0.0
    verdict = _compare_as_text(_without_text_commands(expected_text), _without_text_commands(answer))
    if verdict is not None:
        return float(verdict)
    expected, found = _parse(expected_text), _parse(answer)
    if expected is None or found is None:
        return 0.0

    if has_words(answer) and getattr(expected, "is_zero", False) and getattr(found, "is_Mul", False):
        return 0.0  # The parser multiplies by words, and any product with 0 is 0.

    from math_verify import verify

    # The worker has the time limit. math-verify's own goes by the wall clock, so a busy machine would change verdicts.
    return float(verify(expected, found, timeout_seconds=None) and _is_really_equal(expected, found))


def _compare_as_text(expected: str, found: str) -> bool | None:
    """Decides what needs no parser, or would be misread by it. Returns None for everything else."""
    expected_joints, found_joints = _conjunctions(expected), _conjunctions(found)
    if expected_joints and found_joints and expected_joints != found_joints and re.search(r"[<>]|\\[lg]e", expected):
        return False  # The parser takes inequalities for a list, whether "and" or "or" joins them.
    if _TEXT.search(expected) or _TEXT.search(found):
        return expected.casefold().split() == found.casefold().split()
    if _compact(expected) == _compact(found):
        return True
    if _SENTENCE.search(expected) or _SENTENCE.search(found):
        return False
    expected_base, found_base = _BASE.match(expected), _BASE.match(found)
    if expected_base and found_base and expected_base[1] != found_base[1]:
        return False
    if _INTEGERS.fullmatch(expected) and _INTEGERS.fullmatch(found):  # As a set, repeated roots would vanish.
        return sorted(map(int, expected.split(","))) == sorted(map(int, found.split(",")))
    if _LONG_RATIO.fullmatch(expected) or _LONG_RATIO.fullmatch(found):  # The parser divides: 1:2:3 would be 1:3:2.
        return _proportions(expected) == _proportions(found)
    return None


def _without_text_commands(latex: str) -> str:
    return re.sub(r"\\(?:text|textbf)\s*\{([^{}]*)\}", r"\1", latex).strip()


def _conjunctions(text: str) -> set[str]:
    return set(re.findall(r"\b(?:and|or)\b", text))


def _compact(text: str) -> str:
    """Returns the text without spaces, and `(B)` as `B`."""
    return re.sub(r"\s|^\((?=[A-Z]\)$)|(?<=^\([A-Z])\)$", "", text)


def _proportions(ratio: str) -> list[Fraction] | None:
    if not _LONG_RATIO.fullmatch(ratio):
        return None
    parts = [int(part) for part in ratio.split(":")]
    return [Fraction(part, sum(parts) or 1) for part in parts]


@functools.lru_cache(4096)
def _parse(latex: str) -> Any:
    """Returns SymPy's form of it, or None. Only the LaTeX parser is used, since the other one evaluates Python."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    normalisation = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalisation)]
    parsed = parse(rf"\boxed{{{latex}}}", config, "no_fallback", "first_match", parsing_timeout=None)
    return parsed[0] if parsed else None


def _is_really_equal(expected: Any, found: Any) -> bool:
    """Checks a match of math-verify's again, by the relative error of the numbers in the two."""
    import sympy

    if expected.has(sympy.UnevaluatedExpr) or found.has(sympy.UnevaluatedExpr):
        return True  # A percentage, which matches both 10 and 0.1.
    tolerance = 1e-5 if expected.has(sympy.Float) or found.has(sympy.Float) else 1e-40
    for equation, other in ((expected, found), (found, expected)):
        if isinstance(equation, sympy.Eq) and not isinstance(other, sympy.Eq | sympy.And):
            # `x = 4` and `2 + 2 = 4` give the answer 4; `x + y = 4` and `3 = 4` do not.
            is_name = isinstance(equation.lhs, sympy.Symbol | sympy.Function | sympy.Tuple)
            holds = is_name or _are_close(_values(equation.lhs), _values(equation.rhs), 1e-5)
            return holds and _are_close(_values(equation.rhs), _values(other), tolerance)
    return _are_close(_values(expected), _values(found), tolerance)


def _are_close(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """Whether each number of either list is close to one of the other. An empty list contradicts nothing."""

    def is_among(value: Any, others: list[Any]) -> bool:
        return any(abs(value - other) <= tolerance * max(abs(value), abs(other)) for other in others)

    if not ours or not theirs:
        return True
    return all(is_among(value, theirs) for value in ours) and all(is_among(value, ours) for value in theirs)


def _values(parsed: Any) -> list[Any]:
    """Returns the finite numbers in an answer, with each variable set to a number that follows from its name."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet):
        return [value for item in parsed for value in _values(item)]
    if isinstance(parsed, sympy.Interval | sympy.Union | sympy.And):
        return [value for item in parsed.args for value in _values(item)]
    if isinstance(parsed, sympy.Rel):
        bounds = [side for side in parsed.args if not isinstance(side, sympy.Symbol)]
        return _values(bounds[0]) if len(bounds) == 1 and not bounds[0].free_symbols else []
    if not isinstance(parsed, sympy.Expr) or isinstance(parsed, sympy.Symbol):
        return []
    point = {symbol: sympy.Rational(sum(symbol.name.lower().encode()), 137) for symbol in parsed.free_symbols}
    value = parsed.doit().subs(point).evalf(60)
    if not (value.is_number and value.is_finite):
        return []
    # A value with no digits of precision is an exact zero that sympy could not prove.
    return [value if getattr(value, "_prec", 60) > 1 else sympy.S.Zero]
