"""Turns one agent's requests into an episode's turns."""

import hashlib
import time
from collections import Counter

import numpy as np

from open_rl.data.messages import Message
from open_rl.data.sections import Thought, leading_thought
from open_rl.environments.chat_format import FOR_SYSTEM
from open_rl.environments.endpoint.dialect import Fields
from open_rl.environments.endpoint.line import Line
from open_rl.environments.endpoint.reply import Reply, ReplyCall, Usage
from open_rl.environments.endpoint.request import ChatRequest, RequestReader, for_template
from open_rl.environments.forcing import FREE, Forced
from open_rl.environments.history import History
from open_rl.environments.policy import ParsedTurn, Policy
from open_rl.environments.transcript import Transcript, Update
from open_rl.errors import InputError
from open_rl.types import DEFAULT_ROLE, Turn


class Refused(Exception):
    """A request that gets status 400."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class AgentEpisode:
    """What the endpoint knows of one running episode."""

    def __init__(self, policy: Policy, turns_may_overlap: bool = False) -> None:
        self.policy = policy
        policy.turns_may_overlap = turns_may_overlap
        policy.seeds_by_prompt = True
        self.line = Line(policy.has_room_for_all)
        self.requests = RequestReader(policy.pictures)
        self.idle_since = time.monotonic()
        self.served_at = self.idle_since
        """Refused requests do not count, or an agent that tries again and again would never time out."""
        self.error: Exception | None = None
        """What went wrong on our side while a request was served."""
        self.is_spent = False
        """Whether a request has been refused since a budget is used up."""
        self.has_ended = False
        self.conversations: dict[str, Fields] = {}
        """For requests that go on from an earlier reply by its id."""
        self.replies: dict[bytes, Reply] = {}
        """By the digest of their request, for a client that has given up waiting and asks again."""
        self._chat = policy.prompter.chat
        self._history = History(self._chat)
        self._equal_turns: Counter[bytes] = Counter()

    def end(self) -> None:
        """Refuses the requests that are still waiting."""
        self.has_ended = True
        self.line.until_all_are_sent = None

    def most_tokens_of(self, request: ChatRequest) -> int | None:
        """Returns the most tokens in the reply, or None if it has no limit or may be sampled in pieces."""
        if request.continue_final_message or self._forced_by(request, prefill="") != FREE:
            return None
        return self.policy.limit_of_a_reply(request.token_limit)

    async def answer(self, request: ChatRequest, given: list[Message]) -> Reply:
        policy = self.policy
        given, prefill = _without_prefill(request, given)
        messages = self._history.as_sampled(given, request.model)
        try:
            taken = await policy.take_turn(
                _with_instructions(request, messages),
                request.tools or [],
                request.token_limit,
                request.stop_strings,
                reads_calls=request.may_call,
                role=request.model,
                forced=self._forced_by(request, prefill),
            )
        except InputError as error:
            raise Refused(str(error)) from None
        if taken is None:
            self.is_spent = True
            budget = "max_steps" if policy.record.counts["max_steps"] else "response_length"
            raise Refused(f"The episode has used its {budget}.", "context_length_exceeded")

        policy.count_calls(taken.parsed)
        reply = self._reply_of(taken, request, splits_thinking=not leading_thought(prefill))
        # As on a server, a stop string and unwanted calls are dropped. Later prompts show the turn as the agent has it.
        sampled = None if reply.stop_string else taken.sampled
        if request.wants_one_call and len(reply.calls) > 1:
            reply = reply._replace(calls=reply.calls[:1])
            sampled = None
        shown = for_template(reply.as_chat_message())
        if policy.turns_may_overlap:
            self._history.as_sampled(given, request.model)  # It may have gone on to another role meanwhile.
        self._history.add_turn(given, messages, shown, sampled or self._history.as_written(shown), policy.record)
        return reply._replace(text=reply.text.lstrip().removeprefix(prefill.lstrip())) if prefill else reply

    def remember(self, chat_fields: Fields, reply: Reply) -> None:
        """Keeps a request with its reply. Equal messages are held once, since each request repeats them."""
        last: Fields = next(reversed(self.conversations.values()), {"messages": [], "tools": None})
        messages = list(chat_fields["messages"])
        for index, old in enumerate(last["messages"][: len(messages)]):
            if old == messages[index]:
                messages[index] = old
        self.conversations[reply.id] = {
            "messages": [*messages, reply.as_chat_message()],
            "instructions": chat_fields["instructions"],
            "tools": last["tools"] if last["tools"] == chat_fields["tools"] else chat_fields["tools"],
        }

    def count_tokens(self, request: ChatRequest, given: list[Message]) -> int:
        """Counts the prompt as a server would make it of this request. That leaves the episode as it was."""
        given, prefill = _without_prefill(request, given)
        messages = _with_instructions(request, [self._history.as_written(message) for message in given])
        transcript = Transcript(self._chat, self.policy.prompter.example, self.policy.sampling)
        update = Update(
            sampled=None,
            kept_messages=0,
            new_messages=messages,
            schemas=request.tools or [],
            inline_result=None,
            thread=DEFAULT_ROLE,
            new_pictures=self.policy.pictures,
        )
        try:
            prompt = transcript.advance(update)
        except InputError as error:
            raise Refused(str(error)) from None
        return len(prompt.new_tokens) + len(self._chat.tokens_within(prefill))

    def _forced_by(self, request: ChatRequest, prefill: str) -> Forced:
        if prefill:
            if self._chat.as_prompt_text(prefill) != prefill:
                raise Refused("The message that the model is to continue holds a special token. Remove that.")
            return Forced(prefill, may_think=False)
        may_think = request.reasoning_effort != "none"
        if request.must_call:
            return Forced(self._chat.start_of_a_call(request.only_tool), may_think)
        if request.response_format and not request.may_call:  # With tools, the answer may not be due yet.
            return Forced(request.response_format.start, may_think)
        return Forced("", may_think)

    def _reply_of(self, taken: ParsedTurn, request: ChatRequest, splits_thinking: bool) -> Reply:
        text, stop_string = _without_stop_string(taken, request.stop_strings)
        thought = None
        if splits_thinking and self._chat.form.think_tags:
            thought = leading_thought(text, taken.opens_thinking)
        if thought:
            text = thought.answer.lstrip("\n")

        turn = taken.turn
        reply_id = self._id_of(turn)
        calls = [
            ReplyCall(f"call_{reply_id}_{index}", call.name, call.arguments)
            for index, call in enumerate(taken.parsed.calls)
            if not call.problem
        ]
        return Reply(
            id=reply_id,
            thinking=thought.thinking.strip() if thought else "",
            text=text,
            calls=calls,
            is_cut_off=turn.completion.finish_reason == "length",
            stop_string=stop_string,
            usage=Usage(len(turn.prompt), turn.completion.length, self._count_thinking(turn, thought)),
        )

    def _id_of(self, turn: Turn) -> str:
        """Returns a reply's id. Some agents put ids into prompts, so it must not depend on the order of requests."""
        digest = hashlib.sha256(turn.prompt.tobytes() + turn.completion.token_array.tobytes()).digest()
        self._equal_turns[digest] += 1
        return f"{digest[:5].hex()}{self._equal_turns[digest]}"

    def _count_thinking(self, turn: Turn, thought: Thought | None) -> int:
        if thought is None:
            return 0
        if not thought.has_ended:
            return turn.completion.length
        ending = self._chat.tokens_within(thought.tags.ending)
        places = np.flatnonzero(turn.completion.token_array == ending[0])
        if len(ending) == 1 and len(places):
            return int(places[0]) + 1
        spelled_out = thought.tags.opening + thought.thinking + thought.tags.ending
        return min(len(self._chat.tokens_within(spelled_out)), turn.completion.length)


def _without_prefill(request: ChatRequest, given: list[Message]) -> tuple[list[Message], str]:
    """Returns the messages before the reply, and the start that the agent has written for it."""
    if not (request.continue_final_message and given[-1]["role"] == "assistant"):
        return given, ""
    if len(given) == 1 or given[-1].get("tool_calls"):
        raise Refused("A message that the model is to continue must follow another, and can have no calls.")
    return given[:-1], given[-1]["content"]


def _without_stop_string(taken: ParsedTurn, stops: tuple[str, ...]) -> tuple[str, str | None]:
    """Returns the turn's text up to the stop string that has ended it, and that. Forced text may hold one too."""
    text, sampled = taken.parsed.content, taken.last_piece
    stop = min((stop for stop in stops if stop in sampled), key=sampled.index, default=None)
    if stop is None:
        return text, None
    ending = sampled[sampled.index(stop) :]
    if not text.endswith(ending):  # Where calls were taken out, the rest has been stripped.
        ending = ending.strip()
    return text.removesuffix(ending), stop


def _with_instructions(request: ChatRequest, messages: list[Message]) -> list[Message]:
    """Adds the schema of the answer, if any, to the system turn. Sampling is not constrained, so it must be told."""
    text = request.response_format.instructions if request.response_format else None
    return [{**messages[0], FOR_SYSTEM: text}, *messages[1:]] if text else messages
