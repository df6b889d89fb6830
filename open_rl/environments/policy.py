"""The model, as one episode sees it. It samples turns, keeps the episode within its budget, and makes its Sample."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import hashlib
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from open_rl.data.messages import Message
from open_rl.data.sections import OPENINGS
from open_rl.environments.arguments import checked_messages, checked_role, checked_stops, checked_tokens
from open_rl.environments.forcing import FREE, Forced, ForcedReply
from open_rl.environments.history import History
from open_rl.environments.parsers import Parsed
from open_rl.environments.prompter import Prompter
from open_rl.environments.results import EpisodeFailed, EpisodeResult, encodable
from open_rl.environments.schemas import Schema
from open_rl.environments.template_form import as_tool_calls
from open_rl.environments.turn_log import TurnLog
from open_rl.errors import RunError
from open_rl.pictures.picture import Picture
from open_rl.pictures.reader import PictureReader
from open_rl.types import DEFAULT_ROLE, Completion, Interaction, Sample, Sampling, Tokens, Turn, as_tokens, mean_reward

Draw = Callable[[np.ndarray, Sampling, int], Awaitable[Completion]]
"""Has the engine continue tokens, with a seed."""


class Budget(NamedTuple):
    """What an episode may use, beside the `response_length` of its sampling."""

    context: int = sys.maxsize
    """Tokens in a prompt and its turn."""
    tokens_per_turn: int | None = None
    turns: int | None = None


class ParsedTurn(NamedTuple):
    """A turn that was sampled after messages."""

    sampled: Message
    """Stands for the sampled tokens in later prompts."""
    parsed: Parsed
    turn: Turn
    """The whole reply, with any tokens that were forced on it. It is for reading, and not for training."""
    opens_thinking: bool
    last_piece: str
    """The end of its text that was sampled after the last forced token."""


_NO_BOUNDS = Budget()
_MOST_REFUSALS = 1000


class Policy:
    """Samples one episode's turns. An environment calls `reply` or `complete` for each, and returns `finish`.

    `response_length` bounds the sampled tokens, and also how far each conversation grows beyond its first prompt.
    """

    def __init__(
        self,
        draw: Draw,
        sampling: Sampling,
        seed: int,
        budget: Budget = _NO_BOUNDS,
        prompter: Prompter | None = None,
        is_replay: bool = False,
        group_seed: int = 0,
        pictures: dict[str, Picture] | None = None,
    ) -> None:
        self.sampling = sampling
        self.seed = seed
        self.group_seed = group_seed
        """The same for all episodes of a group, and below 2**31. A random task is drawn with it."""
        self.pictures = {} if pictures is None else pictures
        """The episode's. Whoever brings a mark into a message adds its picture here, where `draw` finds it too."""
        self.is_replay = is_replay
        """Whether the episode has begun again, after a failure that may not have been its own."""
        self.mistaken_calls: set[int] = set()
        """The numbers of the calls whose errors earlier plays have shown to be the model's own."""
        self.seeds_by_prompt = False
        """Whether a turn's seed comes from its prompt, so that the order of requests does not count."""
        self.turns_may_overlap = False
        """Whether `take_turn` may be called while the engine samples another, if `has_room_for_all` agrees."""
        self.turns = TurnLog()
        self.record = Interaction()
        self.sampling_seconds = 0.0
        self.error: BaseException | None = None
        """What must end the run, even if the environment has caught it."""
        self._draw = draw
        self._budget = budget
        self._prompter = prompter
        self._history: History | None = None
        self._one_at_a_time = asyncio.Lock()
        self._has_ended = False
        self._refusals = 0
        self._prompts_made = 0
        self._replies = 0
        """How many replies were sampled. A reply that is sampled in pieces is several turns."""
        self._times_asked: Counter[bytes] = Counter()
        self._first_prompt_lengths: dict[str, int] = {}
        """The length of each conversation's first prompt, since roles may each have their own."""

    def for_conversation(self, budget: Budget, prompter: Prompter, is_replay: bool = False) -> "Policy":
        """Returns a policy for the same episode that can also answer messages."""
        policy = Policy(
            self._draw,
            self.sampling,
            self.seed,
            budget=budget,
            prompter=prompter,
            is_replay=is_replay,
            group_seed=self.group_seed,
            pictures=self.pictures,
        )
        policy.mistaken_calls = self.mistaken_calls
        return policy

    def remembering(self) -> "Policy":
        """Returns a policy for the same episode that asks the engine only once for the same turn."""
        drawn: dict[tuple[int, Sampling, int], Completion] = {}

        async def draw(tokens: np.ndarray, sampling: Sampling, seed: int) -> Completion:
            key = hash(tokens.tobytes()), sampling, seed
            if key not in drawn:
                drawn[key] = await self._draw(tokens, sampling, seed)
            return drawn[key]

        return Policy(draw, self.sampling, self.seed, group_seed=self.group_seed, pictures=self.pictures)

    @property
    def prompter(self) -> Prompter:
        assert self._prompter is not None, "Only a policy from `for_conversation` answers messages."
        return self._prompter

    @property
    def is_sampling(self) -> bool:
        return self._one_at_a_time.locked()

    def seed_of(self, *address: Any) -> int:
        """Returns a seed that depends only on the episode and on what it is for."""
        return int.from_bytes(hashlib.sha256(repr((self.seed, address)).encode()).digest()[:8]) >> 1

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a text that follows other tokens."""
        return self.prompter.chat.tokens_within(encodable(text))

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        role: str = DEFAULT_ROLE,
    ) -> Message | None:
        """Returns the model's next message, with its `tool_calls` if any. Returns None once a budget is spent.

        Where a reply comes back among the messages, it keeps the tokens that were sampled for it.
        """
        await self._let_others_run()
        given = checked_messages(messages, PictureReader(self.pictures))
        async with self._own_turn():
            if self._history is None:
                self._history = History(self.prompter.chat, self.prompter.example.messages)
            read = self._history.as_sampled(given, checked_role(role))
            reply = await self._answer(read, copy.deepcopy(list(tools)), max_tokens, checked_stops(stop), role=role)
            if reply is None:
                self._count_refusal()
                return None
            self.count_calls(reply.parsed)
            shown = {name: value for name, value in self.record.messages[-1].items() if name != "sampled"}
            self._history.add_turn(given, read, shown, reply.sampled, self.record)
            return copy.deepcopy(shown)

    async def complete(
        self, tokens: Tokens, max_tokens: int | None = None, stop: str | Sequence[str] = (), role: str = DEFAULT_ROLE
    ) -> Completion | None:
        """Returns what the model writes after these tokens. Returns None once a budget is spent."""
        await self._let_others_run()
        # A model may have more ids than its tokenizer, and sample one of those.
        vocabulary = max(self.prompter.chat.vocabulary_size, self.turns.largest_token + 1)
        prompt = checked_tokens(tokens, vocabulary, self.pictures, self.prompter.chat.encoder.pictures.processor)
        async with self._own_turn():
            completion = await self._sample(prompt, max_tokens, checked_stops(stop), checked_role(role), role)
            if completion is None:
                self._count_refusal()
                return None
            self.record.opens_thinking = self.prompter.chat.decode(prompt[-16:]).rstrip().endswith(OPENINGS)
            self.record.messages.append({"role": "assistant", "content": completion.text, "sampled": completion.text})
            return completion

    def finish(self, reward: float | Mapping[str, Any] | EpisodeResult | None) -> Sample:
        """Returns the episode. With the reward None, it is left to verifiers and reward functions.

        A dict has `score`, or `roles` with each role's reward, and may have metrics beside that.
        """
        result = EpisodeResult.of(reward)
        if result.roles and (forgotten := set(self.record.turn_roles) - result.roles.keys()):
            # Such a mistake would be in every episode, so it ends the run.
            self.error = RunError(
                f"An episode returned rewards for the roles {', '.join(result.roles)}, but {min(forgotten)} also took "
                "a turn. Name each turn's role, as a request's model or as the role of policy.reply, and give each "
                "role a reward, or None to leave it untrained."
            )
            raise self.error
        self.record.reward = mean_reward(result.roles.values()) if result.roles else result.reward
        self.record.role_rewards = result.roles
        self.record.metrics = result.metrics
        turns = self.turns.turns() or [Turn(as_tokens([]), Completion.of([], [], "", "stop"))]
        return Sample(turns, interaction=self.record, pictures=self.pictures)

    # What follows is for the built-in environments.

    async def answer_once(self, tokens: np.ndarray) -> Turn:
        """Samples a whole episode of one turn, whose prompt the plan has checked."""
        return Turn(tokens, await self._draw(tokens, self.sampling, self.seed))

    async def take_turn(
        self,
        messages: list[Message],
        schemas: list[Schema],
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        *,
        reads_calls: bool = True,
        inline_result: str | None = None,
        role: str = DEFAULT_ROLE,
        forced: Forced = FREE,
    ) -> ParsedTurn | None:
        """Like `reply`, for messages that are ready to be rendered. With `inline_result` the last turn goes on."""
        async with self._own_turn():
            return await self._answer(messages, schemas, max_tokens, stop, reads_calls, inline_result, role, forced)

    def limit_of_a_reply(self, max_tokens: int | None) -> int | None:
        """Returns the lower of `max_tokens` and `per_turn_max_tokens`, or None if neither is set."""
        return min(filter(None, [max_tokens, self._budget.tokens_per_turn]), default=None)

    def has_room_for_all(self, limits: list[int]) -> bool:
        """Whether replies with these token limits may all be sampled at the same time, without passing a budget."""
        has_turns = self._budget.turns is None or self._replies + len(limits) <= self._budget.turns
        has_tokens = self.turns.sampled_tokens + sum(limits) <= self.sampling.max_tokens
        return self.turns_may_overlap and has_turns and has_tokens

    def count_calls(self, parsed: Parsed) -> None:
        """Counts calls that are made where we do not see them."""
        self.record.counts["calls"] += len(parsed.calls)
        self.record.counts["failures_malformed"] += sum(bool(call.problem) for call in parsed.calls)

    async def end(self) -> None:
        """Refuses further turns, and waits for one that is under way, since the engine counts on its episode."""
        self._has_ended = True
        async with self._one_at_a_time:
            pass

    async def _let_others_run(self) -> None:
        """Yields to the event loop, which a user's loop that catches every error and tries again would never do."""
        await asyncio.sleep(0)

    def _count_refusal(self) -> None:
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS:
            raise RunError(
                "An environment keeps asking for turns although its budget is spent. "
                "End the episode when `reply` or `complete` returns None."
            )

    @contextlib.asynccontextmanager
    async def _own_turn(self) -> AsyncIterator[None]:
        """Lets the episode take one turn at a time, and notes any error that must end the run.

        The embedded engine starts a round once it has as many requests as episodes, so each may have only one.
        """
        async with self._one_at_a_time:
            if self.error:
                raise self.error
            if self._has_ended:
                raise RunError("The policy was asked for a turn after its episode had ended.")
            started = time.perf_counter()
            try:
                yield
            except asyncio.CancelledError:
                self.error = RunError(
                    "An environment cancelled a turn while it was sampled, so its episode would depend on timing. "
                    "Bound a turn with max_tokens, and not with a timeout."
                )
                raise
            except RunError as error:
                self.error = error
                raise
            finally:
                self.sampling_seconds += time.perf_counter() - started

    async def _answer(
        self,
        messages: list[Message],
        schemas: list[Schema],
        max_tokens: int | None,
        stop: tuple[str, ...],
        reads_calls: bool = True,
        inline_result: str | None = None,
        role: str = DEFAULT_ROLE,
        forced: Forced = FREE,
    ) -> ParsedTurn | None:
        """Renders the messages, samples the reply, and adds it to the record. Returns None once a budget is spent."""
        prompt, is_thinking = await self.prompter.prompt_for(messages, schemas, inline_result, role, self.pictures)
        sample = functools.partial(self._sample, role=role, thread=self.prompter.thread)
        self._prompts_made += 1
        prompts_made, turns_before = self._prompts_made, len(self.turns)
        if forced == FREE:
            completion = await sample(prompt, max_tokens, stop)
        else:
            reply = ForcedReply(self.prompter.chat, prompt, sample, self.limit_of_a_reply(max_tokens))
            completion = await reply.write(forced, is_thinking, stop)
        if completion is None:
            return None
        if prompts_made != self._prompts_made:
            # A turn joins the transcript's latest prompt, and that is now of a turn that has overlapped with this one.
            self._prompts_made += 1
            await self.prompter.prompt_for(messages, schemas, inline_result, role, self.pictures)
        text = completion.text
        parsed = Parsed(text, [])
        if schemas and reads_calls:
            parsed = self.prompter.chat.read_calls(text, schemas, is_thinking)
        self.record.opens_thinking = is_thinking
        last_piece = self.turns.latest.completion.text
        self.record.start_of_last_reply = text.removesuffix(last_piece)
        self.record.messages.append(_as_in_trl(text, parsed))
        if forced != FREE and (pieces := len(self.turns) - turns_before) > 1:
            self.record.messages[-1]["pieces"] = pieces
        return ParsedTurn(self.prompter.add(completion), parsed, Turn(prompt, completion), is_thinking, last_piece)

    async def _sample(
        self,
        prompt: np.ndarray,
        max_tokens: int | None,
        stop: tuple[str, ...],
        role: str,
        thread: str,
        goes_on: bool = False,
    ) -> Completion | None:
        """Samples one turn within what is left of the budgets. Returns None if nothing is."""
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 1):
            raise ValueError(f"max_tokens must be a whole number from 1 up, but is {max_tokens!r:.80}")
        number = len(self.turns)
        if self._replies == self._budget.turns and not goes_on:
            self.record.counts["max_steps"] = 1
            return None
        room = self._room_after(prompt, thread)
        if number == 0 and (room < 1 or not len(prompt)):
            raise EpisodeFailed(
                "no_room",
                f"its first prompt has {len(prompt)} tokens, and the context has {self._budget.context}. "
                "With vLLM, max_prompt_token_length sets the room for it",
                is_settled=True,
            )
        if room < 1:
            self.record.is_out_of_tokens = True
            return None
        sampling = dataclasses.replace(
            self.sampling,
            max_tokens=min(room, self._budget.tokens_per_turn or room, max_tokens or room),
            stop_strings=(*self.sampling.stop_strings, *stop),
        )
        try:
            completion = await self._draw_beside_others(prompt, sampling, self._seed_for(prompt, number))
        except Exception as error:  # Such as the loss of every engine.
            self.error = error
            raise
        self.turns.add(prompt, completion)
        if not goes_on:
            self._replies += 1
        self.record.turn_rewards.append(0.0)
        self.record.turn_roles.append(role)
        self._first_prompt_lengths.setdefault(thread, len(prompt))
        return completion

    async def _draw_beside_others(self, prompt: np.ndarray, sampling: Sampling, seed: int) -> Completion:
        """Awaits the engine. Where turns may overlap, the episode's next turn may begin meanwhile."""
        if not self.turns_may_overlap:
            return await self._draw(prompt, sampling, seed)
        self._one_at_a_time.release()
        try:
            return await self._draw(prompt, sampling, seed)
        finally:
            await self._one_at_a_time.acquire()

    def _seed_for(self, prompt: np.ndarray, number: int) -> int:
        if not self.seeds_by_prompt:
            return self.seed_of("turn", number) if number else self.seed
        digest = hashlib.sha256(prompt.tobytes()).digest()
        self._times_asked[digest] += 1
        return self.seed_of("prompt", digest, self._times_asked[digest])

    def _room_after(self, prompt: np.ndarray, thread: str) -> int:
        """Returns how many tokens may still be sampled after this prompt."""
        growth = len(prompt) - self._first_prompt_lengths.get(thread, len(prompt))
        used = max(self.turns.sampled_tokens, growth)
        return min(self.sampling.max_tokens - used, self._budget.context - len(prompt))


def _as_in_trl(text: str, parsed: Parsed) -> Message:
    message: Message = {"role": "assistant", "content": parsed.content, "sampled": text}
    if well_formed := [call for call in parsed.calls if not call.problem]:
        message["tool_calls"] = as_tool_calls(well_formed)
    return message
