"""Finds the phrases that have become more or less common in the answers."""

import math
import re
from collections import Counter
from typing import NamedTuple

NUMBER = "\ue000"
"""Stands for any number in a phrase, so that "7 + 7" and "8 + 4" can be one. No text has this character."""

# Chinese and Japanese have no spaces, so each of their characters counts as a word. A tag stays whole.
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"</?\w+>|\\?{_LETTER}+(?:['\u2019]{_LETTER}+)?|[{_UNSPACED}{NUMBER}]|[^\w\s<{NUMBER}]+|<")
_PUNCTUATION = set(".,:;!?\u3001\u3002\uff0c")
_DIGITS = re.compile(r"\b\d+\b")
_MOST_WORDS = 5
_SMALLEST_CHANGE = 0.1
_STANDARD_ERRORS = 4
"""How large a change must be. It is high because thousands of phrases are tried, and some differ by chance."""
_SHOWN = 3

# Candidates come from both ends of some of the answers, so that the cost hardly grows with the eval.
_SKIMMED_ANSWERS = 200
_SKIMMED_CHARACTERS = 600
_CANDIDATES = 8


class Phrase(NamedTuple):
    """A phrase, with the share of the answers that have it before and after."""

    text: str
    before: float
    after: float


def changed_phrases(before: list[str], after: list[str], prompts: int) -> tuple[list[Phrase], list[Phrase]]:
    """Returns the phrases that have risen most, and those that have fallen most."""
    early = _skim(before)
    late = _skim(after)
    changes = {text: late.get(text, 0.0) - early.get(text, 0.0) for text in early | late}

    def clearest(direction: int) -> list[Phrase]:
        found = []
        for text in _candidates({text: direction * change for text, change in changes.items()}):
            phrase = Phrase(text, _share_with(text, before), _share_with(text, after))
            if direction * (phrase.after - phrase.before) >= _least_clear_change(phrase, prompts):
                found.append(phrase)
        return sorted(found[:_SHOWN], key=lambda phrase: -abs(phrase.after - phrase.before))

    return clearest(1), clearest(-1)


def _skim(answers: list[str]) -> dict[str, float]:
    """Returns each phrase's share of the skimmed answers."""
    skimmed = answers[:: math.ceil(len(answers) / _SKIMMED_ANSWERS)]
    counts: Counter[str] = Counter()
    for answer in skimmed:
        if len(answer) > 2 * _SKIMMED_CHARACTERS:
            answer = f"{answer[:_SKIMMED_CHARACTERS]}\n{answer[-_SKIMMED_CHARACTERS:]}"
        lines = {*answer.splitlines(), *_DIGITS.sub(NUMBER, answer).splitlines()}
        counts.update(set().union(*map(_phrases_in, lines)) - {NUMBER})
    return {text: count / len(skimmed) for text, count in counts.items()}


def _phrases_in(line: str) -> set[str]:
    words = [word for word in _WORD.finditer(line) if word[0] not in _PUNCTUATION]
    phrases = set()
    for index, first in enumerate(words):
        for last in words[index : index + _MOST_WORDS]:
            phrases.add(line[first.start() : last.end()])
    return phrases


def _candidates(changes: dict[str, float]) -> list[str]:
    """Returns phrases that share no word. A longer one says more, so it wins over a part that changed a bit more."""
    words = {text: _WORD.findall(text.lower()) for text, change in changes.items() if change >= _SMALLEST_CHANGE / 2}

    def rank(text: str) -> tuple[float, int, int, str]:
        marks = sum(word in _PUNCTUATION for word in words[text])
        telling = len(words[text]) - marks - words[text].count(NUMBER)
        return -changes[text] * math.sqrt(telling), marks, -len(words[text]), text

    chosen: list[str] = []
    taken: set[str] = set()
    for text in sorted(words, key=rank):
        if len(chosen) < _CANDIDATES and taken.isdisjoint(words[text]):
            chosen.append(text)
            taken |= set(words[text]) - _PUNCTUATION
    return chosen


def _share_with(phrase: str, answers: list[str]) -> float:
    """Returns the share of the answers that have the phrase, in whole words: "add" is not in "addition"."""
    start = f"(?<!{_LETTER})" if re.match(_LETTER, phrase[0]) else ""
    end = f"(?!{_LETTER})" if re.match(_LETTER, phrase[-1]) else ""
    pieces = phrase.split(NUMBER)
    whole = re.compile(start + _DIGITS.pattern.join(map(re.escape, pieces)) + end)
    longest = max(pieces, key=len)  # Looking for this is far quicker than the pattern.
    return sum(longest in answer and whole.search(answer) is not None for answer in answers) / len(answers)


def _least_clear_change(phrase: Phrase, prompts: int) -> float:
    share = (phrase.before + phrase.after) / 2
    return max(_SMALLEST_CHANGE, _STANDARD_ERRORS * math.sqrt(2 * share * (1 - share) / prompts))
