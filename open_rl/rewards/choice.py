"""The verifier for multiple choice: the letter that a completion ends on, unless it hedges between letters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from open_rl.data.boxed import boxes
from open_rl.data.choices import LETTERS
from open_rl.data.sections import without_thinking
from open_rl.rewards.letters import JOINER, as_compared, chosen_letter, split_letter, without_markup

_MOST_CHARACTERS = 6000  # Only the end of a longer text is searched, which bounds the time.
_CHARACTERS_AFTER_A_MARK = 1000
_TAGGED = re.compile(r"<(answer|choice|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_STATEMENT = re.compile(
    r"""(?<!wrong\ )(?<!incorrect\ )
    (?: (?<![a-z])
        (?:answer(?:\ to\ \w+\ (?:question|problem))?|(?:correct|right|best|final)\ (?:option|choice|letter|statement))
        [*_"]*\s*
        (?:(?:is|(?:would|will|must|should)\ be)\b\s*[:,]?|:)
      | (?m:^)[#*\ ]{1,9}(?:final\ |correct\ )?answer[*\ ]*\n
      | \bans(?:wer)?[ .:=-]+(?=(?:(?:option|choice)\ )?\(?[a-z]\W*\Z)
      | \b(?:I\ (?:would\ |will\ )?(?:choose|pick|select)|selected)\b\s*:?
      | \#\#\#\#(?=[^\n]*\s*\Z)
      | 答案(?:是|为)?[:\uff1a]?
    )[\s*_]*""",
    re.IGNORECASE | re.VERBOSE,
)
_CALLED_RIGHT = re.compile(r"\b([A-Z])\W{0,3} is (?:the )?(?:correct|right|best|answer)\b(?! (?:only|if|when)\b)")
_OFFERED_BEFORE = re.compile(rf"(?<![\w'])([A-HJ-Z])\W*{JOINER}\W*$")
# With no other words than these between two answers, the second is another guess, and no correction.
_NO_REASON = re.compile(
    rf"{JOINER}|\b(?:the|is|it|be|could|might|may|option|answer|correct|right|[a-z])\b|\W", re.IGNORECASE
)


@dataclass(frozen=True)
class Key:
    """The right letter, with the texts of A, B and so on."""

    letter: str
    options: tuple[str, ...]


class _Mark(NamedTuple):
    """A place where the completion gives an answer."""

    start: int
    end: int
    letter: str | None
    """None for one that hedges."""


def right_letter(ground_truth: str) -> str:
    found = re.fullmatch(r"\(? ?([A-Za-z]) ?[).]?", without_markup(ground_truth))
    if not found:
        raise ValueError(
            f"the choice verifier needs the right option, but {ground_truth!r:.80} names none. Give its letter. "
            "Beside a choices column, its text will do, or its number counted from 0"
        )
    return found[1].upper()


def choice(completion: str, ground_truth: str | Key) -> float:
    key = ground_truth if isinstance(ground_truth, Key) else Key(right_letter(ground_truth), ())
    text = without_thinking(completion).strip()
    ending = text[-_MOST_CHARACTERS:]
    marks = _marks(ending, key.options)
    letter = _last_unless_hedged(marks, ending, key.options) if marks else _unmarked(text, key.options)
    return float(letter == key.letter)


def _marks(text: str, options: Sequence[str]) -> list[_Mark]:
    """Returns the boxes, tags and statements that name an option, in their order."""
    marks = []
    enclosed = [(box.start, box.end, box.content) for box in boxes(text)]
    enclosed += [(tag.start(), tag.end(), tag[2]) for tag in _TAGGED.finditer(text)]
    for statement in _STATEMENT.finditer(text):
        rest = text[statement.end() : statement.end() + _CHARACTERS_AFTER_A_MARK].partition("</")[0]
        if _names_an_option(rest, options):
            marks.append(_Mark(statement.start(), statement.end(), _letter_of(rest, options)))

    # Before an answer, "A is correct" only weighs an option, as on the way to "all of the above".
    starts = [mark.start for mark in marks]
    starts += [start for start, _, content in enclosed if _names_an_option(content, options)]
    for said in _CALLED_RIGHT.finditer(text, max(starts, default=0)):
        if said[1] != "I":
            enclosed.append((said.start(), said.end(), said[1]))

    for start, end, content in enclosed:
        if _names_an_option(content, options):
            letter = _letter_of(content, options)
            if letter and _offers_another(letter, text[:start], text[end:], options):
                letter = None
            marks.append(_Mark(start, end, letter))
        elif re.fullmatch(r"(?:[A-Z]\W*){2,}", without_markup(content)):  # Several letters in one box.
            marks.append(_Mark(start, end, None))
    return sorted(marks, key=lambda mark: mark.start)


def _offers_another(letter: str, before: str, after: str, options: Sequence[str]) -> bool:
    """Whether the text around a marked letter offers another, as in `\\boxed{A} or C` and `C or \\boxed{A}`."""
    if chosen_letter(f"({letter}) ; {after[:_CHARACTERS_AFTER_A_MARK]}", options) is None:
        return True
    offered = _OFFERED_BEFORE.search(without_markup(before[-40:]))
    return bool(offered and "or" in offered[0] and offered[1] != letter)


def _last_unless_hedged(marks: list[_Mark], text: str, options: Sequence[str]) -> str | None:
    """Returns the last mark's letter, or None if another letter comes before it with no reason between the two."""
    last = marks[-1]
    following = last
    for mark in reversed(marks[:-1]):
        between = as_compared(text[mark.end : following.start])
        for option in sorted(map(as_compared, options), key=len, reverse=True):
            between = re.sub(rf"(?<!\w){re.escape(option)}(?!\w)", " ", between)
        if _NO_REASON.sub("", between):
            break
        if mark.letter != last.letter:
            return None
        following = mark
    return last.letter


def _unmarked(text: str, options: Sequence[str]) -> str | None:
    """Returns the letter on the first or the last line of a text without marks. A list of options gives None."""
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1:  # Small letters number the steps of a solution.
        lines = ["" if re.match(r"\(?[a-z]\) ", line) else line for line in lines]
    bare_letters = [line for line in lines if re.fullmatch(r"\W*[A-Z]\W*", line)]
    if bare_letters and bare_letters == lines[-1:] and "\\boxed" not in text and text.endswith(f"\n\n{lines[-1]}"):
        return _letter_of(lines[-1], options)  # It stands apart, so it may follow a discussion of each option.
    named = {_letter_of(line, options) for line in lines if _names_an_option(line[:_CHARACTERS_AFTER_A_MARK], options)}
    if len(named) != 1 or "\\boxed" in text:
        return None
    if _names_an_option(lines[0], options):
        return _letter_of(text[:_CHARACTERS_AFTER_A_MARK], options)
    return _letter_of(lines[-1], options) if _names_an_option(lines[-1], options) else None


def _names_an_option(answer: str, options: Sequence[str]) -> bool:
    return bool(split_letter(answer, options) or _by_text(answer, options))


def _letter_of(answer: str, options: Sequence[str]) -> str | None:
    found = split_letter(answer, options)
    if found and not found.rest.strip():
        return found.letter
    return _by_text(answer, options) or chosen_letter(answer, options)


def _by_text(answer: str, options: Sequence[str]) -> str | None:
    """Returns the letter of the one option whose text the answer is, with nothing after it."""
    written = as_compared(answer)
    letters = [letter for letter, text in zip(LETTERS, options, strict=False) if as_compared(text) == written]
    return letters[0] if written and len(letters) == 1 else None
