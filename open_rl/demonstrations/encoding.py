"""Turns a demonstration of any form into the sequences that are trained on."""

import dataclasses
import functools
from dataclasses import dataclass

from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.unshown import shown_whole
from open_rl.demonstrations.forms import (
    Conversation,
    Demonstration,
    Sequence,
    StoredSample,
    Text,
    sequences_of,
    without_training_marks,
)
from open_rl.demonstrations.replay import Replay, end_of_text, without_ending
from open_rl.demonstrations.turns import THINKING_FIELDS
from open_rl.environments.chat_format import ChatFormat
from open_rl.environments.schemas import Schema
from open_rl.errors import InputError
from open_rl.types import Sampling, as_tokens

_PROBE = "Question 12345"


@dataclass(frozen=True)
class DemonstrationEncoder:
    """Gives the assistant's turns the tokens that an RL run with these settings would have there."""

    chat: ChatFormat
    sampling: Sampling
    """Says what ends a turn."""
    schemas: list[Schema]
    """The run's tools. Where it has any, they take the place of a row's own."""
    fingerprint: str
    """Changes whenever the same row could give other tokens."""

    def encode(self, demonstration: Demonstration) -> list[Sequence]:
        if self.chat.encoder.system_prompt is not None and isinstance(demonstration, Sequence | Text):
            raise InputError("system_prompt_override_file has no place in plain text or tokens. Remove it.")
        match demonstration:
            case Sequence():
                return [demonstration]
            case Text():
                return [self._of_text(demonstration)]
            case StoredSample():
                return self._of_sample(demonstration)
            case Conversation():
                return self._of_conversation(demonstration)

    def _of_text(self, text: Text) -> Sequence:
        """Tokenises plain text. It starts as the tokenizer starts any text, and gets the token that ends one."""
        tokenizer = self.chat.encoder.tokenizer
        ending = end_of_text(self.chat, self.sampling)
        # A text that has been through a chat template has its end of turn already.
        has_ended = text.completion.rstrip().endswith(self.chat.endings(self.sampling))
        completion = text.completion if has_ended else text.completion + ending
        start = tokenizer.encode(text.prompt or completion, add_special_tokens=False)
        bos = tokenizer.bos_token_id
        if (self.chat.encoder.add_bos or self.chat.encoder.tokenizer_adds_bos) and start[:1] != [bos]:
            start = [bos, *start]
        return Sequence.of(start, self.chat.tokens_within(completion)) if text.prompt else Sequence.of([], start)

    def _of_conversation(self, conversation: Conversation) -> list[Sequence]:
        encoder = self.chat.encoder
        messages = conversation.messages
        prompt = conversation.prompt
        example = _example_of(prompt, conversation.is_chat)
        example.template_variables = conversation.template_variables
        example.pictures = conversation.pictures
        if example.pictures:
            encoder.pictures.check(messages, example.pictures)
        if not conversation.is_chat and (encoder.is_plain or encoder.is_final(example)):
            return [self._continuing_text(example, messages[-1]["content"])]

        schemas = self.schemas or conversation.template_variables.get("tools", [])
        if conversation.trains_every_token:
            unmarked = without_training_marks(messages)
            for name in THINKING_FIELDS:
                if any(turn.get(name) for turn in messages) and not encoder.reads(name):
                    raise InputError(
                        f"A message has {name}, which the chat template drops when it renders a whole conversation. "
                        "Write the thinking into the content, or turn assistant_only_loss on."
                    )
            example = shown_whole(dataclasses.replace(example, messages=unmarked), encoder, shows_own_tools=False)
            text = self.chat.render(example.messages, example, schemas, is_whole=True)
            tokens = as_tokens(self.chat.tokens_of(text, is_start=True, example=example))
            return [Sequence(tokens, is_trained=tokens >= 0)]  # Nothing predicts a picture.
        replay = Replay(self.chat, self.sampling, shown_whole(example, encoder, shows_own_tools=False), schemas)
        replay.play(messages[len(prompt) :])
        return sequences_of(replay.turns)

    def _continuing_text(self, example: Example, completion: str) -> Sequence:
        """Tokenises a completion after a prompt that goes through no template."""
        encoder = self.chat.encoder
        ending = (encoder.is_templated(example) and encoder.end_of_turn) or end_of_text(self.chat, self.sampling)
        prompt = encoder.encode([shown_whole(example, encoder, shows_own_tools=True)])[0].tokens
        completion = without_ending(completion, (ending, *self.chat.endings(self.sampling)))
        return Sequence.of(prompt, self.chat.tokens_within(completion + ending))

    def _of_sample(self, sample: StoredSample) -> list[Sequence]:
        """Returns a sample's stored tokens if they suit this tokenizer and template, and else renders it anew."""
        prompt = self.chat.decode(sample.prompt_tokens)
        has_its_system_prompt = (self.chat.encoder.system_prompt or "") in prompt
        if sample.prompt_text in prompt and self._end_of_a_prompt in prompt and has_its_system_prompt:
            return sample.sequences
        if sample.as_messages is None:
            raise InputError(
                "It was sampled with another tokenizer, chat template or system prompt, and has no messages to "
                "render anew. Use that run's, or samples of plain answers or episodes from `open-rl eval --samples`."
            )
        return self._of_conversation(sample.as_messages)

    @functools.cached_property
    def _end_of_a_prompt(self) -> str:
        example = _example_of([{"role": "user", "content": _PROBE}], is_chat=True)
        if self.chat.encoder.settings.apply_chat_template == "messages":  # A prompt may then be plain text.
            return ""
        return self.chat.render(example.messages, example, []).partition(_PROBE)[2]


def _example_of(prompt: list[Message], is_chat: bool) -> Example:
    return Example(prompt, ground_truth=None, verifier=None, usual_verifier=None, is_chat=is_chat, columns={})
