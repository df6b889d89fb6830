"""The forms in which a row can show the model what to write."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from open_rl.data.messages import Message
from open_rl.pictures.picture import NO_PICTURES, Picture, Pictures
from open_rl.types import Datum, Tokens, as_tokens

IS_TRAINED = "open_rl_trained"
"""The key that marks a message of the assistant's as one to train on."""


def without_training_marks(messages: list[Message]) -> list[Message]:
    return [{name: value for name, value in turn.items() if name != IS_TRAINED} for turn in messages]


@dataclass
class Conversation:
    """Messages for the chat template."""

    messages: list[Message]
    template_variables: dict[str, Any] = field(default_factory=dict)
    """Its `tools` and `chat_template_kwargs`."""
    is_chat: bool = True
    """False where the row has a prompt and its completion as plain text."""
    trains_every_token: bool = False
    pictures: dict[str, Picture] = field(default_factory=dict)

    @property
    def prompt(self) -> list[Message]:
        """The messages before the first that is trained on."""
        first = next((place for place, turn in enumerate(self.messages) if turn.get(IS_TRAINED)), len(self.messages))
        return self.messages[:first]


class Text(NamedTuple):
    """Text that goes through no template. Without a prompt, all of it is trained on."""

    prompt: str
    completion: str


class Sequence(NamedTuple):
    """Tokens, and which of them are trained on. This is what every other form becomes."""

    tokens: np.ndarray
    is_trained: np.ndarray

    @classmethod
    def of(cls, prompt: Tokens, completion: Tokens) -> "Sequence":
        return cls(as_tokens([]), np.zeros(0, bool)).followed_by(prompt, False).followed_by(completion, True)

    def followed_by(self, tokens: Tokens, is_trained: bool) -> "Sequence":
        return Sequence(
            np.concatenate([self.tokens, as_tokens(tokens)]),
            np.concatenate([self.is_trained, np.full(len(tokens), is_trained)]),
        )

    def cut_at(self, length: int) -> "Sequence":
        return Sequence(self.tokens[:length], self.is_trained[:length])

    @property
    def target_places(self) -> np.ndarray:
        """The indices of the tokens that are trained on. The first token is never one, since nothing predicts it."""
        return 1 + np.flatnonzero(self.is_trained[1:]).astype(np.int32)

    def to_datum(self, episode: int, pictures: Pictures = NO_PICTURES) -> Datum:
        places = self.target_places
        return Datum(self.tokens[: places[-1]], places - 1, self.tokens[places], episode=episode, pictures=pictures)


def sequences_of(turns: list[tuple[np.ndarray, np.ndarray]]) -> list[Sequence]:
    """Joins turns' prompts and completions into sequences. As in RL, a turn extends the one its prompt begins with."""
    sequences: list[Sequence] = []
    for prompt, completion in turns:
        if sequences and np.array_equal(prompt[: len(sequences[-1].tokens)], sequences[-1].tokens):
            between = prompt[len(sequences[-1].tokens) :]
            sequences[-1] = sequences[-1].followed_by(between, False).followed_by(completion, True)
        else:
            sequences.append(Sequence.of(prompt, completion))
    return sequences


@dataclass
class StoredSample:
    """A line of a run's traces or evals. Its very tokens are trained on, if they suit this model."""

    sequences: list[Sequence]
    prompt_tokens: np.ndarray
    prompt_text: str
    """What those tokens spell, or a part of that."""
    as_messages: Conversation | None
    """For another tokenizer or template. Traces have no messages."""


Demonstration = Conversation | Text | Sequence | StoredSample


class Reading(NamedTuple):
    """A row as it is understood."""

    answers: tuple[Demonstration, ...]
    """One for SFT. For DPO, the chosen and the rejected one. Each includes the prompt."""
    asked: Any
    """What rows that must not be on both sides of a held-out split have in common."""
    problem: str = ""
    """Why it cannot be trained on, in words that follow a count of rows."""

    @property
    def pictures(self) -> dict[str, Picture]:
        conversations = (answer for answer in self.answers if isinstance(answer, Conversation))
        return {key: picture for each in conversations for key, picture in each.pictures.items()}
