"""Plays an episode with tools or an environment: the model writes, its calls are answered, and it writes again."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from open_rl.data.columns import Example
from open_rl.data.messages import Message
from open_rl.data.prompts import Prompt
from open_rl.environments.parsers import Call
from open_rl.environments.plan import EpisodePlan
from open_rl.environments.policy import Policy
from open_rl.environments.results import EpisodeFailed, ToolResult
from open_rl.environments.schemas import fits, name_of
from open_rl.environments.settings import GAMES, OPENENV
from open_rl.environments.toolbox import Toolbox
from open_rl.environments.transcript import TURNS
from open_rl.pictures.picture import opened, with_parts
from open_rl.processes.pool import LentWorker
from open_rl.processes.suspects import Suspect
from open_rl.secrecy import scrubbed
from open_rl.types import Sample

log = logging.getLogger(__name__)


class ToolLoop:
    """The environment of `tools` and `environment_factory`."""

    def __init__(self, plan: EpisodePlan, toolbox: Toolbox, copies_environments: bool) -> None:
        self._plan = plan
        self._toolbox = toolbox
        self._copies_environments = copies_environments
        self._last_opening: tuple[int, str] | None = None
        """The group's seed and the opening of the episode that has ended last."""
        self._has_warned = False

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        await _ToolEpisode(prompt.example, policy, self._plan, self._toolbox, self._copies_environments).play()
        self._compare_openings(policy.group_seed, policy.record.opening)
        return policy.finish(policy.record.reward)

    def _compare_openings(self, group_seed: int, opening: str) -> None:
        """Warns once of an environment that no seed reaches. A group's episodes often end one after another.

        It is not refused. The group's other rewards are still independent of what a sample does, so the baseline is
        noisier but adds no bias. TRL passes no seed at all, and the texts may differ in a mere name or port.
        """
        if self._last_opening and not self._has_warned:
            last_seed, last_opening = self._last_opening
            if last_seed == group_seed and last_opening != opening:
                self._has_warned = True
                log.warning(
                    "The environment opens the episodes of one group with different texts. If those are different "
                    "tasks, training is right on average but noisier, since an easy task passes for good play. "
                    "Have its reset take `seed`, and draw the task with that."
                )
        self._last_opening = group_seed, opening


class _ToolEpisode:
    """One episode. It ends when the model calls nothing, the environment is done, or a budget is spent."""

    def __init__(
        self, example: Example, policy: Policy, plan: EpisodePlan, toolbox: Toolbox, copies_environment: bool
    ) -> None:
        self._example = example
        self._policy = policy
        self._record = policy.record
        self._chat = plan.chat
        self._settings = plan.settings
        self._toolbox = toolbox
        self._copies_environment = copies_environment
        self._schemas = plan.schemas_of(example)
        self._name = plan.environment_of(example)
        self._environment = None if self._name is None else plan.catalogue.environments[self._name]
        self._choice = example.tool_choice
        self._steps_left = (self._choice and self._choice.max_steps) or plan.settings.max_steps or float("inf")
        self._rewards: list[tuple[int, float]] = []
        """The turn and the reward of each step that gave one."""
        self._is_done = False
        self._worker: LentWorker
        """Holds the environment, if there is one."""

    async def play(self) -> None:
        final_reward = None
        try:
            final_reward = await self._play()
        finally:  # An episode that fails keeps what its steps have cost.
            self._add_up_rewards(final_reward)

    async def _play(self) -> float | None:
        """Returns what the environment gives at the end."""
        messages = list(self._example.messages)
        if self._name is None:
            await self._converse(messages)
            return None
        workers = self._toolbox.workers
        with workers.place_in(self._name) as place:
            async with workers.lend_to_environment(self._name, self._policy.is_replay) as self._worker:
                opening = self._record.opening = await self._reset(self._name, place)
                last = messages[-1]
                # An OpenEnv server does not know that its text follows a prompt. Others bring their own gap.
                gap = "\n\n" if self._settings.library == OPENENV and last["content"] and opening else ""
                messages[-1] = {**last, "content": last["content"] + gap + self._chat.as_plain_text(opening)}
                await self._converse(messages)
                ending = await self._ask("finish", self._copies_environment)
                if ending.has_left_a_connection:
                    self._worker.retire()
        self._record.environment = ending.packed_copy
        return ending.reward

    async def _reset(self, name: str, place: int | None) -> str:
        example = self._example
        row = example.row
        if self._choice:
            if self._choice.routed_to == name:
                row.pop("environment", None)  # As in TRL, it only chooses.
            configs = self._choice.environments
            row |= configs.get(name) or next(iter(configs.values()), {})
        by_name = {"prompt": example.prompt, "messages": example.messages, "ground_truth": example.given_truth}
        if example.pictures:
            by_name = opened(by_name | {"messages": [with_parts(turn, example.pictures) for turn in example.messages]})
        # A baseline across different tasks would be noisier, so the whole group draws the same.
        opening = await self._ask("reset", name, row, by_name, self._policy.group_seed, place)
        self._policy.pictures.update(opening.pictures)
        return opening.text

    async def _converse(self, messages: list[Message]) -> None:
        chat = self._chat
        continues_last = chat.encoder.continues(messages)  # Whether the next turn belongs to the last message.
        inline_result = None
        while turn := await self._policy.take_turn(messages, self._schemas, inline_result=inline_result):
            if continues_last:
                messages[-1] = _joined(messages[-1], turn.sampled)
            else:
                messages.append(turn.sampled)

            calls = turn.parsed.calls
            if calls:
                replies = await self._answer_calls(calls)
            elif self._environment and self._environment.is_text:
                result = await self._ask("step", self._policy.turns.latest.completion.text, self._record.opens_thinking)
                replies = [self._note(result, {"role": "user"})]
            else:
                return
            if self._is_done:
                return
            if not self._steps_left:
                self._record.counts["max_steps"] += 1
                return

            replies = [{**reply, "content": chat.as_plain_text(reply["content"])} for reply in replies]
            continues_last = bool(calls) and chat.parser.is_inline
            if continues_last:
                inline_result = "\n".join(f"<output>\n{reply['content']}\n</output>\n" for reply in replies)
                messages[-1] = _joined(messages[-1], {"content": inline_result})
            else:
                inline_result = None
                messages += replies

    async def _answer_calls(self, calls: list[Call]) -> list[Message]:
        """Runs a turn's calls one after another, since a later one may rely on an earlier."""
        replies = []
        for call in calls:
            if self._steps_left and not self._is_done:
                self._record.counts["calls"] += 1
                result = await self._answer(call)
                replies.append(self._note(result, {"role": "tool", "name": call.name}))
        return replies

    async def _answer(self, call: Call) -> ToolResult:
        names = [name_of(schema) for schema in self._schemas]
        if call.problem:
            return ToolResult.failed("malformed", f"the call is malformed: {call.problem}.")
        if call.name not in names:
            return ToolResult.failed("unknown", f"there is no tool {call.name!r:.80}. The tools: {', '.join(names)}.")
        number = self._record.counts["calls"]
        is_method = bool(self._environment and call.name in map(name_of, self._environment.schemas))
        if is_method:
            result = await self._ask("call_method", call.name, call.arguments)
        else:
            with self._timing():
                result = await self._toolbox.call(call.name, call.arguments, self._policy.seed_of("call", number - 1))

        is_repeated_failure = self._policy.is_replay and result.failure
        if fits(call.arguments, self._schemas[names.index(call.name)]) and not is_repeated_failure:
            self._toolbox.note_for_health(call.name, call.arguments, result)
        if result.failure is None or result.suspect in (None, Suspect.MODEL):
            return result
        if result.suspect is Suspect.EITHER and number in self._policy.mistaken_calls:
            return result
        # The toolbox has tried its own tool again. A method may have left its environment half changed, so there it is
        # the whole episode that is tried again.
        raise EpisodeFailed(
            result.failure,
            f"the tool {call.name} failed. {result.text}",
            result.suspect,
            is_settled=not is_method,
            retry_after=result.retry_after,
            call=number,
        )

    def _note(self, result: ToolResult, message: Message) -> Message:
        """Counts a step, and returns its message."""
        self._policy.pictures.update(result.pictures)
        self._steps_left -= 1
        self._is_done |= result.done
        self._record.counts["results_cut"] += int(result.is_cut)
        if result.failure:
            self._record.counts[f"failures_{result.failure}"] += 1
            result.text = scrubbed(result.text)  # An error often quotes the address that was called, with its key.
        if result.reward is not None:
            self._rewards.append((len(self._policy.turns) - 1, result.reward))
        self._record.messages.append({**message, "content": result.text})
        return self._record.messages[-1]

    def _add_up_rewards(self, final_reward: float | None) -> None:
        aggregator = self._settings.reward_aggregator or ("last" if self._name in GAMES else "sum")
        counted = self._rewards[-1:] if aggregator == "last" else self._rewards
        if final_reward is not None:
            counted = [*counted, (len(self._policy.turns) - 1, final_reward)]
        for turn, reward in counted:
            self._record.turn_rewards[turn] += reward
        if counted or (self._environment and self._environment.rewards_steps):
            self._record.reward = sum(self._record.turn_rewards)

    async def _ask(self, method: str, *arguments: object) -> Any:
        """Asks the environment. If that hangs or dies, its state is lost, and so is the episode."""
        with self._timing():
            return await self._worker.ask(method, *arguments, seconds=self._settings.tool_timeout)

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._record.tool_seconds += time.perf_counter() - started


def _joined(message: Message, more: Message) -> Message:
    turns = [*message.get(TURNS, ()), *more.get(TURNS, ())]
    return {**message, "content": message["content"] + more["content"], TURNS: turns}
