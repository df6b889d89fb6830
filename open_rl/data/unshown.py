"""Makes up for what a row has and the chat template drops: its tools, their calls, the results, and roles."""

import dataclasses
import json
from typing import Any

from open_rl.data.cells import structured
from open_rl.data.chat import PromptEncoder, with_system_prompt
from open_rl.data.columns import Example
from open_rl.data.messages import OTHER_ROLE_NAMES, USUAL_ROLES, Message
from open_rl.data.tool_text import (
    calls_of,
    describe_tools,
    function_of,
    results_as_user_turns,
    schema_lines,
    with_arguments_as,
    with_calls_as_text,
)
from open_rl.errors import InputError


def shown_whole(example: Example, encoder: PromptEncoder, shows_own_tools: bool) -> Example:
    """Returns the example itself if the template shows all of it, which is checked on the rendered prompt.

    Without `shows_own_tools`, the run's tools take the place of the row's.
    """
    example = _with_known_roles(example, encoder)
    messages = example.messages
    variables = example.template_variables
    tools = variables.get("tools") if shows_own_tools else None
    has_calls = any(turn.get("tool_calls") for turn in messages)
    functions = [turn["functions"] for turn in messages if turn.get("functions")]
    results = [turn["content"].strip() for turn in messages if turn["role"] == "tool"]
    must_show_all = encoder.settings.template_columns is None
    if must_show_all:
        _refuse_unused_variables(example, encoder)
    if not (tools or has_calls or functions or results):
        return example
    if encoder.is_final(example):
        if must_show_all:
            _refuse_what_the_text_lacks(example, tools or [], bool(has_calls or functions))
        return example
    if has_calls:
        messages = _with_fitting_arguments(example, encoder)

    def rendered(without: str | None = None) -> str:
        turns = [{name: value for name, value in turn.items() if name != without} for turn in messages]
        return _text_or_nothing(
            example, encoder, turns, {key: each for key, each in variables.items() if key != without}
        )

    # A template shows a field if the prompt is another without it.
    text = rendered()
    lines = []
    if tools and rendered(without="tools") == text:
        lines.append(schema_lines(tools))
    if functions and rendered(without="functions") == text:
        lines += [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in functions]
    if has_calls and rendered(without="tool_calls") == text:
        messages = [with_calls_as_text(turn) for turn in messages]
    # A template may write a result as JSON.
    if not all(result in text or json.dumps(result, ensure_ascii=False)[1:-1] in text for result in results):
        messages = results_as_user_turns(messages)
    if not lines and messages is example.messages:
        return example
    description = describe_tools("\n".join(lines)) if lines else None
    own_messages = example.own_messages or example.messages
    return dataclasses.replace(example, messages=messages, own_messages=own_messages, for_system=description)


def _with_known_roles(example: Example, encoder: PromptEncoder) -> Example:
    """Many templates leave out a message whose role they do not know, such as OpenAI's `developer`."""

    def rendered(turns: list[Message]) -> str:
        return _text_or_nothing(example, encoder, turns, example.template_variables)

    messages = example.messages
    for role in sorted({turn["role"] for turn in messages}.difference(USUAL_ROLES)):
        changed = [turn | {"content": turn["content"] + "?"} if turn["role"] == role else turn for turn in messages]
        if rendered(changed) != rendered(messages):
            continue
        if role not in OTHER_ROLE_NAMES:
            raise InputError(
                f"The chat template does not show a message of the role {role!r:.40}. "
                f"Name it {', '.join(USUAL_ROLES)}, or set chat_template_name."
            )
        messages = [turn | {"role": OTHER_ROLE_NAMES[role]} if turn["role"] == role else turn for turn in messages]
        if OTHER_ROLE_NAMES[role] == "system":  # Some templates take only one.
            instructions = [turn["content"] for turn in messages if turn["role"] == "system"]
            messages = with_system_prompt(messages, "\n\n".join(instructions))
    if messages is example.messages:
        return example
    return dataclasses.replace(example, messages=messages, own_messages=example.messages)


def _text_or_nothing(example: Example, encoder: PromptEncoder, turns: list[Message], variables: dict[str, Any]) -> str:
    """A template may refuse the very turns that are to be rewritten. If it refuses those too, the run says so."""
    try:
        return encoder.text_of(example, turns, variables)
    except InputError:
        return ""


def _with_fitting_arguments(example: Example, encoder: PromptEncoder) -> list[Message]:
    """OpenAI writes a call's arguments as JSON text. Most templates want a mapping, and a few want that text."""
    variables = example.template_variables
    arguments = (structured(call.get("arguments")) for turn in example.messages for call in calls_of(turn))
    as_python_prints = [str(each) for each in arguments if each and isinstance(each, dict)]
    for form in (dict, str):
        messages = [with_arguments_as(form, turn) for turn in example.messages]
        text = _text_or_nothing(example, encoder, messages, variables)
        if text and not any(each in text for each in as_python_prints):
            is_the_same = text == _text_or_nothing(example, encoder, example.messages, variables)
            return example.messages if is_the_same else messages
    return example.messages


def _refuse_unused_variables(example: Example, encoder: PromptEncoder) -> None:
    for name in example.template_variables:
        if name != "tools" and (encoder.takes_as_it_is(example) or not encoder.reads(name)):
            raise InputError(
                f"A row's chat_template_kwargs has {name}, which no chat template uses for its prompt. Remove it, or "
                "set template_columns to optional."
            )


def _refuse_what_the_text_lacks(example: Example, tools: list[Any], has_tool_fields: bool) -> None:
    """For a prompt that is taken as it is, so that nothing can be written into it."""
    text = "".join(turn["content"] for turn in example.messages)

    def is_shown(value: Any) -> bool:
        words = str(value or "").strip()
        return any(
            each in text for each in (words, json.dumps(words)[1:-1], json.dumps(words, ensure_ascii=False)[1:-1])
        )

    schemas = map(function_of, tools)
    if has_tool_fields or not all(is_shown(each.get("name")) and is_shown(each.get("description")) for each in schemas):
        raise InputError(
            f"A row has tools or calls, but its prompt is taken as it is and does not show them: {text!r:.100}. "
            "Give it as messages for the chat template. To train without them, set template_columns to optional."
        )
