"""Decides which prompts are sampled for each step, and keeps the groups that are sampled ahead of training."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from open_rl.algorithms.advantages import has_signal
from open_rl.data.prompts import Prompt, PromptSet
from open_rl.engines.interface import Sampling
from open_rl.rewards.length import penalise_length
from open_rl.rollout.batch import rewards_of
from open_rl.rollout.producer import PendingGroup, Producer
from open_rl.rollout.settings import RolloutSettings
from open_rl.stopwatch import Stopwatch
from open_rl.types import Completion, Group, Sample, Score, Turn

log = logging.getLogger(__name__)


class PromptStream:
    """The prompts without end, in a new order each epoch. Any position can be read without the ones before it."""

    def __init__(self, prompts: PromptSet, seed: int) -> None:
        self.prompts = prompts
        self._seed = seed
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def __getitem__(self, position: int) -> tuple[int, Prompt]:
        epoch, index = divmod(position, len(self.prompts))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self.prompts))
        return epoch, self.prompts[int(self._order[index])]


class _Queued(NamedTuple):
    """A group that is being sampled, or waits for its step."""

    position: int
    """In the stream."""
    group: PendingGroup


class GroupQueue:
    """Its whole state is how far into the stream training has got. Only the first rank's takes groups.

    What was sampled ahead of that is sampled again after a resume, so no prompt is lost or trained on twice.
    """

    def __init__(
        self,
        stream: PromptStream,
        sampling: Sampling,
        settings: RolloutSettings,
        total_steps: int,
        stopwatch: Stopwatch,
    ) -> None:
        self.stream = stream
        self.sampling = sampling
        self.settings = settings
        self._total_steps = total_steps
        self._stopwatch = stopwatch
        self._step = 0
        self._position = 0
        self._episodes = 0
        self._solved: set[int] = set()
        self._queue: deque[_Queued] = deque()
        self._queued_to = 0
        self._step_positions: list[int] = []
        self._replayed: list[Group] = []
        self._has_reached_cap = False

    @property
    def is_exhausted(self) -> bool:
        """Whether `no_resampling_pass_rate` has retired every prompt."""
        return len(self._solved) == len(self.stream.prompts)

    async def next_groups(self, producer: Producer) -> list[Group]:
        """Returns the next step's groups, scored."""
        producer.epochs_done = self._position / len(self.stream.prompts)
        groups = self._replayed or await self._sample_groups(producer)
        self._replayed = []
        producer.refuse_failures(groups)
        return groups

    def finish_step(self, groups: list[Group]) -> dict[str, float]:
        """Moves the state past these groups, and returns the metrics that only the queue knows."""
        lags = [self._step - group.began_at(sample) for group in groups for sample in group.samples]
        metrics: dict[str, float] = {"num_steps_off_policy": max(lags), "stale_results_dropped": 0}
        if rate := self.settings.no_resampling_pass_rate:
            for group in groups:
                if fmean(sample.score.correct for sample in group.samples) >= rate:
                    self._solved.add(group.prompt.row)
            metrics["batch/no_resampled_prompts"] = len(self._solved)
        self._step += 1
        self._position = self._step_positions[-1] + 1
        self._episodes += len(lags)
        return {**metrics, "episode": self._episodes}

    async def _sample_groups(self, producer: Producer) -> list[Group]:
        """With `active_sampling`, goes on until a full batch has rewards that differ, or the cap is reached."""
        settings = self.settings
        wanted = settings.num_unique_prompts_rollout
        self._step_positions = []
        groups = await self._take(wanted, producer)
        while settings.active_sampling:
            missing = wanted - sum(has_signal(rewards_of(group)) for group in groups)
            count = min(missing, wanted * settings.active_sampling_cap - len(groups))
            if not count:
                if missing and not self._has_reached_cap:
                    self._has_reached_cap = True
                    log.warning(
                        "Active sampling found %d of %d groups with differing rewards in %d prompts, and trains on "
                        "those. Raise active_sampling_cap, or use prompts nearer the model's level.",
                        wanted - missing,
                        wanted,
                        len(groups),
                    )
                break
            groups += await self._take(count, producer)
        return groups

    async def _take(self, count: int, producer: Producer) -> list[Group]:
        """Returns the oldest groups. Waiting for those keeps staleness bounded without dropping long answers."""
        steps_ahead = min(self.settings.async_steps, self._total_steps - self._step - 1)
        await self._fill(count + steps_ahead * self.settings.num_unique_prompts_rollout, producer)
        taken = [self._queue.popleft() for _ in range(count)]
        self._step_positions += [queued.position for queued in taken]
        groups = await producer.collect([queued.group for queued in taken], self._stopwatch)
        for group in groups:
            for sample in group.samples:
                has_stopped = sample.completion.finish_reason == "stop"
                penalise_length(
                    sample.score, sample.length, has_stopped, self.sampling.max_tokens, producer.scorer.settings
                )
        return groups

    async def _fill(self, length: int, producer: Producer) -> None:
        upcoming: Iterator[int] = itertools.count(self._queued_to)
        if self._solved:
            upcoming = (position for position in upcoming if self.stream[position][1].row not in self._solved)
        positions = list(itertools.islice(upcoming, max(0, length - len(self._queue))))
        if positions:
            prompts = [self.stream[position] for position in positions]
            with self._stopwatch.measure("trainer_waiting_for_data"):
                groups = await producer.start(
                    prompts, self.settings.num_samples_per_prompt_rollout, self.sampling, self._step
                )
            self._queue += map(_Queued, positions, groups)
            self._queued_to = positions[-1] + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "position": self._position,
            "episodes": self._episodes,
            "solved": sorted(self._solved),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._position = self._queued_to = state["position"]
        self._episodes = state["episodes"]
        self._solved = set(state["solved"] if self.settings.no_resampling_pass_rate else ())

    def groups_state(self, groups: list[Group]) -> list[dict[str, Any]]:
        """Returns the current step's groups as plain data, for a checkpoint that is saved between two updates."""
        return [
            {"position": position, "policy_step": group.policy_step, "samples": [*map(_sample_state, group.samples)]}
            for position, group in zip(self._step_positions, groups, strict=True)
        ]

    def replay(self, state: list[dict[str, Any]]) -> None:
        """Makes these the next step's groups, since the weights that sampled them are gone."""
        self._replayed = [
            Group(self.stream[group["position"]][1], group["policy_step"], [*map(_sample_from, group["samples"])])
            for group in state
        ]
        self._step_positions = [group["position"] for group in state]
        self._queued_to = self._step_positions[-1] + 1


def _sample_state(sample: Sample) -> dict[str, Any]:
    turns = [{"prompt": turn.prompt, "completion": vars(turn.completion)} for turn in sample.turns]
    return {"turns": turns, "score": vars(sample.score)}


def _sample_from(state: dict[str, Any]) -> Sample:
    turns = [Turn(turn["prompt"], Completion(**turn["completion"])) for turn in state["turns"]]
    return Sample(turns, Score(**state["score"]))
