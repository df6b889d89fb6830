"""Recognises a prompt that has been through a chat template already."""

import re
from collections.abc import Callable
from typing import Any

from open_rl.data.messages import Message
from open_rl.errors import InputError

_PROBE = "Because of 12345"
_SYSTEM = "So."
_MARKER = re.compile(r"<[^<>\s]{2,40}>|\[g?[A-Z_]{2,20}\]")
_THINKING = re.compile(r"</?think>")
_TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"properties": {}}}}
# How the supported families' templates begin a prompt, after a BOS.
_ANY_TEMPLATES_START = re.compile(
    r"(<[^<>\s]+>)?\s*(<\|(im_start|start_header_id|system|user)\|>|<start_of_turn>|\[INST\]|<\uff5cUser\uff5c>)"
)


class TemplateMarks:
    """What one template writes before and after a user's question.

    The part after it is the "call on the assistant", such as `<|im_end|>\\n<|im_start|>assistant`.
    """

    def __init__(self, render: Callable[[list[Message], dict[str, Any]], str], bos: str, eos: str) -> None:
        """`render` gives the prompt for some messages and variables."""
        self._bos = bos
        self._eos = eos
        self._openings = []
        closings = []
        question = {"role": "user", "content": _PROBE}
        probes: list[tuple[list[Message], dict[str, Any]]] = [
            ([{"role": "system", "content": _SYSTEM}, question], {}),
            ([question], {"tools": [_TOOL]}),
            ([question], {"enable_thinking": True}),
            ([question], {}),
        ]
        for turns, variables in probes:
            try:
                opening, _, closing = render(turns, variables).partition(_PROBE)
            except InputError:  # A template may refuse a system turn.
                continue
            self._openings.append(opening)
            closings.append(_THINKING.split(closing)[0].strip())
        # Whether thinking is opened, closed or left out depends on the template's variables.
        self._closing = min((each for each in closings if each and closings[-1].startswith(each)), key=len, default="")

    def is_whole_prompt(self, messages: list[Message], end_of_turn: str | None, goes_on: bool) -> bool:
        """Whether the one message is a prompt that this template has written. Any other templated text is refused.

        `goes_on` is the user's word that text after the call on the assistant is the start of an answer.
        """
        for text in (turn["content"] for turn in messages if turn["role"] in ("system", "user") or len(messages) == 1):
            if not self._is_own(text):
                self._refuse_anothers(text)
                continue
            if len(messages) > 1:
                raise InputError(
                    f"A message has been through the chat template already, but its row has other messages too: "
                    f"{text!r:.100}. Give its plain text, or give it alone. Or set apply_chat_template to always to "
                    "wrap it."
                )
            self._refuse_an_answer(text, end_of_turn, goes_on)
            return True
        return False

    def _is_own(self, text: str) -> bool:
        """Whether the text begins as the template's prompts do, and calls on the assistant as they do."""
        return bool(self._closing) and self._closing in text and self._begins_alike(text)

    def _refuse_anothers(self, text: str) -> None:
        """For text that is not the template's own: it may be another's, or lack the call on the assistant."""
        start = text.removeprefix(self._bos).lstrip()
        if _ANY_TEMPLATES_START.match(text.lstrip()) or self._begins_with_own_marker(start):
            raise InputError(
                f"A prompt has a chat template's markers, but is none that this model's template makes: {text!r:.100}. "
                "Give it as messages. Or set apply_chat_template to never to take it as it is, or to always to wrap it."
            )

    def _refuse_an_answer(self, text: str, end_of_turn: str | None, goes_on: bool) -> None:
        *earlier, answer = _THINKING.sub("", text).split(self._closing)[1:]
        if end_of_turn is None and answer.strip() and not goes_on:
            raise InputError(
                "A templated prompt ends with the assistant's text, which may be an answer that the model must not "
                f"see: {text[-100:]!r}. Cut that off, or set last_assistant_turn to continue."
            )
        if self._is_finished(answer, end_of_turn) or (earlier and self._is_one_turn(earlier[-1], end_of_turn)):
            raise InputError(
                "A templated prompt holds the assistant's finished answer, which the model must not see: "
                f"{text[-100:]!r}. Cut that off, or give the row as messages. Or set apply_chat_template to never to "
                "take it as it is."
            )

    def _is_finished(self, answer: str, end_of_turn: str | None) -> bool:
        """Whether the assistant's turn has ended, and nothing follows but markers or a new call on the assistant."""
        if end_of_turn and end_of_turn in answer:
            rest = answer.partition(end_of_turn)[2].strip()
            return self._closing.endswith(rest) or not _MARKER.sub("", rest).strip()
        return bool(self._eos) and answer.rstrip().endswith(self._eos)

    def _is_one_turn(self, text: str, end_of_turn: str | None) -> bool:
        """Whether nobody else speaks in the text between two calls on the assistant."""
        if end_of_turn and end_of_turn in text:
            return not text.partition(end_of_turn)[2].strip()
        return bool(_MARKER.search(self._closing)) and not _MARKER.search(text)

    def with_bos(self, text: str) -> str:
        """Decoding often leaves out the BOS that the template wrote."""
        writes_bos = self._bos and self._openings[-1].startswith(self._bos)
        return self._bos + text.removeprefix(self._bos) if writes_bos else text

    def answers_start(self, text: str) -> str:
        """Returns what follows the last call on the assistant."""
        return text.rpartition(self._closing)[2]

    def _begins_with_own_marker(self, start: str) -> bool:
        for opening in self._openings:
            own_start = opening.removeprefix(self._bos).lstrip()
            if (marker := _MARKER.search(own_start)) and start.startswith(own_start[: marker.end()]):
                return True
        return False

    def _begins_alike(self, text: str) -> bool:
        """Whether the text begins as one of this template's prompts does."""
        start = text.removeprefix(self._bos).lstrip()
        marker = _MARKER.match(start)
        if marker and any(marker[0] in opening for opening in self._openings):
            return True
        bare = self._openings[-1].removeprefix(self._bos)
        if self._openings[0].removeprefix(self._bos).startswith(_SYSTEM):  # The system's text has no marker before it.
            return bare in start and not (self._bos and self._bos in start)
        for opening in self._openings:
            first_words = opening.removeprefix(self._bos).partition(_SYSTEM)[0].split()[:1]
            if start.startswith(first_words[0] if first_words else ""):
                return True
        return False
