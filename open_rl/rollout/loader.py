"""The Trainer's data loader: each batch is sampled, scored and given advantages when it is asked for."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.algorithms.advantages import has_signal
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.data.prompts import Prompt, PromptSet
from open_rl.rewards.length import penalise_length
from open_rl.rewards.outcome import Score
from open_rl.rollout.batch import Batch, make_batch, rewards_of
from open_rl.rollout.engine import Completion, Sampling
from open_rl.rollout.sampler import Group, PendingGroup, Sample, Sampler
from open_rl.rollout.settings import RolloutSettings
from open_rl.support.display import Task
from open_rl.support.halt import Interrupted
from open_rl.support.stopwatch import Stopwatch

log = logging.getLogger(__name__)


class PromptStream:
    """The prompts without end, in a new order each epoch. Any position can be read without the ones before it."""

    def __init__(self, prompts: PromptSet, seed: int) -> None:
        self._prompts, self._seed = prompts, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __getitem__(self, position: int) -> tuple[int, Prompt]:
        epoch, index = divmod(position, len(self._prompts))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._prompts))
        return epoch, self._prompts[int(self._order[index])]


class RolloutLoader(DataLoaderBase):
    """To the Trainer this is one endless epoch. Its whole state is how far into the stream training has got.

    What was sampled ahead of that is sampled again after a resume, so no prompt is lost or trained on twice.
    """

    batch: Batch
    """The current step's."""

    def __init__(
        self,
        prompts: PromptSet,
        sampler: Sampler,
        sampling: Sampling,
        settings: RolloutSettings,
        algorithm: AlgorithmSettings,
        total_steps: int,
        stopwatch: Stopwatch,
        work_dir: Path,
        dp_group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(
            work_dir=work_dir,
            global_batch_size=settings.samples_per_step,
            dp_world_size=get_world_size(dp_group),
            dp_rank=get_rank(dp_group),
        )
        self.sampler, self.sampling, self.settings, self.algorithm = sampler, sampling, settings, algorithm
        self._stream, self._stopwatch = PromptStream(prompts, sampler.seed), stopwatch
        self._step = self._position = self._episodes = 0
        self._total_steps, self._has_reached_cap = total_steps, False
        self._queue: deque[tuple[int, PendingGroup | None]] = deque()
        self._taken_to = self._queued_to = 0
        self._solved: set[int] = set()
        self._prompt_count = len(prompts)
        self._step_positions: list[int] = []
        self._replayed: list[Group] | None = None

    @property
    def is_exhausted(self) -> bool:
        """Whether `no_resampling_pass_rate` has retired every prompt."""
        return len(self._solved) == self._prompt_count

    @property
    def total_batches(self) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "position": self._position,
            "episodes": self._episodes,
            "solved": sorted(self._solved),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step, self._position, self._episodes = (state_dict[key] for key in ("step", "position", "episodes"))
        self._queued_to = self._position
        self._solved = set(state_dict["solved"] if self.settings.no_resampling_pass_rate else ())

    def batch_state(self) -> list[dict[str, Any]]:
        """Returns the current batch's groups as plain data, for a checkpoint that is saved between two updates."""
        return [
            {
                "position": position,
                "policy_step": group.policy_step,
                "samples": [*map(dataclasses.asdict, group.samples)],
            }
            for position, group in zip(self._step_positions, self.batch["groups"], strict=True)
        ]

    def replay(self, batch_state: list[dict[str, Any]]) -> None:
        """Makes the next batch of these groups, since the weights that sampled them are gone."""
        self._replayed = []
        for group in batch_state:
            samples = [
                Sample(Completion(**each["completion"]), each["text"], Score(**each["score"]))
                for each in group["samples"]
            ]
            self._replayed.append(Group(self._stream[group["position"]][1], group["policy_step"], samples))
        self._step_positions = [group["position"] for group in batch_state]
        self._taken_to = self._queued_to = self._step_positions[-1] + 1

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch = epoch

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # This is how a loader tells the Trainer to skip its dry run.

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return sum(len(episode.completion) for episode in batch["episodes"])

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        while True:
            if torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode(0)  # The Trainer would have each sampled token warn of its sync.
            try:
                own_samples = self.settings.samples_per_step // self.sampler.engine.sampling_ranks
                with Task("Sampling", own_samples) as self.sampler.task:
                    groups = self._replayed or self._sample_groups()
                self._replayed = None
                self.sampler.refuse_failures(groups)
            except Interrupted:
                return
            self.batch = self._finish_step(groups)
            yield cast(dict[str, Any], self.batch)

    def _sample_groups(self) -> list[Group]:
        """With `active_sampling`, in rounds until a full batch has rewards that differ, or the cap is reached."""
        settings = self.settings
        wanted = settings.num_unique_prompts_rollout
        self._step_positions = []
        groups = self._take(wanted)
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
            groups += self._take(count)
        return groups

    def _take(self, count: int) -> list[Group]:
        """The oldest groups in the queue. Waiting for those keeps staleness bounded without dropping long answers."""
        steps_ahead = min(self.settings.async_steps, self._total_steps - self._step - 1)
        missing = count + steps_ahead * self.settings.num_unique_prompts_rollout - len(self._queue)
        upcoming: Iterator[int] = itertools.count(self._queued_to)
        if self._solved:
            upcoming = (position for position in upcoming if self._stream[position][1].row not in self._solved)
        positions = list(itertools.islice(upcoming, max(0, missing)))
        if positions:
            prompts = [self._stream[position] for position in positions]
            size = self.settings.num_samples_per_prompt_rollout
            with self._stopwatch.measure("trainer_waiting_for_data"):
                self._queue += zip(positions, self.sampler.start(prompts, size, self.sampling, self._step), strict=True)
            self._queued_to = positions[-1] + 1
        taken = [self._queue.popleft() for _ in range(count)]
        self._taken_to = taken[-1][0] + 1
        self._step_positions += [position for position, _ in taken]
        groups = self.sampler.collect([group for _, group in taken], self._stopwatch)
        for sample in (sample for group in groups for sample in group.samples):
            length, has_stopped = len(sample.completion.tokens), sample.completion.finish_reason == "stop"
            penalise_length(sample.score, length, has_stopped, self.sampling.max_tokens, self.sampler.scorer.settings)
        return groups

    def _finish_step(self, groups: list[Group]) -> Batch:
        batch = make_batch(groups, self.algorithm, self.settings.filters(self.algorithm))
        lags = [self._step - group.began_at(sample) for group in groups for sample in group.samples]
        batch["metrics"] |= {"num_steps_off_policy": max(lags), "stale_results_dropped": 0}
        if rate := self.settings.no_resampling_pass_rate:
            self._solved |= {
                group.prompt.row for group in groups if fmean(sample.score.correct for sample in group.samples) >= rate
            }
            batch["metrics"]["batch/no_resampled_prompts"] = len(self._solved)
        self._step += 1
        self._position = self._taken_to
        self._episodes += sum(len(group.samples) for group in groups)
        batch["metrics"]["episode"] = self._episodes
        return batch
