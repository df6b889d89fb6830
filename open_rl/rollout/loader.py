"""The Trainer's data loader: each batch is sampled, scored and given advantages when it is asked for.

The first rank holds the batch. The others get its metrics, and its samples only if a callback there reads them.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.errors import RunError
from open_rl.processes.halt import Interrupted
from open_rl.processes.on_demand import OnDemand
from open_rl.processes.ranks import from_first_rank
from open_rl.rollout.batch import Batch, make_batch
from open_rl.rollout.queue import GroupQueue
from open_rl.rollout.sampler import Sampler
from open_rl.types import Group, Sample


class _Summary(NamedTuple):
    """What every rank is told of a batch."""

    metrics: dict[str, float]
    tokens: int
    queue_state: dict[str, Any]


class _RemoteBatch(UserDict):
    """The batch on a rank other than the first. Its samples are fetched when they are first read."""

    _UNFETCHED = object()

    def __init__(self, metrics: dict[str, float], fetch: Callable[[], Batch]) -> None:
        super().__init__(dict.fromkeys(Batch.__annotations__, self._UNFETCHED), metrics=metrics)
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


class RolloutLoader(DataLoaderBase):
    """To the Trainer this is one endless epoch."""

    batch: Batch
    """The current step's."""

    def __init__(
        self,
        queue: GroupQueue,
        sampler: Sampler,
        algorithm: AlgorithmSettings,
        work_dir: Path,
        dp_group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(
            work_dir=work_dir,
            global_batch_size=queue.settings.samples_per_step,
            dp_world_size=get_world_size(dp_group),
            dp_rank=get_rank(dp_group),
        )
        self.queue = queue
        self.sampler = sampler
        self.settings = queue.settings
        self._algorithm = algorithm
        self._tokens = 0
        self._groups_on_demand = OnDemand() if get_world_size() > 1 else None

    def close(self) -> None:
        self._let_go_of_the_batch()
        if self._groups_on_demand:
            self._groups_on_demand.close()

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        while True:
            if torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode(0)  # The Trainer would have each sampled token warn of its sync.
            try:
                self._load_batch()
            except Interrupted:
                return
            yield cast(dict[str, Any], self.batch)

    def _load_batch(self) -> None:
        groups = self.sampler.run(self.queue.next_groups, "Sampling", self.settings.samples_per_step)
        self._let_go_of_the_batch()
        summary = from_first_rank(lambda: self._finish_batch(groups))
        self._tokens = summary.tokens
        if get_rank() > 0:
            self.queue.load_state_dict(summary.queue_state)
            self.batch = cast(Batch, _RemoteBatch(summary.metrics, self._fetch_batch))

    def _finish_batch(self, groups: list[Group]) -> _Summary:
        if self._groups_on_demand:
            self._groups_on_demand.offer([_before_any_edit(group) for group in groups])
        self.batch = self._make_batch(groups)
        self.batch["metrics"] |= self.queue.finish_step(groups)
        tokens = sum(episode.sample.length for episode in self.batch["episodes"])
        return _Summary(self.batch["metrics"], tokens, self.queue.state_dict())

    def _fetch_batch(self) -> Batch:
        assert self._groups_on_demand is not None
        return self._make_batch(self._groups_on_demand.fetch())

    def _make_batch(self, groups: list[Group]) -> Batch:
        return make_batch(groups, self._algorithm, self.settings.filters(self._algorithm))

    def _let_go_of_the_batch(self) -> None:
        if isinstance(batch := getattr(self, "batch", None), _RemoteBatch):
            batch.fetch = None

    def state_dict(self) -> dict[str, Any]:
        return self.queue.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.queue.load_state_dict(state_dict)

    @property
    def total_batches(self) -> None:
        return None

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch = epoch

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # This is how a loader tells the Trainer to skip its dry run.

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return self._tokens


def _before_any_edit(group: Group) -> Group:
    """Returns a copy that shares the tokens. A callback then finds the same on every rank, whichever is the faster."""
    samples = [Sample(list(sample.turns), copy.deepcopy(sample.score)) for sample in group.samples]
    return Group(group.prompt, group.policy_step, samples)
