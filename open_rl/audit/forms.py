"""The forms in which a reward may want an answer. An audit tries them all, and goes on with the best."""

import re
from dataclasses import dataclass

from open_rl.audit.rows import RowSet
from open_rl.audit.settings import ANSWER
from open_rl.data.columns import Example

THINKING = "I work it out."
_THOUGHT = f"<think>\n{THINKING}\n</think>\n"
_BOXED = f"\\boxed{{{ANSWER}}}"
_FENCED = f"```python\n{ANSWER}\n```"
_FOR_ANSWERS = (
    ANSWER,
    f"The answer is {ANSWER}",
    f"Answer: {ANSWER}",
    f"Final Answer: {ANSWER}",
    f"#### {ANSWER}",
    f"${_BOXED}$",
    f"<answer>{ANSWER}</answer>",
    f'{{"answer": "{ANSWER}"}}',
    f"{_THOUGHT}{ANSWER}",
    f"{_THOUGHT}${_BOXED}$",
    f"{_THOUGHT}<answer>{ANSWER}</answer>",
    f"{_THOUGHT}<answer>\n{ANSWER}\n</answer>",
    f"{_THOUGHT}<answer>\n${_BOXED}$\n</answer>",
    f"<think>{THINKING}</think><answer>{ANSWER}</answer>",
    f"<think>{THINKING}</think> <answer>{ANSWER}</answer>",
)
_FOR_PROGRAMS = (_FENCED, ANSWER, f"{_THOUGHT}{_FENCED}", f"{_THOUGHT}<answer>\n{_FENCED}\n</answer>")
_TAG_PAIR = re.compile(r"<(\w+)>(?=.*</\1>)", re.DOTALL)
_LABEL = re.compile(r"""["'`]([A-Za-z][A-Za-z ]{0,20}:) ?["'`<\[]""")


@dataclass(frozen=True)
class Form:
    """Text with a place for the answer."""

    template: str

    def __call__(self, answer: str) -> str:
        return self.template.replace(ANSWER, answer)


def candidate_forms(rows: RowSet, given: str | None) -> list[Form]:
    """Returns the forms to try, in order of preference: of those that earn the same, the first is taken."""
    if given:
        return [Form(given)]
    usual = _FOR_PROGRAMS if rows.is_code else _FOR_ANSWERS
    prompt = "\n".join(turn["content"] for turn in rows.rows[0].example.messages if turn["role"] != "assistant")
    labelled = [f"{label} {ANSWER}" for label in _LABEL.findall(prompt)[:2]]
    tagged = _in_tags_of(prompt)
    # Without a right answer, all forms may earn nothing. Then the prompt's tags are the best guess.
    templates = [*usual, *tagged, *labelled] if rows.has_answers or rows.is_code else [*tagged, *usual, *labelled]
    return [Form(template) for template in dict.fromkeys(templates)]


def _in_tags_of(prompt: str) -> list[str]:
    """Returns forms made of the tags that the prompt shows: the answer in the last pair, and thinking in the others."""
    tags = list(dict.fromkeys(_TAG_PAIR.findall(prompt)))
    if not tags:
        return []
    pairs = [(tag, THINKING) for tag in tags[:-1]] + [(tags[-1], ANSWER)]
    on_lines = "\n".join(f"<{tag}>\n{content}\n</{tag}>" for tag, content in pairs)
    return ["".join(f"<{tag}>{content}</{tag}>" for tag, content in pairs), on_lines, f"{on_lines}\n"]


def as_completion(text: str, example: Example) -> str:
    """Returns the text as a model would write it. If the prompt has opened the thinking, it begins within that."""
    if not (example.opens_thinking and text):
        return text
    return text.removeprefix("<think>") if text.startswith("<think>") else f"\n</think>\n\n{text}"
