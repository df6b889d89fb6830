"""Compares mathematical answers with math-verify, guarded against its false matches.

Left to itself it matches on a fragment of an answer that has no LaTeX delimiters, and takes any two numbers as equal
that are very small. So the answer is cut out here and parsed whole, and a match is checked again by relative error.
"""

import functools
import logging
import re
from typing import Any

from open_rl.data.boxed import last_boxed
from open_rl.rewards.sections import tagged_answer, without_thinking

_MAX_ANSWER_LENGTH = 2000
_STATEMENT = re.compile(r"(?:final answer(?: is)?|answer is|answer\**\s*:|####)[\s:*]*", re.IGNORECASE)
_DELIMITED = re.compile(r"\$\$?([^$]{1,2000})\$\$?|\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]", re.DOTALL)
_WORD = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:sqrt|sin|cos|tan|log|ln|pi)\b)(?:[a-zA-Z]{3,}|is|of|so|So|to|be|we|We|it|It|in|as|at|by)\b|\n"
)


def strict(completion: str, ground_truth: str) -> float:
    """The answer must be marked as such, or be the whole completion."""
    text = without_thinking(completion)
    return _compare(_marked(text) if _is_marked(text) else text, ground_truth)


def lenient(completion: str, ground_truth: str) -> float:
    """Without a marked answer, the last formula counts."""
    text = without_thinking(completion)
    return _compare(_marked(text) if _is_marked(text) else _last_formula(text), ground_truth)


def _is_marked(text: str) -> bool:
    return last_boxed(text) is not None or tagged_answer(text) is not None or bool(_STATEMENT.search(text))


def _marked(text: str) -> str:
    for answer in (last_boxed(text), tagged_answer(text)):
        if answer is not None:
            return answer
    return re.split(r"\n|\.\s+(?=[A-Z])", _STATEMENT.split(text)[-1].strip(), maxsplit=1)[0]


def _last_formula(text: str) -> str:
    text = text[-2 * _MAX_ANSWER_LENGTH :].strip()
    if not _WORD.search(text) or " " not in text:
        return text
    formulas = list(_DELIMITED.finditer(text))
    bare = [piece for piece in _WORD.split(text[formulas[-1].end() :] if formulas else text) if re.search(r"\d", piece)]
    return bare[-1].strip(" ,:;!") if bare else formulas[-1][0] if formulas else ""


def _bare(answer: str) -> str:
    answer = answer.strip().strip("*").removesuffix(".").strip("* ")
    whole = _DELIMITED.fullmatch(answer)
    answer = next(filter(None, whole.groups())) if whole else re.sub(r"(?<!\\)\$", "", answer)
    return re.sub(r"(?<=\d)(?:,\\!\s*|\{,\})(?=\d{3})", "", answer).strip()


def _compare(answer: str, ground_truth: str) -> float:
    answer, gold = _bare(answer), _bare(last_boxed(ground_truth) or ground_truth)
    if not answer or len(answer) > _MAX_ANSWER_LENGTH:
        return 0.0
    if answer == gold:
        return 1.0
    bases = [re.findall(r"^\w+_\{?(\d+)\}?$", text) for text in (answer, gold)]
    if all(bases) and bases[0] != bases[1]:  # The parser drops a numeral's base.
        return 0.0
    expected, found = _parse(gold), _parse(answer)
    if expected is None or found is None:
        return float("".join(answer.split()) == "".join(gold.split()))

    from math_verify import verify

    # The worker's own deadline is the time limit: math-verify's would score a slow right answer as wrong.
    return float(verify(expected, found, timeout_seconds=None) and _is_really_equal(expected, found))


@functools.lru_cache(4096)
def _parse(latex: str) -> Any:
    """None for what is not mathematics. Only the LaTeX parser is used, since the other one evaluates Python."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    latex = re.sub(
        r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1", re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", latex)
    )
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    parsed = parse(
        rf"\boxed{{{latex}}}", config, fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    return parsed[0] if parsed else None


def _is_really_equal(expected: Any, found: Any) -> bool:
    import sympy

    if isinstance(found, sympy.Eq) and not isinstance(expected, sympy.Eq | sympy.And):
        if found.lhs.free_symbols and not isinstance(found.lhs, sympy.Symbol | sympy.Function):
            return False  # `3x + 4y = 0` is not the answer 0.
        found = found.rhs
    elif isinstance(expected, sympy.Eq) and not isinstance(found, sympy.Eq | sympy.And):
        expected = expected.rhs
    if expected.has(sympy.UnevaluatedExpr) or found.has(sympy.UnevaluatedExpr):
        return True  # A percentage, which matches both 10 and 0.1.
    ours, theirs = _values(expected), _values(found)
    tolerance = 1e-5 if expected.has(sympy.Float) or found.has(sympy.Float) else 1e-40
    return all(
        any(abs(value - other) <= tolerance * max(abs(value), abs(other)) for other in others)
        for values, others in ((ours, theirs), (theirs, ours))
        for value in values
        if others
    )


def _values(parsed: Any) -> list[Any]:
    """The finite numbers in an answer, with each variable set to a number that follows from its name."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet):
        return [value for item in parsed for value in _values(item)]
    if isinstance(parsed, sympy.Eq) and isinstance(parsed.lhs, sympy.Symbol) and not parsed.rhs.free_symbols:
        return _values(parsed.rhs)
    if not isinstance(parsed, sympy.Expr) or isinstance(parsed, sympy.Symbol):
        return []
    point = {symbol: sympy.Rational(sum(symbol.name.lower().encode()), 137) for symbol in parsed.free_symbols}
    value = parsed.doit().subs(point).evalf(60)
    # A value with no digits of precision is an exact zero that sympy could not prove.
    return [value if getattr(value, "_prec", 60) > 1 else sympy.S.Zero] if value.is_number and value.is_finite else []
