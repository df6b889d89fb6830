"""Makes a turn begin in a given way, such as with a call.

Forced text joins the prompt, and only what follows it is sampled, so no forced token is ever a target. A model that
begins each turn by thinking still does. Its reply is then sampled in two pieces, each a `Turn` of the episode:

    <assistant><think>  Let me look.</think>  <tool_call>{"name":  "f", "arguments": {}}</tool_call>
    [ prompt + forced ] [ sampled          ]  [ forced          ]  [ sampled                       ]
"""

from typing import NamedTuple, Protocol

import numpy as np

from open_rl.data.sections import ENDINGS, leading_thought
from open_rl.environments.chat_format import ChatFormat
from open_rl.types import Completion, as_tokens


class SamplePiece(Protocol):
    """Samples one piece of a reply, or returns None once a budget is spent. `goes_on` is for all but the first."""

    async def __call__(
        self, prompt: np.ndarray, max_tokens: int | None, stop: tuple[str, ...], *, goes_on: bool = False
    ) -> Completion | None: ...


class Forced(NamedTuple):
    """How a reply must begin."""

    start: str = ""
    """The first text after any thinking."""
    may_think: bool = True


FREE = Forced()


class ForcedReply:
    """Writes one reply, piece by piece."""

    def __init__(self, chat: ChatFormat, prompt: np.ndarray, sample: SamplePiece, max_tokens: int | None) -> None:
        self._chat = chat
        self._prompt = prompt
        self._sample = sample
        self._tokens_left = max_tokens
        self._tokens: list[int] = []
        self._text = ""
        self._last_piece: Completion | None = None

    async def write(self, forced: Forced, is_thinking: bool, stop: tuple[str, ...]) -> Completion | None:
        """Returns the whole reply, which is for reading and has no log-probs, or None if a budget allows none."""
        tags = self._chat.form.think_tags
        start = forced.start
        if tags and (is_thinking or self._is_about_to_think()) and not leading_thought(start):
            _, _, empty = self._chat.form.empty_thinking.partition(tags.opening)
            inside, _, gap = empty.partition(tags.ending)
            opening = "" if is_thinking else tags.opening
            if forced.may_think:
                await self._add(opening, (*stop, tags.ending))
                if tags.ending not in self._text:  # It was cut off, or has ended its turn within the thinking.
                    return self._whole()
                start = start if self._text[-1].isspace() else gap + start
            else:
                # A prompt that opens the thinking has written the first line break.
                start = opening + (inside.removeprefix("\n") if is_thinking else inside) + tags.ending + gap + start
        has_gone_on = await self._add(start, stop)
        return self._whole(is_cut_off=not has_gone_on)

    def _is_about_to_think(self) -> bool:
        """Whether the model will begin by thinking. A prompt may prevent that, as with Qwen3's `enable_thinking`."""
        has_closed_it = self._chat.decode(self._prompt[-16:]).rstrip().endswith(ENDINGS)
        return bool(self._chat.form.empty_thinking) and not has_closed_it

    async def _add(self, forced_text: str, stop: tuple[str, ...]) -> bool:
        """Adds this text and what the model writes after it. Adds neither, and returns False, if no token is left."""
        if self._tokens_left == 0:
            return False
        tokens = self._tokens + self._chat.tokens_within(forced_text)
        prompt = np.concatenate([self._prompt, as_tokens(tokens)])
        piece = await self._sample(prompt, self._tokens_left, stop, goes_on=self._last_piece is not None)
        if piece is None:
            return False
        self._tokens = tokens + piece.tokens
        self._text += forced_text + piece.text
        self._last_piece = piece
        if self._tokens_left is not None:
            self._tokens_left -= piece.length
        return True

    def _whole(self, is_cut_off: bool = False) -> Completion | None:
        if self._last_piece is None:
            return None
        return Completion.of(self._tokens, [], self._text, "length" if is_cut_off else self._last_piece.finish_reason)
