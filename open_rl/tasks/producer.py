"""The producer turns prompts into groups of scored samples. A run has one, on the first rank, in a thread of its own.

Each episode is a coroutine that awaits the engine. The scorer awaits the episodes, and scores each as it ends.
"""

import asyncio
import dataclasses
import hashlib
import itertools
import sys
import threading
import time
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from open_rl.data.columns import TrainerState
from open_rl.data.prompts import Prompt
from open_rl.engines.interface import Engine, EpisodeId
from open_rl.environments.interface import Policy
from open_rl.errors import RunError
from open_rl.processes.event_loop import EventLoop
from open_rl.processes.stopwatch import Stopwatch
from open_rl.rewards.failure_reward import give_failure_rewards
from open_rl.rewards.length import penalise_length
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.settings import LARGEST_REWARD
from open_rl.tasks.screen import Screen
from open_rl.tasks.task import RunningTask
from open_rl.terminal.display import Activity
from open_rl.types import Completion, Group, Sample, Sampling, Score

T = TypeVar("T")

_WHOLE_GROUP = -1
"""In place of a sample's number."""


def sample_seed(run_seed: int, epoch: int, row: int, number: int) -> int:
    """Returns a sample's seed. It depends on what is sampled, and not on batching, rank count or restarts."""
    return int.from_bytes(hashlib.sha256(f"{run_seed} {epoch} {row} {number}".encode()).digest()[:8]) >> 1


@dataclass
class PendingGroup:
    """A group whose episodes have begun."""

    prompt: Prompt
    policy_step: int
    episodes: list[asyncio.Task[Sample]]
    scored: asyncio.Task[Group]

    @property
    def is_ready(self) -> bool:
        return self.scored.done()

    @property
    def has_equal_rewards(self) -> bool:
        """False until that is known."""
        has_result = self.is_ready and not self.scored.cancelled() and self.scored.exception() is None
        return has_result and self.scored.result().has_equal_rewards

    def cancel(self) -> None:
        for job in [*self.episodes, self.scored]:
            job.cancel()


class _Places:
    """Counts a task's unfinished episodes, and limits those under way to the most that its environment allows."""

    def __init__(self, most: int | None) -> None:
        self._most = most or sys.maxsize
        self.free = asyncio.Semaphore(self._most)
        self.unfinished = 0

    @property
    def live(self) -> int:
        """How many episodes are under way.

        A place goes straight to the oldest episode without one, so this count never depends on timing.
        """
        return min(self.unfinished, self._most)


class Producer:
    """Plays and scores episodes on its own event loop. `start` and `collect` belong in a job that is given to `run`."""

    def __init__(self, engine: Engine, tasks: Mapping[str, RunningTask], seed: int, total_steps: int = 1) -> None:
        self.engine = engine
        self.seed = seed
        self.total_steps = total_steps
        self.epochs_done = 0.0
        """Passes over the data so far. Reward functions are told of this and of the steps."""
        self.progress: Activity | None = None
        """Advanced by one for each episode that ends."""
        self._tasks = tasks
        self._places = {name: _Places(task.environment.most_episodes) for name, task in tasks.items()}
        self._group_numbers = itertools.count()
        self._changed = threading.Event()
        self._loop = EventLoop("producer")

    def scorer_of(self, task: str) -> Scorer:
        return self._tasks[task].scorer

    def close(self) -> None:
        self._loop.close()

    def run(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        future = self._loop.run(job)
        future.add_done_callback(lambda _: self._changed.set())
        return future

    def wait(self, job: Future, seconds: float) -> bool:
        """Waits up to `seconds` for the job to end. Returns True, at once, if the engine needs the learners."""
        deadline = time.monotonic() + seconds
        while True:
            self._changed.clear()
            if job.done():
                return False
            live = self._live_episodes()
            # The count is read again, since more episodes may have been beginning while it was first read.
            if self.engine.needs_learners(live) and live == self._live_episodes():
                return True
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            self._changed.wait(remaining)

    def screen_of(self, task: str, is_eval: bool = False) -> Screen | None:
        return self._tasks[task].eval_screen if is_eval else self._tasks[task].screen

    def _live_episodes(self) -> int:
        return sum(places.live for places in self._places.values())

    def start(
        self, prompts: Iterable[tuple[int, Prompt]], size: int, sampling: Sampling, step: int, is_eval: bool = False
    ) -> list[PendingGroup]:
        """Begins `size` episodes for each (epoch, prompt). They go on whether or not anything waits for them.

        None runs before the caller next awaits, so all that a job begins in one go share the embedded engine's round.
        """
        state = TrainerState(step, self.total_steps, self.epochs_done)
        groups = []
        for epoch, prompt in prompts:
            has_turns = self._tasks[prompt.task].environment.has_turns
            group_number = next(self._group_numbers)
            group_seed = sample_seed(self.seed, epoch, prompt.row, _WHOLE_GROUP) % 2**31  # Fits any generator.
            episodes = []
            for number in range(size):
                seed = sample_seed(self.seed, epoch, prompt.row, number)
                episode_id = EpisodeId(group_number, number, has_turns)
                episodes.append(self._begin_episode(prompt, sampling, seed, group_seed, episode_id))
            scored = _begin(self._score(Group(prompt, step, [], sampling), episodes, state, is_eval))
            groups.append(PendingGroup(prompt, step, episodes, scored))
        return groups

    async def collect(self, pending: list[PendingGroup], stopwatch: Stopwatch, is_eval: bool = False) -> list[Group]:
        """Waits until the groups are sampled and scored."""
        with stopwatch.measure("trainer_waiting_for_data"):
            await asyncio.gather(*(episode for group in pending for episode in group.episodes))
        with stopwatch.measure("rewards"):
            groups = [await group.scored for group in pending]
        for name, task in self._tasks.items():
            # An eval's mean, or a lone sample's baseline, reaches across groups. So the lowest reward must too.
            own = [group for group in groups if group.prompt.task == name and (is_eval or len(group.samples) == 1)]
            give_failure_rewards([[sample.score for sample in group.samples] for group in own], task.scorer.settings)
        return groups

    def refuse_failures(self, groups: list[Group], scores_by_task: Mapping[str, list[Score]]) -> None:
        """Raises `RunError` if too many of a task's scores have failed, a tool is broken, or a reward is too large."""
        for name, task in self._tasks.items():
            error = task.scorer.failures.too_many(scores_by_task.get(name, []))
            if task.environment.health and task.scorer.settings.max_reward_failure_share < 1:
                error = task.environment.health.broken_tool() or error
            if error:
                raise error if len(self._tasks) == 1 else RunError(f"In the task {name}: {error}")
        for group in groups:
            for sample in group.samples:
                reward = max(sample.score.every_reward, key=abs, default=0.0)
                if not abs(reward) <= LARGEST_REWARD:
                    raise RunError(
                        f"A sample of {group.prompt.source} got the reward {reward:g}, and float32 allows "
                        f"{LARGEST_REWARD:g}. Its terms: {sample.score.metrics}. "
                        "Scale reward_fn or reward_weights down."
                    )

    def _begin_episode(
        self, prompt: Prompt, sampling: Sampling, seed: int, group_seed: int, episode_id: EpisodeId
    ) -> asyncio.Task[Sample]:
        places = self._places[prompt.task]
        pictures = dict(prompt.example.pictures)

        async def draw(tokens: np.ndarray, own_sampling: Sampling, own_seed: int) -> Completion:
            # Once the request has reached the engine, it may be the last that a round was waiting for.
            asyncio.get_running_loop().call_soon(self._changed.set)
            return await self.engine.sample(
                tokens, own_sampling, seed=own_seed, episode_id=episode_id, pictures=pictures
            )

        async def play() -> Sample:
            async with places.free:
                environment = self._tasks[prompt.task].environment.environment
                return await environment.play(
                    prompt, Policy(draw, sampling, seed, group_seed=group_seed, pictures=pictures)
                )

        def note_its_end(_: asyncio.Task) -> None:
            places.unfinished -= 1
            if self.progress:
                self.progress.advance()
            self._changed.set()

        places.unfinished += 1
        episode = _begin(play())
        episode.add_done_callback(note_its_end)
        return episode

    async def _score(
        self, group: Group, episodes: list[asyncio.Task[Sample]], state: TrainerState, is_eval: bool
    ) -> Group:
        """Returns the group with its samples. An eval's have no length penalty."""
        scorer = self._tasks[group.prompt.task].scorer
        scores = await scorer.score(dataclasses.replace(group.prompt.example, trainer_state=state), episodes)
        for episode, score in zip(episodes, scores, strict=True):
            sample = episode.result()
            sample.score = score
            if not is_eval:
                has_stopped = sample.finish_reason == "stop"
                penalise_length(score, sample.length, has_stopped, group.sampling.max_tokens, scorer.settings)
            group.samples.append(sample)
        give_failure_rewards([scores], scorer.settings)
        return group


def _begin(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(coroutine)
    # `collect` raises its error. Reading that here keeps asyncio from also logging it if the run ends first.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
