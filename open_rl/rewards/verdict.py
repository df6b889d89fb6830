"""Reads the judge's score from its reply, without taking one that it only quotes from the sample."""

import json
import re

from open_rl.rewards.outcome import Outcome
from open_rl.rewards.sections import without_thinking

_FENCE = re.compile(r"```(?:json)?\s*(\{.*?\})\s*```", re.DOTALL | re.IGNORECASE)
_OBJECT_START = re.compile(r'\{\s*"(?:reasoning|score)"\s*:', re.IGNORECASE)
_SCORE_KEY = re.compile(r'(?<!\\)"score"\s*:\s*"?(\d+(?:\.\d+)?)(?: ?/ ?10)?"?\s*[,}]', re.IGNORECASE)
_SCORE_LINE = re.compile(
    r"^(?:[^\w\n]*score\W*?[:=][\s*]*)?(\d+(?:\.\d+)?)(?: ?/ ?10)?[\s*.]*$", re.IGNORECASE | re.MULTILINE
)


def read_verdict(reply: str, response: str = "") -> Outcome:
    """The reply must be our JSON, have it at one end or in a fence, or have one score on a line of its own."""
    text = reply.strip() if reply.lstrip().startswith(("{", "```")) else without_thinking(reply).strip()
    scores = _in_whole_object(text) or _beside_prose(text, response) | _on_lines(text, response)
    if len(scores) != 1 or not 0 <= min(scores) <= 10:
        return Outcome(failure="unreadable", detail=f"the judge gave no single score from 0 to 10: {reply!r:.200}")
    return Outcome(min(scores) / 10)


def _in_whole_object(text: str) -> set[float]:
    text = re.sub(r"^```(json)?|```$", "", text).strip()
    try:
        return {float(value) for name, value in json.loads(text).items() if name.lower() == "score"}
    except (ValueError, TypeError, AttributeError, RecursionError):
        # LaTeX's backslashes, a raw newline or a bare quote make it no JSON, but leave the score plain to see.
        is_object = text.startswith("{") and text.endswith("}")
        return set(map(float, _SCORE_KEY.findall(text))) if is_object else set()


def _beside_prose(text: str, response: str) -> set[float]:
    objects = _FENCE.findall(text)
    if not objects and (start := _OBJECT_START.search(text)) and (start.start() == 0 or text.endswith("}")):
        objects = [text[start.start() : text.rfind("}") + 1]]
    scores = {score for each in objects for score in _in_whole_object(each)}
    scores -= set(map(float, _SCORE_KEY.findall(response)))
    # In unfenced prose, nothing shows where a quotation ends, so any other score makes it unclear.
    return scores if "```" in text or not scores else set(map(float, _SCORE_KEY.findall(text)))


def _on_lines(text: str, response: str) -> set[float]:
    """Within a longer reply, a line that the response has too may be a quotation."""
    quotable = set(map(str.strip, response.splitlines())) if "\n" in text else set()
    return {float(line[1]) for line in _SCORE_LINE.finditer(text) if line[0].strip() not in quotable}
