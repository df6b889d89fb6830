"""Renders a conversation with tools through the run's chat template, and makes up for what that would drop."""

import copy
import functools
import itertools
import logging
import re

from open_rl.data.cells import structured
from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.sections import ENDINGS, OPENINGS, leading_thought
from open_rl.data.tool_text import calls_of, describe_tools, results_as_user_turns, schema_lines
from open_rl.environments.parsers import PARSERS, Call, Parsed, are_well_formed
from open_rl.environments.results import encodable
from open_rl.environments.schemas import Schema, cast_arguments, leading_key, name_of, required_of
from open_rl.environments.template_form import IN_CONTENT, as_tool_calls, form_of, with_call_ids
from open_rl.errors import InputError
from open_rl.types import Sampling, Tokens, as_tokens

log = logging.getLogger(__name__)

# A code point that Unicode keeps for a program's own use. Inside a control token's text, it keeps that plain text.
_SEAM = "\ufdd0"

FOR_SYSTEM = "open_rl_for_system"
"""The key under which a conversation's first message may bring text for the system turn."""


def usual_parser(encoder: PromptEncoder, schemas: list[Schema] | None) -> str:
    """Returns the form that the template writes. Without one it is plain tags, if those can call all the tools."""
    fits_tags = schemas is not None and all(len(required_of(schema)) <= 1 for schema in schemas)
    return form_of(encoder).parser or ("legacy" if fits_tags else "vllm_hermes")


class ChatFormat:
    """Turns messages into text, and text into tokens."""

    def __init__(self, encoder: PromptEncoder, parser_name: str, shows_tools: bool) -> None:
        self.encoder = encoder
        self.parser = PARSERS[parser_name]
        self.form = form = form_of(encoder)
        self._shows_tools = shows_tools
        # A template's own way to show schemas would teach the model another form of calls than the one that is parsed.
        self.template_shows_schemas = form.shows_schemas and form.parser == parser_name
        self._template_writes_calls = form.writes_calls and form.parser == parser_name
        self._gives_tool_calls = form.needs_tool_calls and form.parser == parser_name
        self.template_shows_results = form.shows_results or self._gives_tool_calls
        added = encoder.tokenizer.added_tokens_decoder.values()
        controls = {each.content for each in added if each.special or each.content.startswith(("<", "["))}
        self._controls = frozenset(token for token in (*controls, encoder.end_of_turn) if token and len(token) > 1)
        """The texts of all control tokens. None in a tool's result may become that token."""
        plain_tags = {each.content for each in added if not each.special and each.content not in form.framing}
        self._controls_of_turns = self._controls - (plain_tags - {encoder.end_of_turn}) - {*OPENINGS, *ENDINGS}
        """The control tokens that can begin or end a turn, and so not tags such as <think> or <tool_call>."""
        self._endings: dict[tuple, tuple[str, ...]] = {}

    def without_data(self) -> "ChatFormat":
        """Returns a copy that can be sent to another process."""
        light = copy.copy(self)
        light.encoder = self.encoder.without_data()
        return light

    @functools.cached_property
    def vocabulary_size(self) -> int:
        return len(self.encoder.tokenizer)

    def check(self, has_tools: bool, has_later_turns: bool) -> None:
        """Refuses a template that cannot show an episode, and logs what is made up for in one that can."""
        needs_user_turns = has_later_turns or (
            has_tools and not self.parser.is_inline and not self.template_shows_results
        )
        if needs_user_turns and not self.form.shows_later_questions:
            raise InputError(
                "The chat template drops or refuses turns after the first, so the model would never see a result. "
                "Set chat_template_name to one that has them, such as chatml."
            )
        if has_tools and self._shows_tools and not self.template_shows_schemas:
            log.info("The tools are described in the system message, since the chat template does not show them.")
        if has_tools and not self.parser.is_inline and not self.template_shows_results:
            log.info("The chat template has no tool turns, so results come in user turns, within <tool_response>.")

    def render(self, messages: list[Message], example: Example, schemas: list[Schema], is_whole: bool = False) -> str:
        """Returns the text after which the model's next turn begins, or if the conversation `is_whole`, just that."""
        variables = dict(example.template_variables)
        if schemas:
            variables.pop("tools", None)
        for_system = []
        if schemas and self._shows_tools:
            if self.template_shows_schemas and not self.encoder.takes_as_it_is(example):
                variables["tools"] = schemas
            else:
                for_system.append(self._describe(schemas))
        if messages and FOR_SYSTEM in messages[0]:
            for_system.append(self.as_prompt_text(messages[0][FOR_SYSTEM]))
        own = len(example.messages)
        if any(message["role"] == "tool" for message in messages[own:]):
            messages = self._with_results_shown(messages)
        return self.encoder.text_of(example, messages, variables, "\n\n".join(for_system) or None, is_whole)

    def read_calls(self, text: str, schemas: list[Schema], is_thinking: bool = False) -> Parsed:
        """Returns a turn's calls, with their arguments in the types that the tools declare."""
        parsed = self.parser.parse(text, schemas, is_thinking)
        by_name = {name_of(schema): schema for schema in schemas}
        for call in parsed.calls:
            if call.name in by_name:
                call.arguments = cast_arguments(call.arguments, by_name[call.name], self.parser.has_text_arguments)
        return parsed

    def start_of_a_call(self, tool: Schema | None) -> str:
        """Returns the text with which a call begins: of this tool, or of any.

        It stops short of what a tokenizer would join to the next word, or the model would be put in an unusual spot.
        """
        sample = self.form.sample_call if self._template_writes_calls else self.parser.example
        before, _, after = sample.partition("NAME")
        if tool is None:
            return before.removesuffix(' "').removesuffix("=")
        between, _, rest = after.partition("ARGUMENT")
        argument = leading_key(tool["function"].get("parameters"))
        if argument is None:
            return before + name_of(tool) + re.sub(r'( ?\{"|<parameter=)$', "", between)
        closing = re.match(r'":|>\n?', rest)
        return before + name_of(tool) + between + argument + (closing[0] if closing else "")

    def as_served(self, message: Message, opening: str, example: Example, schemas: list[Schema]) -> Message:
        """Returns a turn of the model's as a server would hand it to the template: thinking, answer and calls apart.

        `opening` is the end of the turn's prompt from its <think> on, if it ended within thinking.
        """
        if self.encoder.is_plain or self.encoder.takes_as_it_is(example):
            return message
        if message.get("tool_calls") and not self._template_writes_calls:
            message = self._with_calls_written(message)
        if message.get("reasoning_content"):
            message = self._with_thinking_in_place(message)
        text = message["content"]
        thought = leading_thought(text)
        # A message that the model has continued holds what its prompt had of the thinking.
        holds_its_opening = opening.strip() not in OPENINGS and opening.strip() in text
        if not (thought or holds_its_opening):
            thought = leading_thought(opening + text)
        answer = thought.answer if thought else text
        served = dict(message)

        if self._gives_tool_calls:
            parsed = self.read_calls(answer, schemas)
            if parsed.calls and are_well_formed(parsed.calls):
                served["tool_calls"] = as_tool_calls(parsed.calls)
                answer = parsed.content

        field = self.form.thinking_field
        if field == IN_CONTENT and thought:
            # Thinking that was cut off is closed, or it would be shown as an answer.
            answer = f"{thought.tags.opening}{thought.thinking}{thought.tags.ending}{answer}"
        elif field and thought:
            served[field] = thought.thinking.strip("\n")
            answer = answer.lstrip("\n")
        elif field and field != IN_CONTENT and any(ending in answer for ending in ENDINGS):
            served.setdefault(field, "")  # Without the field, a template takes the text before that tag for thinking.
        is_empty = not (answer or served.get("tool_calls") or (field not in (None, IN_CONTENT) and served.get(field)))
        is_refused = is_empty and self.form.refuses_empty_turns
        return served | {"content": " " if is_refused else answer}

    def _with_calls_written(self, message: Message) -> Message:
        """Puts the calls into the content, in the form that the model is taught."""
        texts = [message["content"]]
        for call in calls_of(message):
            arguments = structured(call.get("arguments") or {})
            texts.append(
                self.parser.write(Call(str(call.get("name")), arguments if isinstance(arguments, dict) else {}))
            )
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, texts))}

    def _with_thinking_in_place(self, message: Message) -> Message:
        """Moves `reasoning_content` to where the template looks for thinking. One that has no such place ignores it."""
        thinking, field, tags = message["reasoning_content"], self.form.thinking_field, self.form.think_tags
        if field == IN_CONTENT and tags:
            return message | {"content": f"{tags.opening}{thinking}{tags.ending}{message['content']}"}
        return message | {field: thinking} if field and field != IN_CONTENT else message

    def as_prompt_text(self, text: str) -> str:
        """Marks what an agent has written, so that it cannot begin or end a turn. Tags such as <think> stay tokens."""
        return self.as_plain_text(text, self._controls_of_turns)

    def as_plain_text(self, text: str, controls: frozenset[str] | None = None) -> str:
        """Marks what a tool has written, so that none of it becomes a control token: by default, any."""
        pattern = _pattern_of(self._controls if controls is None else controls)
        return pattern.sub(lambda first: first[0] + _SEAM, encodable(text).replace(_SEAM, "\N{REPLACEMENT CHARACTER}"))

    def as_content(self, sampled_text: str, sampling: Sampling) -> str:
        """Returns a sampled text as a message's content. An end of turn that is spelt letter by letter stays text."""
        return self.as_plain_text(sampled_text, frozenset(each for each in self.endings(sampling) if len(each) > 1))

    def endings(self, sampling: Sampling) -> tuple[str, ...]:
        """Returns the texts with which a template may end the model's turn, the longest first."""
        key = sampling.stop_ids, sampling.hidden_ending
        if key not in self._endings:
            texts = [*(self.decode([token]) for token in sampling.stop_ids), sampling.hidden_ending]
            self._endings[key] = tuple(sorted(filter(None, texts), key=len, reverse=True))
        return self._endings[key]

    def decode(self, tokens: Tokens) -> str:
        """Returns the tokens' text, without any pictures."""
        return str(self.encoder.tokenizer.decode([token for token in as_tokens(tokens).tolist() if token >= 0]))

    def tokens_of(self, text: str, is_start: bool, example: Example) -> list[int]:
        """Tokenises rendered text, piece by piece between the seams, so that no marked text becomes a control token."""
        first, *others = text.split(_SEAM)

        def within(piece: str) -> list[int]:
            return self.encoder.pictures.tokenize(piece, example.pictures, self.tokens_within)

        tokens = self.encoder.tokens_of(first, example) if is_start else within(first)
        return tokens + [token for piece in others for token in within(piece)]

    def tokens_within(self, text: str) -> list[int]:
        """Tokenises text from the middle of a prompt.

        Some tokenizers put a space before a text's start, so it is encoded as what follows a control token.
        """
        anchor, anchor_length = self._anchor
        return self.encoder.tokenizer.encode(anchor + text, add_special_tokens=False)[anchor_length:]

    @functools.cached_property
    def _anchor(self) -> tuple[str, int]:
        """A control token's text, and how many tokens it takes."""
        text = str(self.encoder.tokenizer.eos_token or "")
        return text, len(self.encoder.tokenizer.encode(text, add_special_tokens=False))

    def _describe(self, schemas: list[Schema]) -> str:
        return describe_tools(self.as_plain_text(schema_lines(schemas)), self.parser.example)

    def _with_results_shown(self, messages: list[Message]) -> list[Message]:
        if not self._gives_tool_calls:
            return messages if self.form.shows_results else results_as_user_turns(messages)
        # Such a template takes a result only after a call. What answers a malformed call is the user's turn.
        shown: list[Message] = []
        for is_result, members in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
            turns = list(members)
            follows_no_call = is_result and not (shown and shown[-1].get("tool_calls"))
            shown += results_as_user_turns(turns) if follows_no_call else turns
        return with_call_ids(shown)


@functools.cache
def _pattern_of(controls: frozenset[str]) -> re.Pattern:
    """Matches the first character of each, so that overlapping ones are all found."""
    return re.compile(f"(?={'|'.join(map(re.escape, sorted(controls))) or '(?!)'}).", re.DOTALL)
