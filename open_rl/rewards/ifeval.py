"""IFEval's 25 kinds of checkable instruction (Zhou et al., 2023), in the paper's strict reading.

The libraries that implement them fetch a sentence splitter from the network, so the checks are written out here.
"""

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from open_rl.rewards.sections import tagged_answer, without_thinking

_ABBREVIATION = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|Co|vs|etc|[A-Z])|\b\w\.\w)\.$")
_RELATIONS = ("less than", "at least")


def language_of(text: str) -> str:
    import py3langid

    return py3langid.classify(text.lower())[0]


def _holds(count: int, relation: str, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def _sentences(text: str) -> int:
    pieces = re.split(r"(?<=[.!?])[\"')\]*]*\s+", text.strip())
    return 1 + sum(not _ABBREVIATION.search(piece[-8:]) for piece in pieces[:-1])


def _divided(text: str, divider: str) -> list[str] | None:
    """The parts between dividers. None if one in the middle is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _two_responses(text: str) -> bool:
    parts = _divided(text, "******") or []
    return len(parts) == len(set(parts)) == 2


def _nth_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    if len(paragraphs) != num_paragraphs or not 1 <= nth_paragraph <= len(paragraphs):
        return False
    opening = paragraphs[int(nth_paragraph) - 1].split()[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", opening)[0].lower() == first_word.lower()


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(json)?|```$", "", text.strip(), flags=re.IGNORECASE))
    except (ValueError, RecursionError):
        return False
    return True


def _postscript(text: str, postscript_marker: str) -> bool:
    return bool(
        re.search(re.escape(postscript_marker).replace(r"\.", r"\.\s?").removesuffix(r"\s?"), text, re.IGNORECASE)
    )


def _highlights(text: str) -> int:
    spans = [*re.findall(r"\*([^\n*]*)\*", text), *re.findall(r"\*\*([^\n*]*)\*\*", text)]
    return sum(bool(span.strip()) for span in spans)


def _mentions(text: str, word: str) -> int:
    return text.lower().count(word.lower())


# Each takes the response, and the instruction's arguments by IFEval's names.
CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(_mentions(text, word) for word in keywords),
    "keywords:frequency": lambda text, keyword, relation, frequency: _holds(
        _mentions(text, keyword.strip()), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) for word in forbidden_words)
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _holds(
        _mentions(text, letter), let_relation, let_frequency
    ),
    "language:response_language": lambda text, language: language_of(text) == language.split("-")[0],
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _holds(
        _sentences(text), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_divided(text, "***") or []) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _holds(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "length_constraints:nth_paragraph_first_word": _nth_paragraph_first_word,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        len(re.findall(r"^[ \t]*(?:\*[^*]|-)", text, re.MULTILINE)) == num_bullets
    ),
    "detectable_format:constrained_response": lambda text: bool(re.search(r"My answer is (yes|no|maybe)\.", text)),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: _highlights(text) >= num_highlights,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": lambda text: any(title.strip() for title in re.findall(r"<<([^\n<>]+)>>", text)),
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'".*"', text.strip(), re.DOTALL)),
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: _holds(
        sum(word.isupper() for word in re.findall(r"\w+(?:[-.]\w+)*", text)), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and language_of(text) == "en",
    "change_case:english_lowercase": lambda text: text.islower() and language_of(text) == "en",
    "punctuation:no_comma": lambda text: "," not in text,
}


@functools.lru_cache(4096)
def instructions(ground_truth: str) -> list[Callable[[str], bool]]:
    """Reads open-instruct's form: a list whose first item holds parallel lists `instruction_id` and `kwargs`."""
    content: Any = ground_truth
    try:
        for _ in range(3):
            if isinstance(content, str):
                content = _literal(content)
            if isinstance(content, list):
                content = content[0]
        kinds = content.get("instruction_id") or content["instruction_id_list"]
        pairs = [(kind, dict(given or {})) for kind, given in zip(kinds, content["kwargs"], strict=True)]
        pairs[0]
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"an ifeval ground truth holds parallel lists instruction_id and kwargs, but got {ground_truth!r:.80}"
        ) from None
    return [_bind(kind, {name: value for name, value in given.items() if value is not None}) for kind, given in pairs]


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _bind(kind: str, arguments: dict[str, Any]) -> Callable[[str], bool]:
    if kind not in CHECKS:
        raise ValueError(f"ifeval has no instruction {kind}, only the 25 of the IFEval paper. Filter such rows out")
    names = list(inspect.signature(CHECKS[kind]).parameters)[1:]
    if set(arguments) != set(names) or any("relation" in name and arguments[name] not in _RELATIONS for name in names):
        raise ValueError(f"{kind} takes {names}, with relations from {_RELATIONS}, but got {arguments!r:.120}")
    return functools.partial(CHECKS[kind], **arguments)


def followed_share(completion: str, ground_truth: str) -> float:
    checks = instructions(ground_truth)
    text = without_thinking(completion)
    if text.lstrip().startswith("<answer>") and text.rstrip().endswith("</answer>") and text.count("<answer>") == 1:
        text = tagged_answer(text) or ""
    return sum(check(text) for check in checks) / len(checks) if text.strip() else 0.0
