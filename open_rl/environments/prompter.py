"""An episode's end of its transcript, which may be in another process. Only what is new passes between the two."""

import numpy as np

from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.environments.renderers import Renderers
from open_rl.environments.schemas import Schema
from open_rl.environments.transcript import TURNS, Transcript, Update
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.types import DEFAULT_ROLE, Completion, Sampling, as_tokens


class Prompter:
    """Gives the prompt of each of an episode's turns. Messages and schemas must not change once it has seen them."""

    def __init__(self, renderers: Renderers, example: Example, sampling: Sampling) -> None:
        self.chat = renderers.chat
        self.example = example
        self._sampling = sampling
        self._renderers = renderers
        self._number = renderers.add(Transcript(self.chat, _for_rendering(example), sampling))
        self._messages: list[Message] = []
        self._schemas: list[Schema] = []
        self._known_pictures: set[str] = set()
        self.thread = DEFAULT_ROLE
        """The conversation of the latest prompt. It is named after the role that began it."""
        self._contexts: dict[str, np.ndarray] = {}
        """Each conversation's last prompt, and the turn that was sampled after it."""
        self._threads_of_turns: list[str] = []
        self._unreported: tuple[str, np.ndarray] | None = None
        """The content and tokens of the latest turn, until the transcript has been told of it."""

    async def prompt_for(
        self,
        messages: list[Message],
        schemas: list[Schema],
        inline_result: str | None = None,
        role: str = DEFAULT_ROLE,
        pictures: Pictures = NO_PICTURES,
    ) -> tuple[np.ndarray, bool]:
        """Returns the tokens after which the model answers, and whether they end within its thinking."""
        kept = _count_same(self._messages, messages)
        new_schemas = None if schemas == self._schemas else schemas
        self.thread = self._thread_of(messages) or role
        arrived = {key: each.without_content() for key, each in pictures.items() if key not in self._known_pictures}
        self._known_pictures.update(arrived)
        update = Update(
            sampled=self._unreported,
            kept_messages=kept,
            new_messages=messages[kept:],
            schemas=new_schemas,
            inline_result=inline_result,
            thread=self.thread,
            new_pictures=arrived,
        )
        self._messages[kept:] = messages[kept:]
        self._schemas = schemas
        self._unreported = None
        following = await self._renderers.advance(self._number, update)
        kept_tokens = self._contexts.get(self.thread, as_tokens([]))[: following.kept_tokens]
        self._contexts[self.thread] = np.concatenate([kept_tokens, following.new_tokens])
        return self._contexts[self.thread], following.opens_thinking

    def _thread_of(self, messages: list[Message]) -> str | None:
        """Returns the conversation in which the last of these that the model wrote was sampled."""
        for message in reversed(messages):
            if turns := message.get(TURNS):
                return self._threads_of_turns[turns[-1]]
        return None

    def add(self, completion: Completion) -> Message:
        """Notes the turn that was sampled after the latest prompt, and returns the message that stands for it."""
        content = self.chat.as_content(completion.text, self._sampling)
        self._unreported = content, completion.token_array
        self._contexts[self.thread] = np.concatenate([self._contexts[self.thread], completion.token_array])
        self._threads_of_turns.append(self.thread)
        return {"role": "assistant", "content": content, TURNS: [len(self._threads_of_turns) - 1]}

    def close(self) -> None:
        self._renderers.remove(self._number)


def _count_same(before: list[Message], now: list[Message]) -> int:
    if now[: len(before)] == before:  # The usual case, without a loop in Python.
        return len(before)
    count = 0
    while count < min(len(before), len(now)) and before[count] == now[count]:
        count += 1
    return count


def _for_rendering(example: Example) -> Example:
    """Leaves out the row's other columns, which may be large."""
    return Example(
        example.messages,
        ground_truth=None,
        verifier=None,
        usual_verifier=None,
        is_chat=example.is_chat,
        columns={},
        template_variables=example.template_variables,
        for_system=example.for_system,
    )
