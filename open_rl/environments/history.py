"""Reads a conversation that someone else keeps, and hands over whole for each turn: an agent, or a user's own kind."""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from open_rl.data.messages import Message
from open_rl.environments.chat_format import ChatFormat
from open_rl.types import DEFAULT_ROLE, Interaction


class History:
    """Puts what was really sampled in place of each reply that comes back. No other text can begin or end a turn.

    Only the messages that are new since the last turn are looked into.
    """

    def __init__(self, chat: ChatFormat, trusted: Sequence[Message] = ()) -> None:
        """A conversation may begin with the `trusted` messages, whose control tokens then stay such."""
        self._chat = chat
        self._trusted = trusted
        self._given: list[Message] = []
        """The conversation as it came last time, and its reply."""
        self._read: list[Message] = []
        """What each of those is rendered as."""
        self._replies: defaultdict[str, list[Message]] = defaultdict(list)
        """The messages as they were sampled, by what was handed out for them."""
        self._role = DEFAULT_ROLE
        self._last_of_role: dict[str, tuple[list[Message], list[Message]]] = {}
        """`_given` and `_read`, as each role left them."""
        self._own_replies: defaultdict[tuple[str, str], list[Message]] = defaultdict(list)
        """Two roles may say the same after different thinking, so a role's own replies come first."""

    def as_sampled(self, given: list[Message], role: str = DEFAULT_ROLE) -> list[Message]:
        """Returns the messages to render for this role's turn."""
        self._switch_to(role, given)
        known = self._count_known(given)
        messages = self._read[:known]
        keys = [_key_of(message) for message in given[known:]]
        still_to_come = Counter(keys)
        for index, key in enumerate(keys, known):
            message = given[index]
            if key in self._replies:
                # Of several equal replies, the last ones are meant.
                equal = self._own_replies.get((role, key)) or self._replies[key]
                messages.append(equal[max(0, len(equal) - still_to_come[key])])
            elif self._is_trusted(index, message):
                messages.append(self._trusted[index])
            else:
                messages.append(self.as_written(message))
            still_to_come[key] -= 1
        return messages

    def as_written(self, message: Message) -> Message:
        """Returns a copy of a message that was not sampled so, in which no text can begin or end a turn."""
        as_text = self._chat.as_plain_text if message["role"] == "tool" else self._chat.as_prompt_text
        return _with_each_text(as_text, message)

    def add_turn(
        self, given: list[Message], read: list[Message], shown: Message, sampled: Message, record: Interaction
    ) -> None:
        """Notes that `given`, rendered as `read`, was answered with `sampled`, which was handed out as `shown`.

        The messages that are new join the record, before that turn's own.
        """
        known = self._count_known(given)
        new = copy.deepcopy(given[known:])  # Their owner may change them later.
        if self._given:
            record.messages[-1:-1] = new
        else:
            added = [message for index, message in enumerate(new) if not self._is_trusted(index, message)]
            record.opening = "\n\n".join(message["content"] for message in added)
        self._given[known:] = [*new, copy.deepcopy(shown)]
        self._read = [*read, sampled]
        self._replies[_key_of(shown)].append(sampled)
        self._own_replies[self._role, _key_of(shown)].append(sampled)

    def _switch_to(self, role: str, given: list[Message]) -> None:
        """Goes back to the role's own conversation, unless it carries on one that it shares with the last role."""
        if role == self._role:
            return
        if self._given:
            self._last_of_role[self._role] = list(self._given), self._read
        self._role = role
        if own := self._last_of_role.get(role):
            is_shared = self._count_known(given) == len(self._given) > len(own[0])
            if not is_shared:
                self._given, self._read = own

    def _count_known(self, given: list[Message]) -> int:
        """Returns how many messages, from the start, are those of the last turn."""
        if given[: len(self._given)] == self._given:
            return len(self._given)
        known = 0
        for new, old in zip(given, self._given, strict=False):
            is_same_reply = new["role"] == "assistant" and _key_of(new) == _key_of(old)
            if not (new == old or is_same_reply):
                break
            known += 1
        return known

    def _is_trusted(self, index: int, message: Message) -> bool:
        return index < len(self._trusted) and message == self._trusted[index]


def _with_each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_each_text(change, name): _with_each_text(change, entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_with_each_text(change, entry) for entry in value]
    return change(value) if isinstance(value, str) else copy.deepcopy(value)


def _key_of(message: Message) -> str:
    """Returns what a reply is recognised by. Stripping its text keeps the key; dropping its thinking does not."""
    thinking = str(message.get("reasoning_content") or "").strip()
    parts = [message["role"], thinking, message["content"].strip(), message.get("tool_calls")]
    return json.dumps(parts, sort_keys=True, default=str)
