"""Plays a given conversation as an RL episode in which the model happens to write the assistant's turns.

Each prompt comes from the `Transcript` that episodes use, so no `{% generation %}` mark is needed. Where a template
rewrites the history, as Qwen3's does by dropping old thinking, each turn still follows the very context that it has
when it is sampled.
"""

import re
from collections.abc import Iterator

import numpy as np

from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.sections import THINK_TAGS, find_thought, leading_thought
from open_rl.data.tool_text import calls_of
from open_rl.demonstrations.calls import fits_plain_tags
from open_rl.demonstrations.forms import IS_TRAINED
from open_rl.demonstrations.turns import THINKING_FIELDS
from open_rl.environments.chat_format import ChatFormat
from open_rl.environments.parsers import Call
from open_rl.environments.schemas import Schema, name_of
from open_rl.environments.template_form import with_call_ids
from open_rl.environments.transcript import TURNS, Transcript, Update
from open_rl.errors import InputError
from open_rl.types import DEFAULT_ROLE, Sampling, as_tokens

_PROBE = "Answer 12345"


class Replay:
    """Plays one conversation. `turns` gets the prompt and the tokens of each turn that is trained on."""

    def __init__(self, chat: ChatFormat, sampling: Sampling, example: Example, schemas: list[Schema]) -> None:
        """The example has the messages before the first of those turns."""
        self.turns: list[tuple[np.ndarray, np.ndarray]] = []
        self._chat = chat
        self._sampling = sampling
        self._example = example
        self._schemas = schemas
        self._transcript = Transcript(chat, example, sampling)
        self._messages = list(example.messages)
        self._messages_in_transcript = 0
        self._context = as_tokens([])
        self._pending_turn: tuple[str, np.ndarray] | None = None

    def play(self, messages: list[Message]) -> None:
        """Plays the messages that follow the example's, up to the last one that is trained on."""
        chat = self._chat
        place = 0
        while any(later.get(IS_TRAINED) for later in messages[place:]):
            message = messages[place]
            if not message.get(IS_TRAINED):
                as_text = chat.as_plain_text if message["role"] == "tool" else chat.as_prompt_text
                self._messages.append(message | {"content": as_text(message["content"])})
                place += 1
            elif chat.parser.is_inline:
                place = self._write_with_inline_calls(messages, place)
            else:
                opens_thinking = self._advance_context()
                following = messages[place + 1]["role"] if place + 1 < len(messages) else "user"
                text, ending = self._as_written(message, opens_thinking)
                self._messages.append(self._write(text, ending or self._usual_ending(following)))
                place += 1

    def _advance_context(self, inline_result: str | None = None) -> bool:
        """Brings the context up to where the model writes next. Returns whether that is within its thinking."""
        # An inline result changes the last message, so the transcript gets that one again.
        kept = max(0, self._messages_in_transcript - 1) if self._chat.parser.is_inline else self._messages_in_transcript
        update = Update(self._pending_turn, kept, self._messages[kept:], self._schemas, inline_result, DEFAULT_ROLE)
        following = self._transcript.advance(update)
        self._messages_in_transcript = len(self._messages)
        self._context = np.concatenate([self._context[: following.kept_tokens], following.new_tokens])
        return following.opens_thinking

    def _write(self, text: str, ending: str) -> Message:
        """Notes a turn after the context, and returns the message that stands for it."""
        tokens = as_tokens(self._chat.tokens_of(text + ending, is_start=False, example=self._example))
        self.turns.append((self._context, tokens))
        self._context = np.concatenate([self._context, tokens])
        self._pending_turn = text, tokens
        return {"role": "assistant", "content": text, TURNS: [len(self.turns) - 1]}

    def _as_written(self, message: Message, opens_thinking: bool) -> tuple[str, str | None]:
        """Returns what the model writes for this message, and its ending, if the template gives it one."""
        message = self._with_thinking_in_its_content(message)
        thought = leading_thought(message["content"])
        parts = [thought.thinking, thought.answer] if thought else [message["content"]]
        parts += [call["name"] for call in calls_of(message)]

        served = self._chat.as_served(with_call_ids([message])[0], "", self._example, self._schemas)
        written = self._transcript.continuation(served) or ""
        endings = [ending for ending in self._chat.endings(self._sampling) if ending in written]
        ending = min(endings, key=written.index, default=None)
        text = written.partition(ending)[0] if ending else written
        if written and all(part.strip() in text for part in parts):
            return text, ending
        # Some templates drop even the last turn's thinking, or write the start of a turn otherwise than its prompt.
        return self._spelled_out(message, opens_thinking), ending

    def _with_thinking_in_its_content(self, message: Message) -> Message:
        if message.get("function_calls") and not self._chat.encoder.reads("function_calls"):
            raise InputError("A message has function_calls, which the chat template drops. Give them as tool_calls.")
        content = without_ending(message["content"], self._chat.endings(self._sampling))
        thinking = next((str(message[name]) for name in THINKING_FIELDS if message.get(name)), "").strip("\n")
        if thinking and not leading_thought(content):
            content = self._thinking_tags[0] + thinking + self._thinking_tags[1] + content
        elif self._chat.form.think_tags and not leading_thought(content):
            # What a model wrote after a prompt that opened its thinking has only the closing tag.
            thought = find_thought(content)
            if thought and not thought.before:
                content = thought.tags.opening + content
        rest = {name: value for name, value in message.items() if name not in (*THINKING_FIELDS, IS_TRAINED)}
        return rest | {"content": self._chat.as_content(content, self._sampling)}

    @property
    def _thinking_tags(self) -> tuple[str, str]:
        """The opening and the ending of thinking, with the line breaks that such models write around them."""
        tags = self._chat.form.think_tags or THINK_TAGS[0]
        return (f"{tags.opening}\n", f"\n{tags.ending}\n\n") if tags == THINK_TAGS[0] else tags

    def _spelled_out(self, message: Message, opens_thinking: bool) -> str:
        """Returns the message's thinking, answer and calls, in the form that an episode parses."""
        text = message["content"]
        thought = leading_thought(text)
        prompt = self._transcript.text
        if opens_thinking and thought:
            text = text.lstrip().removeprefix(thought.tags.opening)
            text = text.removeprefix("\n") if prompt.endswith("\n") else text
        elif opens_thinking:
            text = self._thinking_tags[1] + text
        elif thought and prompt.rstrip().endswith(thought.tags.ending):
            if thought.thinking.strip():
                raise InputError(
                    "The assistant thinks, but the chat template's prompt switches thinking off. Switch it on, as with "
                    """--chat_template_kwargs '{"enable_thinking": true}', or remove the thinking."""
                )
            text = thought.answer.lstrip("\n")
        calls = [self._chat.parser.write(Call(call["name"], call["arguments"])) for call in calls_of(message)]
        separator = "\n" if calls and text and not text.endswith("\n") else ""
        return text + separator + "\n".join(calls)

    def _usual_ending(self, following_role: str) -> str:
        """Returns what ends a turn. Some templates end one only with the next one's first token, some not at all."""
        turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _PROBE}]
        turns.append({"role": following_role, "content": "Go on."})
        try:
            after = self._chat.encoder.text_of(self._example, turns, {}).partition(_PROBE)[2].lstrip()
        except InputError:
            after = ""
        endings = self._chat.endings(self._sampling)
        return next((each for each in endings if after.startswith(each)), end_of_text(self._chat, self._sampling))

    def _write_with_inline_calls(self, messages: list[Message], place: int) -> int:
        """With plain tags, the results follow within the model's own message. Returns the place after that message."""
        end = place + 1
        while end < len(messages) and "tool" in (messages[end - 1]["role"], messages[end]["role"]):
            if messages[end]["role"] not in ("tool", "assistant"):
                break
            end += 1
        result = None
        whole: Message = {"role": "assistant", "content": "", TURNS: []}
        for message, next_result in self._inline_pieces(messages[place:end]):
            opens_thinking = self._advance_context(result)
            if result is None:
                self._messages.append(whole)
            text = self._spelled_out(message, opens_thinking) if result is None else message["content"]
            turn = self._write(text, "" if next_result else self._usual_ending("user"))
            result = next_result
            whole = whole | {"content": whole["content"] + text + (result or ""), TURNS: whole[TURNS] + turn[TURNS]}
            self._messages[-1] = whole
        return end

    def _inline_pieces(self, messages: list[Message]) -> Iterator[tuple[Message, str | None]]:
        """Yields each stretch that the model writes, with the result that follows it."""
        results = [self._chat.as_plain_text(turn["content"]) for turn in messages if turn["role"] == "tool"]
        outputs = (f"<output>\n{result}\n</output>\n" for result in results)
        names = {*map(name_of, self._schemas), *(call["name"] for turn in messages for call in calls_of(turn))}
        closings = "|".join(re.escape(f"</{name}>") for name in sorted(names)) or "(?!)"
        # A stretch ends with a call. Data that is in this form already has the result right behind that.
        stretch = re.compile(rf"(.*?(?:{closings}))(<output>.*?</output>\n?)?|(.+)", re.DOTALL)
        for message in messages:
            if message["role"] == "tool":
                continue
            text = self._with_thinking_in_its_content(message)["content"]
            for call in calls_of(message):
                if not fits_plain_tags(call, self._schemas):
                    raise InputError(
                        f"A call of {call['name']} has {', '.join(call['arguments'])}, and tool_parser_type legacy "
                        "passes only a tool's first argument. Choose another, such as vllm_hermes."
                    )
                text += self._chat.parser.write(Call(call["name"], call["arguments"]))
            result = None
            for up_to_a_call, own_result, rest in stretch.findall(text):
                result = own_result or (next(outputs, None) if up_to_a_call else None)
                yield {"content": up_to_a_call or rest}, result
            if not text:
                yield {"content": ""}, None
        if next(outputs, None):
            raise InputError("A tool's result follows no call that tool_parser_type legacy reads. Choose another.")


def end_of_text(chat: ChatFormat, sampling: Sampling) -> str:
    """Returns what ends an answer where no template does: the tokenizer's own token, if that stops a sample."""
    endings = chat.endings(sampling)
    eos = chat.encoder.tokenizer.eos_token
    if not endings:
        raise InputError("The model has no token that ends an answer. Give its tokenizer an eos_token.")
    return str(eos) if eos in endings else endings[0]


def without_ending(text: str, endings: tuple[str, ...]) -> str:
    """Removes the end of the turn that some data has already, and the line break that a template puts after it."""
    for ending in endings:
        if text.rstrip().endswith(ending):
            text = text.rstrip().removesuffix(ending)
    return text
