"""Keeps an episode's tokens in step with its messages, without tokenising anything that was sampled.

The template decides what the model reads, so each turn renders the whole conversation as text. As long as that text
goes on from what the model has read and written, those very tokens are kept, and only the new text is tokenised. Where
the template has rewritten the history, as Qwen3's does by dropping old thinking, the episode forks.

    rendered   <user>Q</user><model>A</model>\\n<tool>R</tool><model>
    pieces     [ prompt, tokenised ][ sampled ][ new text, tokenised ]
"""

import bisect
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from open_rl.data.chat import opens_thinking
from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.sections import ENDINGS, leading_thought, open_thinking
from open_rl.environments.chat_format import ChatFormat
from open_rl.environments.schemas import Schema
from open_rl.errors import InputError
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.types import DEFAULT_ROLE, Sampling, as_tokens

TURNS = "open_rl_turns"
"""The key of an assistant message under which it lists the turns that its content comes from."""


class Update(NamedTuple):
    """What has happened in an episode since its last prompt."""

    sampled: tuple[str, np.ndarray] | None
    """The content and the tokens of the turn that was sampled after that prompt."""
    kept_messages: int
    new_messages: list[Message]
    schemas: list[Schema] | None
    """The tools' schemas, or None if they are as before."""
    inline_result: str | None
    """Text that follows that turn within the model's own message. Nothing is rendered then."""
    thread: str
    """Which of the episode's conversations goes on. Roles that do not share one each have their own."""
    new_pictures: Pictures = NO_PICTURES


class NextPrompt(NamedTuple):
    """The next prompt: the first `kept_tokens` of the last prompt and its turn, followed by `new_tokens`."""

    kept_tokens: int
    new_tokens: np.ndarray
    opens_thinking: bool


class _Piece(NamedTuple):
    """A stretch of the context, as text and as tokens."""

    text: str
    tokens: np.ndarray
    turn: int | None = None
    """Which turn sampled it."""
    is_closed: bool = False
    """Whether its tokens end with the end of the turn, which is no part of its text."""


class _Mark(NamedTuple):
    """A place in the last rendered text up to which the pieces are known to fit it."""

    pieces: int
    characters: int
    tokens: int


_START = _Mark(0, 0, 0)


class Transcript:
    """One episode's context. It takes and gives only what is new, so that it can live in another process."""

    def __init__(self, chat: ChatFormat, example: Example, sampling: Sampling) -> None:
        self.chat = chat
        self._example = example
        self._sampling = sampling
        self._messages: list[Message] = []
        self._served: list[Message] = []
        """`_messages` as the template gets them, as far as they have been converted."""
        self._turns_of_messages: list[list[int]] = []
        self._schemas: list[Schema] = []
        self._text = ""
        """The latest rendering."""
        self._pieces: list[_Piece] = []
        self._marks = [_START]
        self._thread = DEFAULT_ROLE
        self._other_threads: dict[str, tuple[str, list[_Piece], list[_Mark]]] = {}
        """The text, pieces and marks of the conversations that are waiting for their turn."""
        self._sampled: list[_Piece] = []
        self._opening = ""
        """The end of the latest prompt from its <think> on, if it ends within thinking."""
        self._openings: list[str] = []
        """The `_opening` of each sampled turn's prompt."""

    def __getstate__(self) -> dict[str, Any]:
        """The process that receives it has a chat format already, with the whole tokenizer."""
        return {**vars(self), "chat": None}

    def advance(self, update: Update) -> NextPrompt:
        """Returns the tokens after which the model writes its next turn. Raises `InputError` if the template fails."""
        self._note(update)
        if update.inline_result is None:
            kept = self._fit_to(self.chat.render(self._for_template(), self._example, self._schemas))
            is_thinking = opens_thinking(self._text, self._messages)
            self._opening = open_thinking(self._text) if is_thinking else ""
        else:
            kept = len(self._pieces)
            self._add_text(update.inline_result)
            was_opened = bool(self._opening_of(self._turns_of_messages[-1]))
            thought = leading_thought(self._messages[-1]["content"], was_opened)
            self._opening = thought.tags.opening if thought and not thought.has_ended else ""

        mark = next(mark for mark in reversed(self._marks) if mark.pieces <= kept)
        kept_tokens = mark.tokens + sum(len(piece.tokens) for piece in self._pieces[mark.pieces : kept])
        new_tokens = np.concatenate([as_tokens([]), *(piece.tokens for piece in self._pieces[kept:])])
        # A sampled piece may still take in an end of turn that follows it, so only other text can be marked.
        if update.inline_result is None and self._pieces[-1].turn is None and len(self._pieces) > kept:
            self._marks.append(_Mark(len(self._pieces), len(self._text), kept_tokens + len(new_tokens)))
        return NextPrompt(kept_tokens, new_tokens, bool(self._opening))

    @property
    def text(self) -> str:
        """The latest prompt, as the template wrote it."""
        return self._text

    def continuation(self, message: Message) -> str | None:
        """Returns what the template adds to the latest prompt for this message, or None if it writes something else."""
        try:
            whole = self.chat.render([*self._served, message], self._example, self._schemas, is_whole=True)
        except InputError:
            return None
        return whole.removeprefix(self._text) if whole.startswith(self._text) else None

    def _note(self, update: Update) -> None:
        if update.sampled:
            content, tokens = update.sampled
            ending = self._sampling.hidden_ending
            is_closed = tokens[-1] in self._sampling.stop_ids
            is_closed = is_closed or bool(ending and ending in self.chat.decode(tokens[-32:]))
            self._sampled.append(_Piece(content, tokens, len(self._sampled), is_closed))
            self._pieces.append(self._sampled[-1])
            self._openings.append(self._opening)
        if update.thread != self._thread:
            self._other_threads[self._thread] = self._text, self._pieces, self._marks
            self._text, self._pieces, self._marks = self._other_threads.pop(update.thread, ("", [], [_START]))
            self._thread = update.thread
        if update.new_pictures:
            pictures = {**self._example.pictures, **update.new_pictures}
            self._example = dataclasses.replace(self._example, pictures=pictures)
        if update.schemas is not None:
            self._schemas = update.schemas
        del self._messages[update.kept_messages :]
        del self._served[update.kept_messages :]
        del self._turns_of_messages[update.kept_messages :]
        for message in update.new_messages:
            self._messages.append({name: value for name, value in message.items() if name != TURNS})
            self._turns_of_messages.append(message.get(TURNS, []))

    def _opening_of(self, turns: list[int]) -> str:
        return self._openings[turns[0]] if turns else ""

    def _for_template(self) -> list[Message]:
        """Returns the messages, with each of the model's as a server would have parsed it."""
        for index in range(len(self._served), len(self._messages)):
            message = self._messages[index]
            is_the_rows_own = self._example.messages[index : index + 1] == [message]
            if message["role"] == "assistant" and not is_the_rows_own:
                opening = self._opening_of(self._turns_of_messages[index])
                message = self.chat.as_served(message, opening, self._example, self._schemas)
            self._served.append(message)
        if self.chat.encoder.continues(self._messages):
            return [*self._served[:-1], self._messages[-1]]
        return self._served

    def _fit_to(self, text: str) -> int:
        """Makes the pieces spell this text. Returns how many of them have stayed."""
        position = self._keep_what_fits(text)
        kept = len(self._pieces)
        # What is left of later turns still keeps its sampled tokens.
        for turn in self._turns_after_the_pieces():
            if remainder := self._remainder_of(self._sampled[turn], text, position):
                start, piece = remainder
                self._add_text(text[position:start])
                self._pieces.append(piece)
                position = self._end_of(piece, text, start) or start
        self._add_text(text[position:])
        self._text = text
        return kept

    def _keep_what_fits(self, text: str) -> int:
        """Drops the pieces from the first that the text does not have. Returns where the others end in it."""

        def differs_before(mark: _Mark) -> bool:
            return not text.startswith(self._text[: mark.characters])

        # Only the pieces after the last mark that holds are looked at one by one.
        if differs_before(self._marks[-1]):
            first_broken = bisect.bisect_left(self._marks, True, key=differs_before)
            del self._marks[first_broken:]
        count, position, _ = self._marks[-1]
        for piece in self._pieces[count:]:
            if (end := self._end_of(piece, text, position)) is None:
                break
            count += 1
            position = end
        del self._pieces[count:]
        return position

    def _turns_after_the_pieces(self) -> list[int]:
        """Returns the turns that the messages have after the last one that is still among the pieces."""
        last_kept = next((piece.turn for piece in reversed(self._pieces) if piece.turn is not None), None)
        later: list[int] = []
        for turns in reversed(self._turns_of_messages):
            for turn in reversed(turns):
                if turn == last_kept:
                    return later[::-1]
                later.append(turn)
        return later[::-1]

    def _add_text(self, text: str) -> None:
        if text or not self._pieces:
            tokens = self.chat.tokens_of(text, is_start=not self._pieces, example=self._example)
            self._pieces.append(_Piece(text, as_tokens(tokens)))

    def _end_of(self, piece: _Piece, text: str, start: int) -> int | None:
        """Returns where the piece ends in the text, if it stands at `start`."""
        if text.startswith(piece.text, start):
            end: int | None = start + len(piece.text)
        else:
            # Many templates trim a message or space its thinking anew. That is no reason to leave the sampled tokens.
            end = None if piece.turn is None else _end_but_for_spaces(piece.text, text, start)
        if end is None or not piece.is_closed:
            return end
        after_spaces = _skip_spaces(text, end)
        if text.startswith(ENDINGS, after_spaces):  # The turn ended within its thinking, which has now been closed.
            return None
        ending = next((each for each in self.chat.endings(self._sampling) if text.startswith(each, after_spaces)), None)
        return end if ending is None else after_spaces + len(ending)

    def _remainder_of(self, piece: _Piece, text: str, position: int) -> tuple[int, _Piece] | None:
        """Returns the longest end of a sampled turn that the text still has, and where it starts."""
        tokens = piece.tokens
        body = tokens[:-1] if tokens[-1] in self._sampling.stop_ids else tokens
        is_shown = ~np.isin(body, list(self._sampling.hidden_ids))

        def text_from(first: int) -> str:
            return self.chat.as_content(self.chat.decode(body[first:][is_shown[first:]]), self._sampling)

        def place_of(first: int) -> int | None:
            """Returns where the text has the turn from this token on, if it does."""
            # An end of turn must follow, or any short answer would be found all over the text.
            remainder = text_from(first)
            places = (text.find(remainder + ending, position) for ending in self.chat.endings(self._sampling))
            return min((place for place in places if place >= 0), default=None)

        # If the text has one end of the turn, it has every shorter one, so bisecting finds the longest.
        first = bisect.bisect_left(range(len(body)), True, key=lambda index: place_of(index) is not None)
        start = place_of(first) if first < len(body) else None
        if start is None:
            return None
        return start, _Piece(text_from(first), tokens[first:], piece.turn, piece.is_closed)


def _skip_spaces(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _end_but_for_spaces(wanted: str, text: str, position: int) -> int | None:
    """Returns where `wanted` ends in the text, if it stands at `position` with any differences in white space."""
    for character in wanted:
        if not character.isspace():
            position = _skip_spaces(text, position)
            if not text.startswith(character, position):
                return None
            position += 1
    return position
