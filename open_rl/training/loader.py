"""The Trainer's data loader for RL: each batch is sampled, scored and given advantages when it is asked for.

The first rank holds the batch. The others get its metrics, and its samples only if a callback there reads them.
"""

import copy
import dataclasses
import logging
from collections import UserDict, UserList
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import barrier, get_rank, get_world_size

from open_rl.algorithms.batch import Batch, Readings
from open_rl.algorithms.episode import Credit
from open_rl.algorithms.estimator import Estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.data.prompts import MixedPrompts
from open_rl.errors import RunError
from open_rl.processes.halt import Interrupted
from open_rl.processes.on_demand import OnDemand
from open_rl.processes.ranks import from_first_rank
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.forms import AdvantagesForm, QueueForm, SamplesForm
from open_rl.tasks.producer import Producer
from open_rl.tasks.queue import GroupQueue
from open_rl.tasks.sampler import Sampler
from open_rl.tasks.steering import accept_new_rewards
from open_rl.tasks.task import Task
from open_rl.training.run_loader import PostScore, RunLoader
from open_rl.training.train_module import needing_memory_to_train
from open_rl.types import Group, Sample, Sampling

log = logging.getLogger(__name__)


class _Summary(NamedTuple):
    """What every rank is told of a batch."""

    metrics: dict[str, float]
    tokens: int
    queue_state: QueueForm


class _RemoteBatch(UserDict):
    """The batch on a rank other than the first. Its samples are fetched when they are first read."""

    _UNFETCHED = object()

    def __init__(self, metrics: dict[str, float], fetch: Callable[[], Batch]) -> None:
        super().__init__(dict.fromkeys(("groups", "episodes"), self._UNFETCHED), metrics=metrics)
        self.fetch: Callable[[], Batch] | None = fetch

    def __getitem__(self, key: str) -> Any:
        if self.data[key] is self._UNFETCHED:
            if self.fetch is None:
                raise RunError(
                    f"A callback on rank {get_rank()} first reads batch[{key!r}] after that batch's step, when it is "
                    f"gone. Keep batch[{key!r}] during the step, instead of the batch."
                )
            self.data |= {name: value for name, value in self.fetch().items() if self.data.get(name) is self._UNFETCHED}
        return self.data[key]


class _RemoteGroups(UserList):
    """What `post_score` gets on a rank other than the first. The groups are fetched when they are first read."""

    fetch: Callable[[], list[Group]] | None = None

    def __getattr__(self, name: str) -> list[Group]:
        if name != "data":
            raise AttributeError(name)
        if self.fetch is None:
            raise RunError(
                f"A callback on rank {get_rank()} first reads the groups of post_score after that hook, when they are "
                "gone. Keep list(groups) instead."
            )
        self.data = self.fetch()
        return self.data

    @classmethod
    def fetched_by(cls, fetch: Callable[[], list[Group]]) -> "_RemoteGroups":
        groups = cls()
        del groups.data
        groups.fetch = fetch
        return groups


class RolloutLoader(RunLoader):
    """The loader of RL."""

    batch: Batch
    sampler: Sampler

    def __init__(
        self,
        queue: GroupQueue,
        sampler: Sampler,
        algorithm: AlgorithmSettings,
        estimators: list[Estimator],
        stopwatch: Stopwatch,
        work_dir: Path,
        dp_group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(queue.settings.samples_per_step, stopwatch, work_dir, dp_group)
        self.queue = queue
        self.sampler = sampler
        self.settings = queue.settings
        self.estimators = estimators
        self._algorithm = algorithm
        self._as_scored: list[Group] = []
        """The step's groups before any callback's edit."""
        self._resumed: AdvantagesForm | None = None
        """The advantages of a step that was stopped between two updates, until its batch is made again."""
        self._tokens = 0
        self._groups_on_demand = OnDemand() if get_world_size() > 1 else None

    @property
    def prompts(self) -> MixedPrompts:
        """The training prompts."""
        return self.queue.prompts

    @property
    def sampling(self) -> Sampling:
        """How the next training samples are drawn: in a mix, the first task's."""
        return next(iter(self.queue.by_task.values())).sampling.current

    def set_sampling(self, task: str | None = None, **changes: float | None) -> None:
        """Holds `temperature`, `top_p` or `response_length` for groups that begin from now on, also across a resume.

        What is not named stays as it is, and None hands it back to the run's setting. Evals are not affected.
        Without a `task`, it holds for all.
        """
        for name in ("temperature", "top_p"):
            if changes.get(name) not in (None, 1) and not self.sampler.engine.scales_logprobs:
                raise ValueError(
                    f"set_sampling cannot change the {name}, since a vLLM server's log-probs ignore it. "
                    "Start the servers with --logprobs-mode processed_logprobs."
                )
        self.queue.set_sampling(changes, task)

    def set_prompt_weights(self, weights: Mapping[int, float]) -> None:
        """Has these rows come in proportion to their weights, also across a resume. Other rows keep theirs.

        A row is `group.prompt.row`. Every weight starts at 1, and 0 retires a row.
        """
        self.queue.set_prompt_weights(weights)

    def set_task_weights(self, weights: Mapping[str, float | None]) -> None:
        """Holds these tasks' weights, also across a resume. Other tasks keep theirs, and None hands one back."""
        self.queue.mix.set_weights(weights)

    def sample_ahead(self) -> None:
        """In an asynchronous run, begins the next groups now. Call it once the engine has this step's weights."""
        if producer := self.sampler.producer:
            producer.run(self.queue.sample_ahead(producer)).result()

    def close(self) -> None:
        self._let_go_of_the_batch()
        if self._groups_on_demand:
            self._groups_on_demand.close()

    @property
    def tasks(self) -> Collection[Task]:
        return self.queue.tasks.values()

    @property
    def new_tokens(self) -> float:
        return self.batch["metrics"]["batch/sampled_tokens"]

    def begin_stage(self, has_new_data: bool) -> None:
        self.queue.begin_stage(has_new_data)

    def next_batch(self, post_score: PostScore | None = None) -> Batch | None:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode(0)  # The Trainer would have each sampled token warn of its sync.
        try:
            self._load_batch(post_score)
        except Interrupted:
            return None
        return None if self.is_exhausted else self.batch

    def _load_batch(self, post_score: PostScore | None) -> None:
        groups: list[Group] = []
        self._as_scored = []
        rounds = 0
        while counts := from_first_rank(lambda: self.queue.missing(groups)):
            groups.extend(self._sample(counts, post_score))
            rounds += 1
        self.is_exhausted = not rounds
        if self.is_exhausted:
            return
        self._let_go_of_the_batch()
        from_first_rank(lambda: self._begin_batch(groups))
        readings = self._resumed["readings"] if self._resumed else self._read_with_models()
        summary = from_first_rank(lambda: self._finish_batch(readings))
        self._resumed = None
        self._tokens = summary.tokens
        if get_rank() > 0:
            self.queue.load_state_dict(summary.queue_state)
            self.batch = cast(Batch, _RemoteBatch(summary.metrics, self._fetch_batch))

    def _sample(self, counts: Mapping[str, int], post_score: PostScore | None) -> list[Group]:
        """Samples `counts` groups of each task. The first rank gets them, with their final rewards."""

        async def job(producer: Producer) -> list[Group]:
            groups = await self.queue.take(counts, producer)
            self.queue.refuse_failures(self._as_scored + groups, producer)
            return groups

        groups = self.sampler.run(job, "Sampling", self.queue.samples_in(counts))
        if post_score is None:
            self._as_scored += groups
            return groups
        as_scored = [_before_any_edit(group) for group in groups]
        self._as_scored += as_scored
        self._let_go_of_the_batch()
        self._run_post_score(post_score, groups, as_scored)
        from_first_rank(lambda: accept_new_rewards(groups, as_scored))
        return groups

    def _run_post_score(self, post_score: PostScore, groups: list[Group], as_scored: list[Group]) -> None:
        if self._groups_on_demand is None:
            post_score(groups)
            return
        self._groups_on_demand.offer(as_scored)
        remote = _RemoteGroups.fetched_by(self._groups_on_demand.fetch)
        barrier()  # No rank asks before they are on offer.
        post_score(groups if get_rank() == 0 else cast(list[Group], remote))
        remote.fetch = None
        barrier()  # Nothing else is on offer while a rank may still ask.

    def _begin_batch(self, groups: list[Group]) -> None:
        metrics = self.queue.finish_step(groups)
        self.batch = Batch(groups, self._algorithm, metrics)

    @needing_memory_to_train
    def _read_with_models(self) -> Readings:
        """Has the critic and the teacher read the episodes. Every rank must call this."""
        episodes = self.batch["episodes"] if get_rank() == 0 else []
        readings: Readings = {}
        with self._stopwatch.measure("training"):
            for estimator in self.estimators:
                readings |= estimator.read(episodes)
        return readings

    def _finish_batch(self, readings: Readings) -> _Summary:
        batch = self.batch
        batch.readings = readings
        if self._resumed:
            stored = self._resumed["credits"]
            batch.resumed_credits = {form["place"]: Credit(form["advantages"], form["mask"]) for form in stored}
        for estimator in self.estimators:
            estimator.add_advantages(batch)
        if self._groups_on_demand:
            groups = [_before_any_edit(group) for group in batch["groups"]]
            self._groups_on_demand.offer((groups, [episode.credit for episode in batch.every_episode()]))
        tokens = sum(episode.sample.length for episode in batch["episodes"])
        return _Summary(batch["metrics"], tokens, self.queue.state_dict())

    def _fetch_batch(self) -> Batch:
        """Returns a copy of the first rank's batch, as its estimators left it."""
        assert self._groups_on_demand is not None
        groups, credits = self._groups_on_demand.fetch()
        batch = Batch(groups, self._algorithm, {})
        for episode, credit in zip(batch.every_episode(), credits, strict=True):
            episode.reset_to(credit)
        return batch

    def _let_go_of_the_batch(self) -> None:
        """Stops this rank from fetching the last batch, which the first rank no longer offers."""
        if isinstance(batch := getattr(self, "batch", None), _RemoteBatch):
            batch.fetch = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self.queue.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.queue.load_state_dict(cast(QueueForm, state_dict))
        for name, queue in self.queue.by_task.items():
            if held := queue.sampling.held:
                self.set_sampling(name, **held)  # The model's or the engine's limits may be others now.
                values = ", ".join(f"{setting} {value:g}" for setting, value in held.items())
                values += f" for {name}" if len(self.queue.by_task) > 1 else ""
                log.info("Sampling is held at %s, as it was when saved. set_sampling releases each with None.", values)
        if held := self.queue.mix.held:
            values = ", ".join(f"{name} {weight:g}" for name, weight in held.items())
            log.info("Tasks' weights are held at %s, as they were when saved. None releases each.", values)

    def unfinished_samples(self) -> SamplesForm:
        """Returns the step's groups as they were scored, since a resume runs `post_score` on them again."""
        return self.queue.samples_form(self._as_scored)

    def unfinished_advantages(self) -> AdvantagesForm:
        credits = self.batch.trained_credits().items()
        return {
            "readings": self.batch.readings,
            "credits": [{"place": place, "advantages": own.advantages, "mask": own.mask} for place, own in credits],
        }

    def load_unfinished_step(self, samples: SamplesForm | None, advantages: AdvantagesForm) -> None:
        """Makes that step's batch the next one. Only the first rank is given its samples."""
        if samples:
            self.queue.replay(samples)
        self._resumed = advantages

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return self._tokens


def _before_any_edit(group: Group) -> Group:
    """Returns a copy that shares the tokens. A callback then finds the same on every rank, whichever is the faster."""
    samples = [Sample(list(sample.turns), copy.deepcopy(sample.score), sample.interaction) for sample in group.samples]
    return dataclasses.replace(group, samples=samples)
