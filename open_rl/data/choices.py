"""Reads a multiple-choice row's options and its right letter, and shows the options in its prompt."""

import hashlib
import re
import string
from typing import Any, NamedTuple

from open_rl.data.cells import as_text, is_blank, structured
from open_rl.data.messages import Message
from open_rl.data.passages import PASSAGE_COLUMNS
from open_rl.data.row import Row
from open_rl.errors import InputError

LETTERS = string.ascii_uppercase
REQUEST = 'End your reply with "Answer: " and the letter of the one right option.'
# A letter or a number is surer than an option's text, so these come before `answer`.
KEY_COLUMNS = ("answerkey", "answer_key", "answer_idx", "answer_index")
OTHER_ANSWER_COLUMNS = ("correct", "correct_answer", "label")
_OPTION_COLUMNS = ("choices", "options", "question.choices")
_WRONG_ANSWER_COLUMNS = ("incorrect_answer_{}", "distractor{}")
_MARKED_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_WAY_OUT = "If these are no options to choose from, set show_choices to false."


class Options(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None
    """What the data calls each, where it says so. The prompt always has letters."""
    are_numbers: bool = False


class Choices(NamedTuple):
    """A row's options, as A, B and so on."""

    texts: list[str]
    answer: Any
    """The right one's letter. Where the row's answer names no option, it stays, for the verifier to refuse."""
    is_named_by_text: bool = False


def read_choices(cells: Row, answer: Any, is_answer_named: bool) -> Choices | None:
    """Returns None for a row without options. `answer` is what it has in one of the usual columns, or the named one."""
    options = _read_options(cells)
    if options is None:
        return None if answer is not None else _from_right_and_wrong_answers(cells)
    if len(options.texts) > len(LETTERS):
        raise InputError(f"{cells.place} has {len(options.texts)} options, and there are 26 letters. {_WAY_OUT}")
    if not is_answer_named:
        key = cells.first(*KEY_COLUMNS).value
        # Beside a letter, an index is not needed, and may count from 1.
        has_letter = isinstance(answer, str) and _MARKED_LETTER.fullmatch(answer) and answer not in options.texts
        if key is not None and not has_letter:
            answer = key
        elif answer is None:
            answer = cells.first(*OTHER_ANSWER_COLUMNS).value
    if answer is None:
        # Many rows have `options` of another kind, such as an environment's.
        return None if "options" in cells else Choices(options.texts, None)
    return _with_answer(options, answer, cells.place)


def with_options(messages: list[Message], texts: list[str], cells: Row) -> list[Message]:
    """Returns the messages with the options after the user's last one, unless they are there already."""
    asked = [number for number, turn in enumerate(messages) if turn["role"] == "user"]
    prompt = " ".join(turn["content"] for turn in messages)
    if not asked or _shows(prompt, texts):
        return messages
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    parts = [messages[asked[-1]]["content"].rstrip(), lines, REQUEST]
    passage = cells.first(*PASSAGE_COLUMNS).value
    if isinstance(passage, str) and passage.strip() not in prompt:  # RACE's questions make no sense without theirs.
        parts.insert(0, passage.strip())
    shown = [dict(turn) for turn in messages]
    shown[asked[-1]]["content"] = "\n\n".join(parts)
    return shown


def _shows(prompt: str, texts: list[str]) -> bool:
    """Whether the prompt already lists every option after its letter."""
    prompt = " ".join(prompt.split())
    for letter, text in zip(LETTERS, texts, strict=False):
        marks = re.finditer(rf"\b{letter}(?:[).:\]]|\*\*| -)[*:]* ?", prompt, re.IGNORECASE)
        if not any(prompt.startswith(" ".join(text.split()), mark.end()) for mark in marks):
            return False
    return True


def _read_options(cells: Row) -> Options | None:
    key, cell = cells.first(*_OPTION_COLUMNS)
    if key is None:
        return _from_lettered_columns(cells)
    options = _as_options(structured(cell))
    if options is not None and len(options.texts) > 1:
        return options
    # A chat completion has `choices` too, which are objects.
    if key == "choices" and (options is not None or isinstance(cell, str)):
        raise InputError(
            f'{cells.place}: choices must be a list of two or more options, such as ["yes", "no"], '
            f"but is {cell!r:.80}. {_WAY_OUT}"
        )
    return None


def _as_options(given: Any) -> Options | None:
    """Takes a list of texts, ARC's labels and texts, or a mapping from letters to texts, which may be in pieces."""
    if isinstance(given, list) and all(isinstance(item, dict) for item in given):
        if all(item.keys() >= {"label", "text"} for item in given):
            given = {item["label"]: item["text"] for item in given}
        else:  # Arrow gives every piece every letter, as None.
            given = {label: text for item in given for label, text in item.items() if text is not None}
    elif isinstance(given, dict) and all(isinstance(given.get(key), list) for key in ("label", "text")):
        given = dict(zip(given["label"], given["text"], strict=False))

    if isinstance(given, dict):
        given = {str(label).upper(): text for label, text in given.items() if text is not None}
        if not all(re.fullmatch(r"[A-Z]|\d\d?", label) for label in given):
            return None
        labels = sorted(given, key=lambda label: label.zfill(2))
        return _of_texts([given[label] for label in labels], labels)
    return _of_texts(given, None) if isinstance(given, list) else None


def _of_texts(items: list[Any], labels: list[str] | None) -> Options | None:
    if any(isinstance(item, list | dict) for item in items):
        return None
    texts = [as_text(item) or "" for item in items]
    # AQuA's options begin with their letters.
    marks = [re.match(rf"\(?{letter}[).:]\s*", text) for letter, text in zip(LETTERS, texts, strict=False)]
    if len(marks) == len(texts) and all(marks):
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
        labels = labels or list(LETTERS[: len(texts)])
    return Options(texts, labels, are_numbers=not any(isinstance(item, str) for item in items))


def _from_lettered_columns(cells: Row) -> Options | None:
    """Takes the columns A, B, C and so on, or `option_a` and so on."""
    for prefix in ("", "option_", "choice_"):
        if not all(prefix + letter in cells for letter in "ab"):
            continue
        texts = []
        for letter in LETTERS.lower():
            if prefix + letter not in cells:
                break
            texts.append(as_text(cells.get(prefix + letter)) or "")
        while texts and not texts[-1]:  # This row has fewer options than others.
            texts.pop()
        # Beside another answer than a letter, the columns a and b may be a sum's terms.
        answer = cells.first(*KEY_COLUMNS, "answer", "ground_truth", *OTHER_ANSWER_COLUMNS).value
        if len(texts) > 1 and (prefix or _MARKED_LETTER.fullmatch(str(answer))):
            return Options([str(text) for text in texts], list(LETTERS[: len(texts)]))
    return None


def _from_right_and_wrong_answers(cells: Row) -> Choices | None:
    """GPQA and SciQ keep the right answer apart. Its place among the options follows from the row's own text."""
    right = as_text(cells.get("correct_answer"))
    if not isinstance(right, str):
        return None
    columns = [name.format(number) for name in _WRONG_ANSWER_COLUMNS for number in range(1, 10)]
    wrong = [str(cells.get(column)).strip() for column in columns if not is_blank(cells.get(column))]
    if not wrong:
        return None
    salt = str(cells.get("question"))
    # A wrong answer that repeats the right one would be right too.
    texts = sorted({right, *wrong}, key=lambda text: hashlib.sha256(ascii((salt, text)).encode()).digest())
    return Choices(texts, LETTERS[texts.index(right)])


def _with_answer(options: Options, answer: Any, place: str) -> Choices:
    """Finds the option that the answer names: by its label, its letter, its number from 0, or its text."""
    texts = options.texts
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, float) and answer.is_integer() and str(answer) not in texts:
        answer = int(answer)  # A column with a gap in it comes back from pandas as reals.
    written = str(as_text(answer))
    marked = _MARKED_LETTER.fullmatch(written)
    label = marked[1].upper() if marked else written
    if options.labels and label in options.labels:
        return Choices(texts, LETTERS[options.labels.index(label)])

    by_text = next((number for number, text in enumerate(texts) if text == written), None)
    if by_text is None:
        by_text = next((number for number, text in enumerate(texts) if text.casefold() == written.casefold()), None)
    if type(answer) is int and not options.are_numbers:
        by_text = None  # MMLU's answer is a number, and its options are text even where they are digits.
    by_place = None
    if marked:
        by_place = LETTERS.index(label)
    elif re.fullmatch(r"[0-9]{1,2}", written):
        by_place = int(written)
    if by_place is not None and by_place < len(texts):
        if by_text in (None, by_place):
            return Choices(texts, LETTERS[by_place])
        raise InputError(
            f"{place}: the answer {written} is the text of option {LETTERS[by_text]}, but may mean option "
            f'{LETTERS[by_place]}. Give the options as {{"A": ..., "B": ...}}, and the answer as a letter.'
        )
    if by_text is not None:
        return Choices(texts, LETTERS[by_text], is_named_by_text=True)
    if marked:
        raise InputError(f"{place} has the answer {written}, but only {len(texts)} options. Mend it. {_WAY_OUT}")
    return Choices(texts, as_text(answer))
