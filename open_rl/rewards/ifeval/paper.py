"""IFEval's 25 kinds of checkable instruction (Zhou et al., 2023), in the paper's strict reading.

The libraries that implement them fetch a sentence splitter from the network, so the checks are written out here.
"""

import json
import re
from collections.abc import Callable

_ABBREVIATION = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|Co|vs|etc|[A-Z])|\b\w\.\w)\.$")


def language_of(text: str) -> str:
    import py3langid

    return py3langid.classify(text.lower())[0]


def holds(count: int, relation: str, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def sentences(text: str) -> list[str]:
    found: list[str] = []
    for piece in re.split(r"(?<=[.!?])[\"')\]*]*\s+", text.strip()):
        if found and _ABBREVIATION.search(found[-1][-8:]):
            found[-1] += f" {piece}"
        else:
            found.append(piece)
    return found


def divided(text: str, divider: str) -> list[str] | None:
    """The parts between dividers. None if one in the middle is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _two_responses(text: str) -> bool:
    parts = divided(text, "******") or []
    return len(parts) == len(set(parts)) == 2


def _nth_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    if len(paragraphs) != num_paragraphs or not 1 <= nth_paragraph <= len(paragraphs):
        return False
    opening = paragraphs[int(nth_paragraph) - 1].split()[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", opening)[0].lower() == first_word.lower()


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_json_in_any_fence(text: str) -> bool:
    return is_json(re.sub(r"^```(json)?|```$", "", text.strip(), flags=re.IGNORECASE))


def _postscript(text: str, postscript_marker: str) -> bool:
    return bool(
        re.search(re.escape(postscript_marker).replace(r"\.", r"\.\s?").removesuffix(r"\s?"), text, re.IGNORECASE)
    )


def _highlights(text: str) -> int:
    spans = [*re.findall(r"\*([^\n*]*)\*", text), *re.findall(r"\*\*([^\n*]*)\*\*", text)]
    return sum(bool(span.strip()) for span in spans)


def mentions(text: str, word: str) -> int:
    return text.lower().count(word.lower())


# Each takes the response, and the instruction's arguments by IFEval's names.
CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(mentions(text, word) for word in keywords),
    "keywords:frequency": lambda text, keyword, relation, frequency: holds(
        mentions(text, keyword.strip()), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) for word in forbidden_words)
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: holds(
        mentions(text, letter), let_relation, let_frequency
    ),
    "language:response_language": lambda text, language: language_of(text) == language.split("-")[0],
    "length_constraints:number_sentences": lambda text, relation, num_sentences: holds(
        len(sentences(text)), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(divided(text, "***") or []) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, relation, num_words: holds(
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
    "detectable_format:json_format": _is_json_in_any_fence,
    "detectable_format:title": lambda text: any(title.strip() for title in re.findall(r"<<([^\n<>]+)>>", text)),
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'".*"', text.strip(), re.DOTALL)),
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: holds(
        sum(word.isupper() for word in re.findall(r"\w+(?:[-.]\w+)*", text)), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and language_of(text) == "en",
    "change_case:english_lowercase": lambda text: text.islower() and language_of(text) == "en",
    "punctuation:no_comma": lambda text: "," not in text,
}
