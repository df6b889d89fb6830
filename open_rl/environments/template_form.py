"""Finds out how a chat template writes an episode, by rendering small conversations and parsing them back."""

import os
import re
import weakref
from dataclasses import dataclass
from typing import Any

from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.sections import THINK_TAGS, ThinkTags
from open_rl.environments.parsers import PARSERS, Call
from open_rl.errors import InputError

IN_CONTENT = "content"

_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# For a template that never writes a call itself, but tells the model how to.
_FORMS_IN_INSTRUCTIONS = {
    "<function=": "vllm_qwen3_xml",
    "<function_calls>": "vllm_olmo3",
    "<tool_call>": "vllm_hermes",
}

_TOOL = "probe_12345"
_PARAMETER = "parameter_12345"
_SCHEMA = {
    "type": "function",
    "function": {
        "name": _TOOL,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {_PARAMETER: {"type": "string", "description": "A."}},
            "required": [],
        },
    },
}
_CALL = Call(_TOOL, {_PARAMETER: "Argument 12345"})
_THOUGHT = "Thought 12345"
_QUESTION = {"role": "user", "content": "Question 12345"}
_ANSWER = {"role": "assistant", "content": "Answer 12345"}
_RESULT = {"role": "tool", "name": _TOOL, "content": "Result 12345"}


@dataclass(frozen=True)
class TemplateForm:
    """What a template does with each part of an episode."""

    parser: str | None
    """The parser that reads the template's own form of calls. None if it has no form, or one that we cannot read."""
    shows_schemas: bool
    writes_calls: bool
    """Whether it shows a message's `tool_calls`."""
    needs_tool_calls: bool
    """Whether a call must be given as `tool_calls`, since the same text in `content` would lead to another prompt."""
    shows_results: bool
    """Whether it shows a tool's message after a call that is given as text."""
    shows_later_questions: bool
    refuses_empty_turns: bool
    thinking_field: str | None
    """Where a message's thinking must be: in this field, or `IN_CONTENT`. None if it would be shown as an answer."""
    think_tags: ThinkTags | None
    """None for a template that knows no thinking."""
    empty_thinking: str
    """What it writes before an answer that has no thinking. Empty unless its model begins every turn by thinking."""
    sample_call: str
    """A call as it writes one, of the tool NAME with one ARGUMENT. Empty if it writes none that we read."""
    framing: str
    """A plain conversation as it is rendered, and so with every marker of a turn."""


_forms: weakref.WeakKeyDictionary[PromptEncoder, TemplateForm] = weakref.WeakKeyDictionary()


def form_of(encoder: PromptEncoder) -> TemplateForm:
    """Probes the template the first time that it is asked."""
    if encoder not in _forms:
        _forms[encoder] = _probed_form(encoder)
    return _forms[encoder]


def _probed_form(encoder: PromptEncoder) -> TemplateForm:
    probe = _Probe(encoder)
    source = "" if encoder.is_plain else encoder.all_templates
    tags = next((tags for tags in THINK_TAGS if tags.opening in source or tags.ending in source), None)
    turn = probe.turn_with_a_call()
    writes_calls = _CALL.arguments[_PARAMETER] in turn
    parser, call_text = _reader_of(turn) if writes_calls else (_form_in_instructions(source), "")
    conversation = [_QUESTION, _ANSWER, {"role": "user", "content": "Question 67890"}]
    with_system = [{"role": "system", "content": "Be brief."}, *conversation]
    return TemplateForm(
        parser=parser,
        shows_schemas=_TOOL in probe.render([_QUESTION], tools=[_SCHEMA]),
        writes_calls=writes_calls,
        needs_tool_calls=bool(call_text) and not probe.takes_as_text(call_text),
        shows_results=_RESULT["content"] in probe.render([_QUESTION, _ANSWER, _RESULT]),
        shows_later_questions="Question 67890" in probe.render(conversation),
        refuses_empty_turns=not probe.render([_QUESTION, {**_ANSWER, "content": ""}, conversation[-1]]),
        thinking_field=probe.thinking_field(tags or THINK_TAGS[0]),
        think_tags=tags,
        empty_thinking=probe.empty_thinking(tags) if tags else "",
        sample_call=call_text.replace(_TOOL, "NAME").replace(_PARAMETER, "ARGUMENT"),
        framing=probe.render(with_system) or probe.render(conversation),
    )


def as_tool_calls(calls: list[Call]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls, and gives each result its call's number. Mistral's templates insist on nine characters."""
    numbered = []
    count = 0
    unanswered: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [f"call{number:05}" for number in range(count, count + len(calls))]
            count += len(calls)
            calls = [{"id": own, **call} for own, call in zip(unanswered, calls, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        numbered.append(message)
    return numbered


class _Probe:
    """Renders made-up conversations, to see what one template does with them."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def render(self, messages: list[Message], **variables: Any) -> str:
        """Returns the messages as the template writes them, or an empty text if it refuses."""
        example = Example(messages, None, None, None, is_chat=True, columns={})
        try:
            return self._encoder.text_of(example, messages, variables)
        except InputError:
            return ""

    def turn_with_a_call(self) -> str:
        """Returns what the template writes between a question's prompt and the result of a call."""
        prompt = self.render([_QUESTION], tools=[_SCHEMA])
        text = self._with_a_call()
        if _QUESTION["content"] not in text:
            return ""
        _, _, rest_of_prompt = prompt.partition(_QUESTION["content"])
        _, _, rest_of_text = text.partition(_QUESTION["content"])
        shared = os.path.commonprefix([rest_of_prompt, rest_of_text])  # noqa: RUF071  These are no paths.
        # A prompt's <think> and a turn's <tool_call> begin alike.
        if shared.rfind("<") > shared.rfind(">"):
            shared = shared[: shared.rfind("<")]
        return rest_of_text[len(shared) :].partition(_RESULT["content"])[0]

    def takes_as_text(self, call_text: str) -> bool:
        as_text = self.render([_QUESTION, {"role": "assistant", "content": call_text}, _RESULT], tools=[_SCHEMA])
        return "".join(as_text.split()) == "".join(self._with_a_call().split())

    def thinking_field(self, tags: ThinkTags) -> str | None:
        # Many templates keep thinking only until the user's next turn, so a result follows it here.
        for field in _THINKING_FIELDS:
            if _THOUGHT in self.render([_QUESTION, {**_ANSWER, field: _THOUGHT}, _RESULT]):
                return field
        turn = {**_ANSWER, "content": f"{tags.opening}{_THOUGHT}{tags.ending}{_ANSWER['content']}"}
        text = self.render([_QUESTION, turn, _RESULT]) or self.render([_QUESTION, turn, _QUESTION])
        shown = text.partition(_QUESTION["content"])[2].partition(_ANSWER["content"])[0]
        before, thought, after = shown.partition(_THOUGHT)
        is_well_formed = before.count(tags.opening) == 1 and tags.ending not in before and after.count(tags.ending) == 1
        return IN_CONTENT if is_well_formed or not thought else None

    def empty_thinking(self, tags: ThinkTags) -> str:
        def at_the_end_of(text: str) -> str:
            found = re.search(rf"{re.escape(tags.opening)}\s*{re.escape(tags.ending)}\s*\Z", text)
            return found[0] if found else ""

        # Only the prompt tells whether the model thinks. Some that never do have kept a thinking model's template.
        when_switched_off = at_the_end_of(self.render([_QUESTION], enable_thinking=False))
        if not (when_switched_off or self.render([_QUESTION]).rstrip().endswith(tags.opening)):
            return ""
        before_answer = self.render([_QUESTION, _ANSWER]).partition(_ANSWER["content"])[0]
        return at_the_end_of(before_answer) or when_switched_off

    def _with_a_call(self) -> str:
        call = {"role": "assistant", "content": "", "tool_calls": as_tool_calls([_CALL])}
        return self.render(with_call_ids([_QUESTION, call, _RESULT]), tools=[_SCHEMA])


def _reader_of(turn: str) -> tuple[str | None, str]:
    """Returns the parser that reads the probe's call out of this turn, and the text that the call takes."""
    for name, parser in PARSERS.items():
        for found in parser.find(turn, [_SCHEMA]):
            if found.calls == [_CALL] and not parser.is_inline:
                return name, turn[found.start : found.stop]
    return None, ""


def _form_in_instructions(template: str) -> str | None:
    return next((parser for marker, parser in _FORMS_IN_INSTRUCTIONS.items() if marker in template), None)
