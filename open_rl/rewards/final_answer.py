"""Cuts the final answer out of a mathematical solution."""

import re

from open_rl.data.boxed import boxed_answer
from open_rl.rewards.sections import tagged_answer

MAX_LENGTH = 2000
_STATEMENT = re.compile(r"(?:final answer(?: is)?\b|answer is\b|answer\**\s*:|####)[\s:*]*", re.IGNORECASE)
_DELIMITED = re.compile(r"\$\$?([^$]{1,2000})\$\$?|\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]", re.DOTALL)
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:sqrt|sin|cos|tan|log|ln|pi)\b)(?:[a-zA-Z]{3,}|is|of|so|So|to|be|we|We|it|It|in|as|at|by)\b|\n"
)
_SENTENCE_END = re.compile(r"\n|\.\s+(?=[A-Z])|,?\s+(?:since|because|which)\b")
# Words after a number that change what is claimed, unlike a unit.
_NO_UNIT = re.compile(r"\d|\b(or|and|not|hundred|thousand|[mb]illion|trillion|dozen)\b", re.IGNORECASE)
_UNIT = re.compile(
    r"(?<=\S)\s*\\(?:text|mbox|mathrm)\s*\{([^{}]*)\}(?:\^\{?\d\}?)?$|(?<=[\d}]) ((?:[a-z]{3,} ?){1,3})$"
)
# Two letters after a number are a unit only if they are one of these. `2 xy` is a product.
_SHORT_UNITS = "cm|mm|km|kg|mg|ml|mL|ft|lb|oz|hr|mi|yd|sq"
_WITH_WORDS = re.compile(
    rf"(.*?[\d}})$]) ?((?:(?:{_SHORT_UNITS})\b(?:\^\{{?[23]\}}?|[²³])?|(?<= )[a-z]{{3,}})"
    r"(?:[ /](?:[a-z]{2,}|a)){0,6})"
)
_SENTENCE = re.compile(r"([A-Za-z][A-Za-z' ,]*?) (?:is|are|was|were|be|equals?|costs?|has|have|takes?|needs?):? (\S.*)")
# Any of these in a sentence, or after a number, may mean that the number is not what is claimed.
_CHANGES_THE_CLAIM = re.compile(
    r"n't|\b(no|not|never|cannot|neither|nor|or|and|but|if|unless|maybe|perhaps|either|wrong|incorrect|false|than|least"
    r"|most|less|more|fewer|short|off|half|halves|twice|double|thirds?|quarters?|times|multiplied|by|raised"
    r"|plus|minus|over|divided|squared|cubed|factorial|root|power|negative|below|percent|sqrt|sin|cos|tan|log|hundreds?"
    r"|thousands?|\w+illions?|dozens?|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie)ths?"
    r"|hundredths?|thousandths?)\b",
    re.IGNORECASE,
)
_ORNAMENT = re.compile("[€£¥\u2611\u2705\u2713\u2714\u2728\u2b50\ufe0f\U0001f389\U0001f3af\U0001f44d\U0001f60a]")
_END_OF_BOLD = re.compile(r"(?<=[^\s*])\*\*(?= [a-zA-Z]{2}|[.!\s]*$)")
_FORMULA_WITHOUT_WORDS = re.compile(
    r"(?:\\(?!text)[a-zA-Z]+|[^a-zA-Z<>\[\]])*\d(?:\\(?!text)[a-zA-Z]+|[^a-zA-Z<>\[\]])*"
)
_CONJUNCTION = re.compile(r",?\s*\\text\s*\{\s*(?:and|or)\s*\}\s*|,? +(?:and|or) +")


def marked(text: str) -> str | None:
    """The final boxes, else what is in answer tags, else what follows "the answer is"."""
    if (boxed := boxed_answer(text)) is not None:
        return boxed
    tagged = tagged_answer(text)
    text = text if tagged is None else tagged
    last_line = text.rstrip().rfind("\n")
    # Above the last line, `####` is a heading.
    statements = [each for each in _STATEMENT.finditer(text) if each[0][0] != "#" or each.start() > last_line]
    if not statements:
        return tagged
    rest = text[statements[-1].end() :].strip()[: MAX_LENGTH + 1]
    opening = _DELIMITED.match(rest)
    start = opening.end() if opening else 0
    end = _SENTENCE_END.search(rest, start)
    return rest[: end.start()] if end else rest


def last_formula(text: str) -> str:
    text = text[-2 * MAX_LENGTH :].strip()
    if not _PROSE.search(text) or " " not in text:
        return text
    formulas = list(_DELIMITED.finditer(text))
    bare = [
        piece for piece in _PROSE.split(text[formulas[-1].end() :] if formulas else text) if re.search(r"\d", piece)
    ]
    return bare[-1].strip(" ,:;!") if bare else formulas[-1][0] if formulas else ""


def as_latex(answer: str) -> str:
    """Without delimiters, emphasis, thousands marks or a unit, and with plain-text maths written as LaTeX."""
    answer = answer.strip().strip("*").removesuffix(".").strip("* ")
    whole = _DELIMITED.fullmatch(answer)
    answer = (next(filter(None, whole.groups())) if whole else re.sub(r"(?<!\\)\$", "", answer)).strip()
    answer = re.sub(r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3})", "", answer)
    answer = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\cdot 10^{\2\3}", answer)
    answer = re.sub(r"\\?sqrt\(([^()]*)\)", r"\\sqrt{\1}", answer)
    answer = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1", answer)
    unit = _UNIT.search(answer)
    return answer[: unit.start()] if unit and not _NO_UNIT.search(unit[1] or unit[2] or "") else answer


def as_list(answer: str) -> str:
    """Returns `1 and 2` or `x = 1 or x = 2` with commas. Between anything else, "and" and "or" may differ."""
    parts = _CONJUNCTION.split(answer)
    variables = set(re.findall(r"\b([a-zA-Z]) *=", answer))
    values = [re.sub(r"\b[a-zA-Z] *=", "", part) for part in parts]
    are_numbers = all(
        _FORMULA_WITHOUT_WORDS.fullmatch(value) and not re.search(r"\\[lgn]e|\\in", value) for value in values
    )
    return ", ".join(parts) if are_numbers and len(variables) < 2 else answer


def bare_value(answer: str) -> str:
    """Returns the value without its ornaments, its unit, or a plain sentence around it."""
    answer = " ".join(_END_OF_BOLD.sub("", _ORNAMENT.sub(" ", answer)).split())
    # After a number, `!` is a factorial.
    answer = re.sub(r"(?<=[a-z]{3})!$|(?<!\.)\.$", "", answer)
    if (sentence := _SENTENCE.fullmatch(answer)) and not _CHANGES_THE_CLAIM.search(sentence[1]):
        answer = sentence[2]
    if (unit := _WITH_WORDS.fullmatch(answer)) and not _CHANGES_THE_CLAIM.search(unit[2]):
        answer = unit[1]
    return answer


def has_words(answer: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|\\(?:text|mbox|mathrm)", answer))
