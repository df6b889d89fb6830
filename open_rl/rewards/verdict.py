"""The form of the judge's verdict, and how it is read from a reply without taking one that the sample wrote."""

import json
import re
from dataclasses import dataclass
from typing import Any

from open_rl.data.sections import without_thinking

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_ESCAPE = re.compile(r'\\(["\\])|\\')
_LENIENT = json.JSONDecoder(strict=False, object_pairs_hook=list)


@dataclass(frozen=True)
class Form:
    """A JSON object with the judge's reasoning, and its verdict under `key`."""

    key: str
    json_type: str

    @property
    def response_format(self) -> dict[str, Any]:
        """The schema that a server is to keep to. The reasoning comes first, so that the verdict can follow from it."""
        properties = {"reasoning": {"type": "string"}, self.key: {"type": self.json_type}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}}

    def value_of(self, said: Any) -> float | None:
        """Returns the verdict from 0 to 1, or None if it is none."""
        text = str(said).strip().lower()
        if self.json_type == "boolean":
            return {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}.get(text)
        try:
            score = float(text.replace(" ", "").removesuffix("/10"))
        except ValueError:
            return None
        return score / 10 if 0 <= score <= 10 else None


SCORE = Form("score", "number")
IS_MET = Form("criteria_met", "boolean")


def read_verdict(reply: str, response: str = "", form: Form = SCORE) -> float | None:
    """Returns the reply's one verdict, or None. `response` is the text that was judged.

    A server that keeps to the schema gives one object and nothing else. From another, a verdict amid prose is taken
    too, unless the response has one of its own: then nothing shows whose it is.
    """
    text = reply.strip() if reply.lstrip().startswith(("{", "```")) else without_thinking(reply).strip()
    fenced = _FENCED.fullmatch(text)
    text = _with_plain_backslashes(fenced[1].strip() if fenced else text)
    said = _in_whole_object(text, form)
    if said is None:
        if _mentioned(response, form):
            return None
        said = _mentioned(text, form) or [text]
    elif "reasoning" in text and "".join(text.split()) in "".join(_with_plain_backslashes(response).split()):
        return None  # The judge was talked into copying it.
    values = {form.value_of(each) for each in said}
    return values.pop() if len(values) == 1 else None


def _with_plain_backslashes(text: str) -> str:
    """Doubles each backslash that escapes no quote or backslash, since LaTeX in the reasoning is no valid JSON."""
    return _ESCAPE.sub(lambda found: found[0] if found[1] else r"\\", text)


def _in_whole_object(text: str, form: Form) -> list[Any] | None:
    """Returns all that the object has under the verdict's key, which may be there twice. None if it is no object."""
    try:
        pairs = _LENIENT.decode(text) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return None if pairs is None else [value for name, value in pairs if name.lower() == form.key]


def _mentioned(text: str, form: Form) -> list[str]:
    """Returns each verdict that stands under its key in JSON, or on a line such as `Score: 7`."""
    value = r"[\d.]*\d(?: ?/ ?\d+)?" if form.json_type == "number" else "true|false|yes|no"
    in_json = rf"""["']{form.key}\\*["']\s*:\s*["']?({value})(?!\w)"""
    on_a_line = rf"^[^\w\n]*{form.key}[\s*]*[:=][\s*]*({value})[ *.]*$"
    matches = re.findall(f"{in_json}|{on_a_line}", text, re.IGNORECASE | re.MULTILINE)
    return [from_json or from_a_line for from_json, from_a_line in matches]
