"""Checks what a user's kind of episode passes to its policy."""

from typing import Any

import numpy as np

from open_rl.data.messages import Message
from open_rl.pictures.picture import BadPicture, Pictures
from open_rl.pictures.processor import PictureProcessor
from open_rl.pictures.reader import PictureReader, are_parts
from open_rl.pictures.tokens import find_runs


def checked_messages(messages: Any, reader: PictureReader) -> list[Message]:
    """Returns the messages with text as their content, in which each picture is a mark."""
    if not (isinstance(messages, list | tuple) and messages):
        raise TypeError(f"reply takes a list of at least one message, but got {messages!r:.80}")
    return [_checked_message(message, reader) for message in messages]


def _checked_message(message: Any, reader: PictureReader) -> Message:
    content = message.get("content") if isinstance(message, dict) and "role" in message else None
    if isinstance(content, str):
        return message
    if not are_parts(content):
        raise TypeError(f"a message is a dict with a role, and text or parts as its content, but got {message!r:.80}")
    try:
        return {**message, "content": reader.text_of(content)}
    except BadPicture as error:
        raise ValueError(f"a message's picture {error}") from None


def checked_tokens(tokens: Any, vocabulary: int, pictures: Pictures, processor: PictureProcessor | None) -> np.ndarray:
    """Returns the tokens as a new array, since the caller may go on to change its own."""
    array = of_text = np.asarray(tokens)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        raise TypeError(f"complete takes a list of at least one token id, but got {tokens!r:.80}")
    if pictures and processor and array[-1] >= 0:
        find_runs(array, pictures, processor.run_lengths)  # Raises unless each picture's tokens are whole.
        of_text = array[array >= 0]
    if of_text.min() < 0 or of_text.max() >= vocabulary:
        raise ValueError(f"token ids go from 0 to {vocabulary - 1}, but these go from {array.min()} to {array.max()}")
    return array.astype(np.int32)


def checked_role(role: Any) -> str:
    if not (isinstance(role, str) and role):
        raise TypeError(f"role takes a name, but got {role!r:.80}")
    return role


def checked_stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
        raise TypeError(f"stop takes a text or a list of texts, but got {stop!r:.80}")
    return stops
