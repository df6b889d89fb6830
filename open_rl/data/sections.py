"""The parts of a completion that thinks before it answers. This is the one rule for where thinking begins and ends."""

import re
from collections.abc import Callable
from typing import NamedTuple


class ThinkTags(NamedTuple):
    opening: str
    ending: str


THINK_TAGS = (ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]"))
"""The usual ones, and Mistral's."""
OPENINGS = tuple(tags.opening for tags in THINK_TAGS)
ENDINGS = tuple(tags.ending for tags in THINK_TAGS)

_PAIR_OF = {tag: tags for tags in THINK_TAGS for tag in tags}
_ANY_TAG = "|".join(map(re.escape, _PAIR_OF))
_ANY_ENDING = re.compile("|".join(map(re.escape, ENDINGS)))
# Code and quotations match first, so that a tag within them is passed over.
_TAG_OUTSIDE_CODE = re.compile(rf"```.*?```|`[^`\n]*`|([\"'])(?:{_ANY_TAG})\1|(?P<tag>{_ANY_TAG})", re.DOTALL)


class Thought(NamedTuple):
    """A text that thinks, taken apart. Only the first ending ends the thinking, and any later tag is only text."""

    before: str
    thinking: str
    answer: str
    has_ended: bool
    tags: ThinkTags


def leading_thought(text: str, opens_thinking: bool = False) -> Thought | None:
    """Returns None unless the text begins by thinking. `opens_thinking` says that its prompt has ended within that."""
    if not text.lstrip().startswith(OPENINGS):
        text = with_its_opening(text, opens_thinking)
    for tags in THINK_TAGS:
        if text.lstrip().startswith(tags.opening):
            return _thought_after("", text.lstrip().removeprefix(tags.opening), tags)
    return None


def find_thought(
    text: str, opens_thinking: bool = False, is_data: Callable[[int], bool] | None = None
) -> Thought | None:
    """Also finds thinking that begins after a few words, or in a prompt that we have not seen.

    `is_data` says whether a tag at some place is only text, as one among a call's arguments is.
    """
    if thought := leading_thought(text, opens_thinking):
        return thought
    for found in _TAG_OUTSIDE_CODE.finditer(text):
        if not found["tag"] or (is_data and is_data(found.start())):
            continue
        tags = _PAIR_OF[found["tag"]]
        if found["tag"] == tags.ending:
            return Thought("", text[: found.start()], text[found.end() :], True, tags)
        return _thought_after(text[: found.start()], text[found.end() :], tags)
    return None


def _thought_after(before: str, text: str, tags: ThinkTags) -> Thought:
    thinking, ending, answer = text.partition(tags.ending)
    return Thought(before, thinking, answer, bool(ending), tags)


def without_thinking(text: str) -> str:
    """Returns what follows the thinking. Thinking that never ends leaves only what stood before it."""
    thought = find_thought(text)
    if thought is None:
        return text
    return thought.answer if thought.has_ended else thought.before


def with_its_opening(text: str, opens_thinking: bool) -> str:
    """Returns the completion with the opening tag that its prompt ended in."""
    if not opens_thinking:
        return text
    ending = _ANY_ENDING.search(text)
    return (_PAIR_OF[ending[0]] if ending else THINK_TAGS[0]).opening + text


def open_thinking(prompt: str) -> str:
    """Returns the end of a prompt from its last opening tag on, or nothing if that thinking has ended."""
    start = max(prompt.rfind(opening) for opening in OPENINGS)
    return "" if start < 0 or _ANY_ENDING.search(prompt, start) else prompt[start:]


def tagged_answer(text: str) -> str | None:
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer.strip() if opened and closed else None
