"""Cuts the final answer out of a mathematical solution."""

import re

from open_rl.data.boxed import boxed_answer
from open_rl.data.sections import tagged_answer
from open_rl.rewards.units import DENIES, SHORT_UNITS, changes_the_claim, with_one_text_command

MAX_LENGTH = 2000
_STATEMENT = re.compile(r"(?:final answer(?: is)?\b|answer is\b|answer\**\s*:|####)[\s:*]*", re.IGNORECASE)
_DELIMITED = re.compile(
    r"(?<!\\)\$\$?((?:\\.|[^$\\]){1,2000})\$\$?|\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]", re.DOTALL
)
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:sqrt|sin|cos|tan|log|ln|pi)\b)(?:[a-zA-Z]{3,}|is|of|so|So|to|be|we|We|it|It|in|as|at|by)\b|\n"
)
# The sentence with which Minerva's prompt has a model end. It overrules an earlier box.
_CLOSING = re.compile(r"Final Answer: The final answer is (\$[^\n]{1,2000}?\$)\. I hope it is correct")
# The label may be bold, or within `\text{...}`.
_ANSWER_LINE = re.compile(r"answer\**\s*:[\s*]*(?:\}(?:\\ |\s)*)?", re.IGNORECASE)
_IN_PASSING = re.compile(r"(?<![Ff]inal)(?<=[a-z]) answer")
# A sentence that begins with "Or" goes on with the answer.
_SENTENCE_END = re.compile(
    r"\n|\.\s+(?!Or\b)(?=[A-Z<])|,?\s+(?:since|because)\b|,?(?<!for)(?<!\b(?:at|in|of))\s+which\b"
)
_WITH_WORDS = re.compile(
    rf"(.*?[\d}})$]) ?((?:(?:{SHORT_UNITS})\b(?:\^\{{?[23]\}}?|[²³])?|(?<= )(?:an? )?[a-z]{{3,}})"
    r"(?:[ /](?:[a-z]{2,}|a)){0,6})"
)
_VERB = r"(?:is|are|was|were|be|equals?|costs?|has|have|takes?|needs?|earns?|makes?|pays?|spends?|gets?|weighs?)"
_SENTENCE = re.compile(rf"([A-Za-z].*) {_VERB}(?: equal to)?:? (?!to )(\S.*)")
# What follows one of these only describes the thing that is asked for: "the remainder when n is divided by 7".
_DESCRIPTION = re.compile(r"\b(?:of|when|that|for|with|in|between)\b")
_TWO_CLAUSES = re.compile(rf"\b{_VERB}:? .*(?:[,;] | (?:and|so|then|it) | it$)")
_LEADS_ON = re.compile(rf"(?::|=|\b{_VERB}|\bequal to)[\s*]*$")
_GROUPED_DIGITS = re.compile(r"(?<![\d,.] )(?<![\d,.])[1-9]\d{0,2}(?P<mark>[, ])\d{3}(?:(?P=mark)\d{3})*(?![\d,])")
_NAME = r"(?:\\(?:angle|triangle) ?[A-Z]{1,3}|\\overline\{[A-Z]{2}\}|(?:[A-Z]{1,4}|[a-z])(?:_\w|_\{[\w\\ ]+\})?)"
_NAMED = re.compile(rf"\s*(?:{_NAME}(?:\s*:\s*{_NAME})*|\\d?frac\{{{_NAME}\}}\{{{_NAME}\}})\s*=([^=]+)")
_ORNAMENT = re.compile("[€£¥\u2611\u2705\u2713\u2714\u2728\u2b50\ufe0f\U0001f389\U0001f3af\U0001f44d\U0001f60a]")
_END_OF_BOLD = re.compile(r"(?<=[^\s*])\*\*(?= [a-zA-Z]{2}|[.!\s]*$)")
_FORMULA_WITHOUT_WORDS = re.compile(
    r"(?:\\(?!text)[a-zA-Z]+|[^a-zA-Z<>\[\]])*\d(?:\\(?!text)[a-zA-Z]+|[^a-zA-Z<>\[\]])*"
)
_CONJUNCTION = re.compile(r",?\s*\\text\s*\{\s*(?:and|or)\s*\}\s*|,? +(?:and|or) +")


def marked(text: str) -> str | None:
    """Returns the marked answer: the final boxes, else what is in answer tags, else what follows "the answer is"."""
    if (boxed := boxed_answer(text)) is not None:
        closings = _CLOSING.findall(text, max(text.rfind("\\boxed"), text.rfind("\\fbox")))
        return closings[-1] if closings else boxed
    tagged = tagged_answer(text)
    text = text if tagged is None else tagged
    last_line = text.rstrip().rfind("\n")
    # Above the last line, `####` is a heading.
    statements = [each for each in _STATEMENT.finditer(text) if each[0][0] != "#" or each.start() > last_line]
    if not statements:
        return tagged
    return _first_sentence(text[statements[-1].end() :])


def on_answer_line(text: str) -> str | None:
    """Returns what follows the last "Answer:". If that only leads up to a box, it is the box."""
    lines = list(_ANSWER_LINE.finditer(text))
    if not lines:
        return None
    last = lines[-1]
    rest = text[last.end() :]
    if _IN_PASSING.match(text, max(0, last.start() - 1)) and (boxed := boxed_answer(rest)):
        return boxed  # As after "Let me check the answer:".
    stated = _first_sentence(rest).partition("</answer>")[0]
    if re.search(r"\b(?:or|not)\b", stated):
        return re.sub(r"\\(?:boxed|fbox)", "", stated)  # All of it is the answer, and not just what is boxed.
    has_a_value = re.search(r"\d", stated) and not _LEADS_ON.search(stated)
    return boxed_answer(stated if has_a_value else rest) or stated


def _first_sentence(text: str) -> str:
    rest = text.strip()[: MAX_LENGTH + 1]
    opening = _DELIMITED.match(rest)
    start = opening.end() if opening else 0
    end = _SENTENCE_END.search(rest, start)
    return rest[: end.start()] if end else rest


def last_formula(text: str) -> str:
    """Returns the last piece of mathematics in the text, with or without delimiters, or "" if there is none."""
    text = text[-2 * MAX_LENGTH :].strip()
    if not _PROSE.search(text) or " " not in text:
        return text
    formulas = list(_DELIMITED.finditer(text))
    ending = text[formulas[-1].end() :] if formulas else text
    undelimited = [piece for piece in _PROSE.split(ending) if re.search(r"\d", piece)]
    if undelimited:
        return undelimited[-1].strip(" ,:;!")
    return formulas[-1][0] if formulas else ""


def as_latex(answer: str) -> str:
    """Returns the answer without delimiters, emphasis or thousands marks, and with plain-text maths as LaTeX."""
    answer = answer.strip().strip("*`").removesuffix(".").strip("*` ")
    whole = _DELIMITED.fullmatch(answer)
    answer = (next(filter(None, whole.groups())) if whole else re.sub(r"(?<!\\)\$", "", answer)).strip()
    answer = re.sub(r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3})", "", answer)  # 1{,}000
    answer = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\cdot 10^{\2\3}", answer)  # 1e-05
    answer = re.sub(r"\\?sqrt\(([^()]*)\)", r"\\sqrt{\1}", answer)  # sqrt(2)
    answer = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1", answer)  # 2 pi
    answer = re.sub(r"(\\[dt]?frac) *(\d) +(\d)", r"\1{\2}{\3}", answer)  # \frac 1 2
    answer = re.sub(r"(?<=\d) *: *(?=\d)", ":", answer)  # 2 : 3
    return with_one_text_command(answer)


def without_grouping(answer: str) -> str:
    """Returns `2,350` or `2 350` as one number. Within brackets, or beside other commas, it may be two."""
    joined = _GROUPED_DIGITS.sub(lambda number: number[0].replace(number["mark"], ""), answer)
    return answer if re.search(r"[,(\[]|\\\{", re.sub(r"\\[(\[,]", "", joined)) else joined


def without_name(answer: str) -> str:
    """Returns the right side of `a:b = 2:9` or `AB = 5`, where the left only names what is asked for."""
    named = _NAMED.fullmatch(as_latex(answer))
    return named[1] if named and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", named[1]) else answer


def with_plain_variables(answer: str) -> str:
    """Returns `2\\mathrm{R}` as `2 R`. Scanned problems often have their variables upright."""
    return re.sub(r"\\mathrm\s*\{[ ~]?([a-zA-Z])\}", r" \1", answer)


def as_list(answer: str) -> str:
    """Returns `1 and 2` or `x = 1 or x = 2` with commas. Between anything else, "and" and "or" may differ."""
    parts = _CONJUNCTION.split(answer)
    variables = set(re.findall(r"\b([a-zA-Z]) *=", answer))
    values = [re.sub(r"\b[a-zA-Z] *=", "", part) for part in parts]
    are_numbers = all(
        _FORMULA_WITHOUT_WORDS.fullmatch(value) and not re.search(r"\\[lgn]e|\\in", value) for value in values
    )
    return ", ".join(parts) if are_numbers and len(variables) < 2 else answer


def without_sentence(answer: str) -> str:
    """Returns the value without its ornaments, or a plain sentence that ends with it."""
    answer = " ".join(_END_OF_BOLD.sub("", _ORNAMENT.sub(" ", answer)).split())
    # After a number, `!` is a factorial.
    answer = re.sub(r"(?<=[a-z]{3})!$|(?<!\.)\.$", "", answer)
    if (sentence := _SENTENCE.fullmatch(answer)) and _only_names_a_thing(sentence[1]):
        return sentence[2]
    return answer


def bare_value(answer: str) -> str:
    """Returns the answer without its sentence and its unit."""
    answer = without_sentence(answer)
    if (unit := _WITH_WORDS.fullmatch(answer)) and not changes_the_claim(unit[2]):
        answer = unit[1]
    return answer


def _only_names_a_thing(subject: str) -> bool:
    """Whether a sentence with this subject claims the value at its end, and no other. "Half of the area" does not."""
    head = re.sub(r"\b[Tt]he (?:least|most)\b", "", _DESCRIPTION.split(subject)[0])
    has_a_value = re.search(r"[=<>]|\d", _DELIMITED.sub(_unless_a_name, head)) or _TWO_CLAUSES.search(subject)
    return not (has_a_value or DENIES.search(subject) or changes_the_claim(head))


def _unless_a_name(formula: re.Match) -> str:
    """A formula such as `$a_1$` is a name, and is left out. One such as `$16$` or `$x + 1$` stays."""
    return "0" if re.search(r"^\W*\d|[-+=<>]", formula[0]) else ""


def has_words(answer: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|\\text", with_one_text_command(answer)))
