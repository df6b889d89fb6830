"""Turns messages into a prompt's token ids."""

import copy
import datetime
import functools
import hashlib
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.picture_prompts import PicturePrompts
from open_rl.data.sections import OPENINGS, open_thinking
from open_rl.data.settings import DataSettings
from open_rl.data.templated import TemplateMarks
from open_rl.data.templates import TEMPLATES, find_template, read_text
from open_rl.errors import InputError
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.pictures.processor import PictureProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write the date. Prompts must not change from one day to the next, or a run could not resume.
_FIXED_DATE = datetime.datetime(2026, 1, 1)
_ASKS_FOR_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "Because of 12345"
_MARKER = re.compile(r"<[^<>\s]{2,30}>")

_SETTINGS_OF_RENDERING = (
    "chat_template_name",
    "chat_template_kwargs",
    "apply_chat_template",
    "last_assistant_turn",
    "add_bos",
)


class Encoded(NamedTuple):
    tokens: list[int]
    opens_thinking: bool


class PromptEncoder:
    """Gives each row the ids that the model is prompted with."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", settings: DataSettings, processor: PictureProcessor | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.pictures = PicturePrompts(processor, settings.ignore_images)
        if name := settings.chat_template_name:
            self.template = find_template(name)
        else:
            self.template = tokenizer.get_chat_template() if tokenizer.chat_template else TEMPLATES["plain"]
        self.system_prompt = read_system_prompt(settings)
        if settings.add_bos and tokenizer.bos_token_id is None:
            raise InputError("add_bos is on, but the tokenizer has no BOS token. Turn add_bos off.")
        # Plain text starts as the tokenizer would start it; a chat template writes its own BOS.
        self.tokenizer_adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.add_bos = settings.add_bos or (self.is_plain and self.tokenizer_adds_bos)
        for name in settings.chat_template_kwargs:
            if not self.reads(name):
                raise InputError(f"chat_template_kwargs has {name}, which the chat template does not use. Remove it.")

    def without_data(self) -> "PromptEncoder":
        """Returns a copy that can be sent to another process. The settings may hold whole data sets."""
        light = copy.copy(self)
        vars(light).pop("_marks", None)  # That refers back to this encoder.
        light.settings = DataSettings(**{name: getattr(self.settings, name) for name in _SETTINGS_OF_RENDERING})
        return light

    @property
    def is_plain(self) -> bool:
        """Whether messages are only joined, with no chat markers."""
        return self.template == TEMPLATES["plain"] or self.settings.apply_chat_template == "never"

    @property
    def all_templates(self) -> str:
        """The template's source, with that of the tokenizer's second one for tools, if it has such."""
        templates = None if self.settings.chat_template_name else self.tokenizer.chat_template
        return self.template + (templates.get("tool_use", "") if isinstance(templates, dict) else "")

    def reads(self, name: str) -> bool:
        """Whether the template uses a variable or a message's field of this name."""
        return not self.is_plain and bool(re.search(rf"\b{re.escape(name)}\b", self.all_templates))

    @functools.cached_property
    def end_of_turn(self) -> str | None:
        """The marker with which the template ends the assistant's turn, which a base model does not stop at."""
        turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _PROBE}]
        try:
            after = self._render(turns, {}).partition(_PROBE)[2].lstrip()
        except InputError:  # A template may be for prompts alone.
            return None
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip() and after.startswith(token)]
        marker = _MARKER.match(after)
        return max([*added, *([marker[0]] if marker else [])], key=len, default=None)

    @property
    def template_to_export(self) -> str | None:
        """What an export needs to make the prompts of training, or None if the tokenizer's own template does."""
        if self.add_bos and self.settings.apply_chat_template != "never":
            text = self._render([{"role": "user", "content": "Why?"}], {})
            if not text.startswith(str(self.tokenizer.bos_token)) and (
                self.settings.add_bos or self.settings.chat_template_name
            ):
                return "{{ bos_token }}" + self.template
        return self.template if self.settings.chat_template_name else None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same messages could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = (
            rules,
            type(self.tokenizer).__name__,
            self.tokenizer.special_tokens_map,
            self.template,
            self.system_prompt,
            self.add_bos,
            self.settings.apply_chat_template,
            self.settings.chat_template_kwargs,
            self.tokenizer.chat_template,
            self.pictures.processor and self.pictures.processor.fingerprint,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def encode(self, examples: list[Example]) -> list[Encoded]:
        texts = [self._first_text(example) for example in examples]
        options: dict[str, Any] = {"return_attention_mask": False}
        all_tokens = self.tokenizer(texts, add_special_tokens=False, **options)["input_ids"]
        encoded = []
        for tokens, text, example in zip(all_tokens, texts, examples, strict=True):
            if example.pictures:
                tokens = self.pictures.tokenize(text, example.pictures, self._plain_tokens)
            if self.is_templated(example):
                answer = self._marks.answers_start(text)
                encoded.append(Encoded(self._with_one_bos(tokens), bool(open_thinking(answer))))
                continue
            tokens = self.tokens_of(text, example) if self.takes_as_it_is(example) else self._with_one_bos(tokens)
            encoded.append(Encoded(tokens, opens_thinking(text, example.messages)))
        return encoded

    def _first_text(self, example: Example) -> str:
        if not self.is_templated(example):
            return self.text_of(example, example.messages, example.template_variables)
        if self.system_prompt is not None:
            raise InputError(
                "system_prompt_override_file has no place in a prompt that has been through the chat template already. "
                "Remove it, or give the prompts as messages."
            )
        return self._marks.with_bos(example.messages[0]["content"])

    @functools.cached_property
    def _marks(self) -> TemplateMarks:
        render = functools.partial(self._render, add_generation_prompt=True)
        return TemplateMarks(render, str(self.tokenizer.bos_token or ""), str(self.tokenizer.eos_token or ""))

    def is_templated(self, example: Example) -> bool:
        """Whether the row holds a prompt that this template has written already. Another template's is refused."""
        if self.settings.apply_chat_template or self.is_plain:
            return False
        goes_on = self.settings.last_assistant_turn == "continue"
        return self._marks.is_whole_prompt(example.messages, self.end_of_turn, goes_on)

    def is_final(self, example: Example) -> bool:
        """Whether the row's text is the whole prompt."""
        return (
            self.settings.apply_chat_template == "never" or self.takes_as_it_is(example) or self.is_templated(example)
        )

    def tokens_of(self, text: str, example: Example) -> list[int]:
        """Returns the tokens of a prompt's text, from its start."""
        if not self.takes_as_it_is(example):
            return self._with_one_bos(self.pictures.tokenize(text, example.pictures, self._plain_tokens))
        # Such text gets whatever the tokenizer puts around any text, as in TRL.
        tokens = self.pictures.tokenize(text, example.pictures, self.tokenizer.encode)
        return self._with_one_bos(tokens) if self.settings.add_bos else tokens

    def _plain_tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def takes_as_it_is(self, example: Example) -> bool:
        """Whether the row's plain text skips the template, as `apply_chat_template messages` has it."""
        return self.settings.apply_chat_template == "messages" and not example.is_chat

    def text_of(
        self,
        example: Example,
        messages: list[Message],
        variables: dict[str, Any],
        for_system: str | None = None,
        is_whole: bool = False,
    ) -> str:
        """Returns the prompt for the row's messages, or for those that an episode has made of them.

        `for_system` is added to the system turn, or to the user's first where the template has none. After a
        conversation that `is_whole`, no turn is begun.
        """
        if self.takes_as_it_is(example) and self.system_prompt is not None:
            raise InputError(
                "system_prompt_override_file has no place in a prompt that is taken as plain text. "
                "Remove it, or set apply_chat_template always."
            )
        turns = with_system_prompt(messages, self.system_prompt)
        if example.pictures:
            turns = [turn | {"content": self.pictures.admitted(turn["content"], example.pictures)} for turn in turns]
        if added := [text for text in (example.for_system, for_system) if text is not None]:
            turns = self._with_instructions(turns, added)
        if self.takes_as_it_is(example) or self.settings.apply_chat_template == "never":
            return "\n\n".join(turn["content"] for turn in turns)
        if is_whole:
            return self._render(turns, variables, example.pictures)
        options = {"continue_final_message": True} if self.continues(turns) else {"add_generation_prompt": True}
        return self._render(turns, variables, example.pictures, **options)

    def _with_instructions(self, turns: list[Message], texts: list[str]) -> list[Message]:
        first = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), None)
        if self._shows_system_turns or first is None:
            earlier = [turn["content"] for turn in turns if turn["role"] == "system"]
            return with_system_prompt(turns, "\n\n".join([*earlier, *texts]))
        question = {**turns[first], "content": "\n\n".join([*texts, turns[first]["content"]])}
        return [*turns[:first], question, *turns[first + 1 :]]

    @functools.cached_property
    def _shows_system_turns(self) -> bool:
        turns = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "Why?"}]
        try:
            return self.is_plain or _PROBE in self._render(turns, {}, add_generation_prompt=True)
        except InputError:
            return False

    def continues(self, messages: list[Message]) -> bool:
        """Whether the model goes on with the last message, instead of starting one."""
        return self.settings.last_assistant_turn == "continue" and messages[-1]["role"] == "assistant"

    @functools.cached_property
    def wants_parts(self) -> bool:
        """Whether the template shows a message's text only as a list of parts, as some for vision models do."""

        def shows(content: Any) -> bool:
            try:
                return _PROBE in self._apply([{"role": "user", "content": content}], self.template, {})
            except InputError:
                return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    def _render(
        self, turns: list[Message], own_variables: dict[str, Any], pictures: Pictures = NO_PICTURES, **options: bool
    ) -> str:
        def apply(turns: list[Message], template: str) -> str:
            turns = [*map(_with_text_as_a_part, turns)] if self.wants_parts else turns
            return self._apply(turns, template, own_variables, **options)

        template = self.template
        if self.tokenizer.chat_template and not self.settings.chat_template_name:
            # A tokenizer may have a second template for prompts with tools.
            tools = {**self.settings.chat_template_kwargs, **own_variables}.get("tools")
            template = self.tokenizer.get_chat_template(None, tools)
        return self.pictures.render(turns, pictures, template, apply)

    def _apply(self, turns: list[Message], template: str, own_variables: dict[str, Any], **options: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                turns,
                chat_template=_with_fixed_date(template),
                tokenize=False,
                **{**self.settings.chat_template_kwargs, **own_variables},
                **options,  # type: ignore[arg-type]
            )
        except Exception as error:  # A template can raise whatever its expressions do.
            raise InputError(f"The chat template failed: {error}. Mend the data, or set chat_template_name.") from None
        return str(text)

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self.tokenizer.bos_token_id
        tokens = [bos, *tokens] if self.add_bos else tokens
        while tokens[:2] == [bos, bos]:
            tokens = tokens[1:]
        return tokens


def _with_text_as_a_part(turn: Message) -> Message:
    is_text = isinstance(turn["content"], str)
    return {**turn, "content": [{"type": "text", "text": turn["content"]}]} if is_text else turn


@functools.cache
def _with_fixed_date(template: str) -> str:
    """transformers lets no function be passed to a template, so the date is written into its source."""
    return _ASKS_FOR_THE_DATE.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


def opens_thinking(text: str, turns: list[Message]) -> bool:
    """Whether a prompt ends within thinking. Only what follows the question counts, as instructions name the tag."""
    question = next((turn["content"].strip() for turn in reversed(turns) if turn["role"] != "assistant"), "")
    if question and question in text:
        tail = text.rpartition(question)[2]
    elif any(open_thinking(turn["content"]) for turn in turns if turn["role"] != "assistant"):
        tail = ""  # The question is empty or escaped, so a tag near the end may be a tool's or the user's.
    else:
        tail = text[-100:]
    if turns[-1]["role"] == "assistant" and text.rstrip().endswith(turns[-1]["content"].rstrip()):
        tail += turns[-1]["content"]  # A turn that is continued may repeat the question.
    return text.rstrip().endswith(OPENINGS) or bool(open_thinking(tail))


def read_system_prompt(settings: DataSettings) -> str | None:
    file = settings.system_prompt_override_file
    return read_text(file, "system_prompt_override_file", "Give a text file's path.").strip() if file else None


def with_system_prompt(turns: list[Message], text: str | None) -> list[Message]:
    """Replaces the system turns' text. Their other fields, such as OLMo 3's `functions`, are kept."""
    if text is None:
        return turns
    fields = {name: value for turn in turns if turn["role"] == "system" for name, value in turn.items()}
    return [{**fields, "role": "system", "content": text}, *(turn for turn in turns if turn["role"] != "system")]
