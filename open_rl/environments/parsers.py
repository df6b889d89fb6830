"""Finds the tool calls in a turn's text, in each of the forms that models are trained to write.

A bad call never raises, and never costs the good ones beside it: it becomes a `Call` that says what is wrong.
transformers' `parse_response` does neither, and does not read OLMo 3's form.
"""

import ast
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from open_rl.data.sections import find_thought
from open_rl.data.tool_text import USUAL_CALL
from open_rl.environments.schemas import Schema, name_of, properties_of, required_of

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_MOST_CLOSING_TAGS_TRIED = 8
_JSON = json.JSONDecoder(strict=False)  # Models put real newlines into code.
_JSON_NAMES = {"true": True, "false": False, "null": None}
_XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_MISTRAL_CALL = "[TOOL_CALLS]"
_MISTRAL_NAME = re.compile(r"([^\s\[\]]+)\s*(?:\[CALL_ID\]\w*\s*)?\[ARGS\]\s*")


@dataclass
class Call:
    """One call that the model wrote."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why it is malformed."""


def are_well_formed(calls: list[Call]) -> bool:
    return not any(call.problem for call in calls)


class Found(NamedTuple):
    """Calls, and the part of the text that they take."""

    start: int
    stop: int
    calls: list[Call]


class Parsed(NamedTuple):
    """A turn's text, taken apart."""

    content: str
    """The text without its well-formed calls."""
    calls: list[Call]


@dataclass(frozen=True)
class Parser:
    """One form of calls."""

    find: Callable[[str, list[Schema]], Iterator[Found]]
    example: str
    """Shown to a model whose template does not show it."""
    write: Callable[[Call], str]
    """For a call that the model has not spelled itself, such as one in an agent's worked example."""
    is_inline: bool = False
    """Whether a call stops the sampling and its result follows in the same message, even in the midst of thinking."""
    has_text_arguments: bool = False
    """Whether it writes every argument as bare text, so that only the schema tells None from "None"."""
    markers: tuple[str, ...] = ()
    """Its tags that a tokenizer may call special."""

    def parse(self, text: str, schemas: list[Schema], is_thinking: bool = False) -> Parsed:
        """Finds a turn's calls, but not those within thinking. `is_thinking` says that the prompt opened a <think>."""
        start = 0 if self.is_inline else self._end_of_thinking(text, schemas, is_thinking)
        found = list(self.find(text[start:], schemas))
        content = text
        for each in reversed(found):
            if are_well_formed(each.calls):
                content = content[: start + each.start] + content[start + each.stop :]
        return Parsed(content.strip() if found else text, [call for each in found for call in each.calls])

    def _end_of_thinking(self, text: str, schemas: list[Schema], is_thinking: bool) -> int:
        # Few turns have a tag that needs this look, but one may have thousands.
        all_found = functools.cache(lambda: list(self.find(text, schemas)))

        def is_within_a_call(place: int) -> bool:
            return any(each.start <= place < each.stop for each in all_found())

        thought = find_thought(text, is_thinking, is_within_a_call)
        return len(text) - len(thought.answer) if thought else 0


def _between(text: str, opening: str, closing: str, read: Callable[[str], list[Call]]) -> Iterator[Found]:
    """Reads each stretch between the tags. A closing tag may stand inside a string, so later ones are tried too."""
    position = 0
    while (start := text.find(opening, position)) >= 0:
        inside = start + len(opening)
        closings = re.compile(re.escape(closing)).finditer(text, inside)
        ends = [match.start() for match in closings][:_MOST_CLOSING_TAGS_TRIED]
        if not ends:
            yield Found(start, len(text), [Call(problem=f"{opening} is not closed by {closing}")])
            return
        readings = [(end, read(text[inside:end])) for end in ends]
        well_formed = [(end, calls) for end, calls in readings if are_well_formed(calls)]
        end, calls = well_formed[0] if well_formed else readings[0]
        position = end + len(closing)
        yield Found(start, position, calls)


def _call_from_json(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(problem='it must be a JSON object with a "name"')
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except _UNREADABLE:
        arguments = None
    if not isinstance(arguments, dict):
        return Call(value["name"], problem="its arguments must be a JSON object")
    return Call(value["name"], arguments)


def _hermes(text: str, schemas: list[Schema]) -> Iterator[Found]:
    def read(inside: str) -> list[Call]:
        try:
            return [_call_from_json(_JSON.decode(inside))]
        except _UNREADABLE:
            return [Call(problem="it is not valid JSON")]

    return _between(text, "<tool_call>", "</tool_call>", read)


def _qwen3_xml(text: str, schemas: list[Schema]) -> Iterator[Found]:
    def read(inside: str) -> list[Call]:
        function = _XML_FUNCTION.fullmatch(inside)
        if function is None:
            return [Call(problem="it must hold <function=NAME>...</function>")]
        call = Call(function[1].strip())
        body = function[2].strip()
        position = 0
        while parameter := _XML_PARAMETER.match(body, position):
            call.arguments[parameter[1].strip()] = parameter[2]
            position = parameter.end()
        if position < len(body):
            call.problem = "each argument must be <parameter=NAME>...</parameter>"
        return [call]

    return _between(text, "<tool_call>", "</tool_call>", read)


def _llama3_json(text: str, schemas: list[Schema]) -> Iterator[Found]:
    """The turn is nothing but the calls. Other JSON is an answer."""
    opening = re.match(r'\s*(<\|python_tag\|>)?\s*(?=\{\s*("type"\s*:\s*"function"\s*,\s*)?"name")', text)
    if opening is None:
        return
    calls = []
    rest = text[opening.end() :]
    while rest.startswith("{"):
        try:
            value, end = _JSON.raw_decode(rest)
        except _UNREADABLE:
            calls.append(Call(problem="it is not valid JSON"))
            break
        if not calls and not {"parameters", "arguments"} & value.keys():
            return
        calls.append(_call_from_json(value))
        rest = rest[end:].lstrip("; \n")
    yield Found(0, len(text) - len(rest), calls)


def _mistral(text: str, schemas: list[Schema]) -> Iterator[Found]:
    """After the marker comes NAME[ARGS]{...} or, from the older models, a JSON list of calls."""
    position = 0
    while (start := text.find(_MISTRAL_CALL, position)) >= 0:
        position = start + len(_MISTRAL_CALL)
        while text[position : position + 1].isspace():
            position += 1
        name = _MISTRAL_NAME.match(text, position)
        try:
            value, position = _JSON.raw_decode(text, name.end() if name else position)
        except _UNREADABLE:
            yield Found(start, position, [Call(problem="it must be [TOOL_CALLS]NAME[ARGS] and a JSON object")])
            continue
        if name:
            value = {"name": name[1], "arguments": value}
        values = value if isinstance(value, list) and value else [value]
        yield Found(start, position, [_call_from_json(each) for each in values])


def _olmo3(text: str, schemas: list[Schema]) -> Iterator[Found]:
    def read(inside: str) -> list[Call]:
        if calls := _python_calls(inside):
            return calls
        lines = [line for line in inside.splitlines() if line.strip()] or [""]
        malformed = [Call(problem="it must be name(argument=value), with plain values")]
        return [call for line in lines for call in _python_calls(line) or malformed]

    return _between(text, "<function_calls>", "</function_calls>", read)


def _python_calls(source: str) -> list[Call]:
    """Returns nothing unless all of it is calls. The text is parsed, and never run."""

    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node

    calls = []
    try:
        for statement in ast.parse(source.strip()).body:
            value = getattr(statement, "value", None) if isinstance(statement, ast.Expr) else None
            for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
                if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
                    return []
                arguments = {str(each.arg): ast.literal_eval(JsonNames().visit(each.value)) for each in node.keywords}
                calls.append(Call(ast.unparse(node.func), json.loads(json.dumps(arguments))))
    except _UNREADABLE:
        return []
    return calls


def _tags(text: str, schemas: list[Schema]) -> Iterator[Found]:
    """What stands between <name> and </name> is the tool's first argument."""
    by_name = {name_of(schema): schema for schema in schemas}
    names = "|".join(map(re.escape, by_name))
    position = 0
    for closing in re.finditer(f"</({names})>", text) if by_name else ():
        name = closing[1]
        start = text.rfind(f"<{name}>", position, closing.start())
        if start < 0:
            yield Found(closing.start(), closing.end(), [Call(name, problem=f"</{name}> has no <{name}> before it")])
        else:
            parameters = [*required_of(by_name[name]), *properties_of(by_name[name])]
            inside = text[start + len(f"<{name}>") : closing.start()]
            arguments = {parameters[0]: inside} if parameters else {}
            yield Found(start, closing.end(), [Call(name, arguments)])
        position = closing.end()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _write_hermes(call: Call) -> str:
    return f"<tool_call>\n{_as_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _write_qwen3_xml(call: Call) -> str:
    lines = ["<tool_call>", f"<function={call.name}>"]
    for name, value in call.arguments.items():
        lines += [f"<parameter={name}>", value if isinstance(value, str) else _as_json(value), "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def _write_llama3_json(call: Call) -> str:
    return _as_json({"name": call.name, "parameters": call.arguments})


def _write_olmo3(call: Call) -> str:
    arguments = ", ".join(f"{name}={_as_json(value)}" for name, value in call.arguments.items())
    return f"<function_calls>{call.name}({arguments})</function_calls>"


def _write_mistral(call: Call) -> str:
    return f"{_MISTRAL_CALL}{call.name}[ARGS]{_as_json(call.arguments)}"


def _write_tags(call: Call) -> str:
    return f"<{call.name}>{next(iter(call.arguments.values()), '')}</{call.name}>"


PARSERS = {
    "legacy": Parser(_tags, "<NAME>its first argument</NAME>", _write_tags, is_inline=True),
    "vllm_hermes": Parser(_hermes, USUAL_CALL, _write_hermes, markers=("<tool_call>", "</tool_call>")),
    "vllm_qwen3_xml": Parser(
        _qwen3_xml,
        "<tool_call>\n<function=NAME>\n<parameter=ARGUMENT>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        _write_qwen3_xml,
        has_text_arguments=True,
        markers=("<tool_call>", "</tool_call>"),
    ),
    "vllm_llama3_json": Parser(_llama3_json, '{"name": "NAME", "parameters": {"ARGUMENT": VALUE}}', _write_llama3_json),
    "vllm_olmo3": Parser(
        _olmo3,
        "<function_calls>NAME(ARGUMENT=VALUE)</function_calls>",
        _write_olmo3,
        markers=("<function_calls>", "</function_calls>"),
    ),
    "vllm_mistral": Parser(
        _mistral,
        '[TOOL_CALLS]NAME[ARGS]{"ARGUMENT": VALUE}',
        _write_mistral,
        markers=(_MISTRAL_CALL, "[CALL_ID]", "[ARGS]"),
    ),
}
