"""The 25 checks of open-instruct's older rows, which name one under `func_name`. Several differ from the paper's."""

import re
from collections.abc import Callable

from open_rl.rewards.ifeval.paper import CHECKS as PAPER_CHECKS
from open_rl.rewards.ifeval.paper import is_json, mentions, sentences

QUANTIFIERS = ("at least", "at most", "around")


def _fits(count: int, N: int, quantifier: str, slack: int | None = None) -> bool:
    if quantifier == "around":
        return abs(count - N) <= (slack or max(1, round(N / 10)))
    return count >= N if quantifier == "at least" else count <= N


def _has_paragraphs(text: str, N: int) -> bool:
    paragraphs = text.split("* * *")
    return len(paragraphs) == int(N) and all(part.strip() for part in paragraphs)


def _paragraph_starts_with(text: str, N: int, first_word: str, i: int) -> bool:
    paragraphs = text.split("\n\n")
    return 1 <= i <= len(paragraphs) == N and paragraphs[int(i) - 1].strip().startswith(first_word)


def _has_sections(text: str, N: int, section_splitter: str) -> bool:
    sections = text.count(section_splitter)
    if not text.startswith(section_splitter):  # What comes before the first splitter is a section too.
        sections += 1
    return sections == N


def _has_two_responses(text: str) -> bool:
    parts = [part.strip() for part in text.split("******")]
    return len(parts) == len(set(parts)) == 2


CHECKS: dict[str, Callable[..., bool]] = {
    "verify_keywords": lambda text, keyword_list: all(mentions(text, word) for word in keyword_list),
    "verify_keyword_frequency": lambda text, word, N: re.findall(r"\w+", text.lower()).count(word.lower()) == N,
    "validate_forbidden_words": lambda text, forbidden_words: not any(mentions(text, word) for word in forbidden_words),
    "verify_letter_frequency": lambda text, letter, N: text.count(letter) == N,
    "validate_response_language": PAPER_CHECKS["language:response_language"],
    "verify_paragraph_count": _has_paragraphs,
    "validate_word_constraint": lambda text, N, quantifier: _fits(len(text.split()), N, quantifier),
    "verify_sentence_constraint": lambda text, N, quantifier: _fits(len(sentences(text)), N, quantifier, slack=1),
    "validate_paragraphs": _paragraph_starts_with,
    "verify_postscript": lambda text, postscript_marker: bool(text.partition(postscript_marker)[2].strip()),
    "validate_placeholders": lambda text, N: len(re.findall(r"\[[^\[\]\n]*\]", text)) >= N,
    "verify_bullet_points": lambda text, N: sum(line.lstrip()[:1] in ("*", "-") for line in text.split("\n")) == N,
    "validate_title": lambda text: bool(re.search(r"<<[^\n<]*>>", text)),
    "validate_choice": lambda text, options: any(option in text for option in options),
    "validate_highlighted_sections": lambda text, N: sum(line.count("*") // 2 for line in text.split("\n")) >= N,
    "validate_sections": _has_sections,
    "validate_json_format": is_json,
    "validate_repeat_prompt": lambda text, original_prompt: text.startswith(original_prompt),
    "validate_two_responses": _has_two_responses,
    "validate_uppercase": lambda text: text == text.upper(),
    "validate_lowercase": lambda text: text == text.lower(),
    "validate_frequency_capital_words": lambda text, N, quantifier: _fits(
        len(re.findall(r"\b[A-Z]+\b", text)), N, quantifier
    ),
    "validate_end": lambda text, end_phrase: text.endswith(end_phrase),
    "validate_quotation": lambda text: text.startswith('"') and text.endswith('"'),
    "validate_no_commas": PAPER_CHECKS["punctuation:no_comma"],
}
