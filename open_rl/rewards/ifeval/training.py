"""The 29 further kinds of instruction in open-instruct's training data.

Each is checked as open-instruct checks it, also where that is laxer or stricter than the instruction's words.
"""

import re
from collections.abc import Callable
from itertools import pairwise

from open_rl.rewards.ifeval.paper import CHECKS as PAPER_CHECKS
from open_rl.rewards.ifeval.paper import divided, holds, mentions, sentences

_TOKEN = re.compile(r"\w+(?:[-.,]\w+)*|'\w+|[^\w\s]")


def _tokens(text: str) -> list[str]:
    """Returns the words and the punctuation marks, which count as words."""
    return _TOKEN.findall(text)


def _is_copy(text: str, prompt_to_repeat: str) -> bool:
    return text.strip().lower() == prompt_to_repeat.strip().lower()


def _varies_phrase(text: str, phrase: str, small_n: int) -> bool:
    """Whether the phrase occurs `small_n` times, each time with exactly one word changed."""
    words = phrase.split()
    found = [each.split() for each in re.findall(f"{re.escape(words[0])} .*? {re.escape(words[-1])}", text)]
    changes = [sum(map(str.__ne__, each, words)) if len(each) == len(words) else 0 for each in found]
    return changes == [1] * int(small_n)


def _joined_by_hyphens(text: str) -> bool:
    return all(
        part == sentence for part, sentence in zip(text.split("-"), sentences(text.replace("-", " ")), strict=False)
    )


def _no_consecutive_initials(text: str) -> bool:
    return all(ord(after) - ord(before) != 1 for before, after in pairwise(word.lower()[0] for word in text.split()))


def _starts_with(text: str, first_word: str) -> bool:
    return [word.lower() for word in text.split()[:1]] == [first_word.strip().lower()]


def _ends_with(text: str, last_word: str) -> bool:
    return [re.sub(r"\W", "", word).lower() for word in text.split()[-1:]] == [last_word.strip().lower()]


def _wraps_bigrams(text: str) -> bool:
    words = text.split()
    return all(
        first.startswith("<<") and second.endswith(">>") for first, second in zip(words[::2], words[1::2], strict=False)
    )


def _copies(text: str, prompt_to_repeat: str, N: int) -> bool:
    parts = text.split("******")
    return len(parts) == int(N) and all(_is_copy(part, prompt_to_repeat) for part in parts)


def _has_composition(text: str, n_sent: int, n_words: int) -> bool:
    """Whether there are 3 paragraphs, each of `n_sent` sentences of `n_words` words."""
    # The instruction names the divider `* * *`, and open-instruct looks for `***`. Either counts.
    paragraphs = divided(text.replace("* * *", "***"), "***") or []
    lengths = [[len(_tokens(sentence)) for sentence in sentences(paragraph)] for paragraph in paragraphs]
    return lengths == [[n_words] * int(n_sent)] * 3


def _has_word_at(text: str, keyword: str, n: int, m: int) -> bool:
    """Whether word `m` of sentence `n` is the keyword. Slices are empty where the text is too short."""
    sentence = " ".join(sentences(text)[int(n) - 1 : int(n)])
    return _tokens(sentence)[int(m) - 1 : int(m)] == [keyword.strip()]


def _ends_as_it_starts(text: str) -> bool:
    tokens = _tokens(text.lower())
    return len(tokens) > 1 and tokens[0] == tokens[-1]


CHECKS: dict[str, Callable[..., bool]] = {
    "copy:repeat_phrase": _varies_phrase,
    "copy:copy": _is_copy,
    "copy:copying_simple": _is_copy,
    "copy:copying_multiple": _copies,
    "new:copy_span_idx": lambda text, prompt_to_repeat, n_start, n_end: _is_copy(
        text, prompt_to_repeat[int(n_start) : int(n_end)]
    ),
    "detectable_format:sentence_hyphens": _joined_by_hyphens,
    "detectable_format:square_brackets": lambda text: all(word[0] + word[-1] == "[]" for word in text.split()),
    "detectable_format:bigram_wrapping": _wraps_bigrams,
    "keywords:no_adjacent_consecutive": _no_consecutive_initials,
    "keywords:word_once": lambda text, keyword: mentions(text, keyword.strip()) == 1,
    "keywords:word_count_different_numbers": PAPER_CHECKS["keywords:frequency"],
    "keywords:exclude_word_harder": lambda text, keyword, instruction=None: f" {keyword.strip()} " not in text,
    "keywords:palindrome": lambda text: any(word == word[::-1] for word in text.split()),
    "keywords:keyword_specific_position": _has_word_at,
    "keywords:start_end": _ends_as_it_starts,
    "paragraphs:paragraphs": lambda text: len(divided(text, "***") or []) == 2,
    "paragraphs:paragraphs2": lambda text: len(divided(text, "\n\n") or []) == 2,
    "first_word:first_word_answer": _starts_with,
    "first_word:first_word_sent": lambda text, first_word: all(
        _starts_with(each, first_word) for each in sentences(text)
    ),
    "last_word:last_word_answer": _ends_with,
    "last_word:last_word_sent": lambda text, last_word: all(_ends_with(each, last_word) for each in sentences(text)),
    "punctuation:punctuation_dot": lambda text: "." not in text,
    "punctuation:punctuation_exclamation": lambda text: "!" not in text,
    "letters:letter_counting": lambda text, N, relation: holds(len(re.findall("[a-zA-Z]", text)), relation, N),
    "letters:letter_counting2": PAPER_CHECKS["keywords:letter_frequency"],
    "count:lowercase_counting": lambda text, N: len(re.findall(r"\b[a-z]+\b", text)) <= N,
    "count:counting_composition": _has_composition,
    "count:count_unique": lambda text: len(tokens := _tokens(text)) == len(set(tokens)),
    "count:count_increment_word": lambda text, keyword1, keyword2: (
        (mentions(text, keyword1.strip()), mentions(text, keyword2.strip())) == (1, 2)
    ),
}
