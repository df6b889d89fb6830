"""What the Trainer and the callbacks ask of a loader, whether it samples its batches or reads them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.forms import AdvantagesForm, SamplesForm
from open_rl.tasks.task import Task
from open_rl.types import Group

PostScore = Callable[[list[Group]], None]
"""Runs the callbacks' hook of that name."""


class RunLoader(DataLoaderBase):
    """The base of both loaders. To the Trainer a run is one endless epoch."""

    batch: Any
    """The current step's."""
    sampler: Any
    """None in a run that never samples."""
    is_exhausted = False
    """Whether there was no prompt left for a batch."""

    def __init__(self, size: int, stopwatch: Stopwatch, work_dir: Path, dp_group: dist.ProcessGroup | None) -> None:
        super().__init__(
            work_dir=work_dir,
            global_batch_size=size,
            dp_world_size=get_world_size(dp_group),
            dp_rank=get_rank(dp_group),
        )
        self._stopwatch = stopwatch

    @property
    @abstractmethod
    def tasks(self) -> Collection[Task]:
        """The tasks that are sampled, in training or in evals."""

    @property
    @abstractmethod
    def new_tokens(self) -> float:
        """The tokens by which the current step's speed is measured."""

    @abstractmethod
    def next_batch(self, post_score: PostScore | None = None) -> Any:
        """Returns the next batch, or None if the run is halting or no prompt is left.

        `post_score` is given on all ranks or on none.
        """

    @abstractmethod
    def begin_stage(self, has_new_data: bool) -> None:
        """Goes back to the start of the data, after a checkpoint of another run was loaded."""

    # Only a step of several updates can be saved in part.

    def unfinished_samples(self) -> SamplesForm:
        raise NotImplementedError

    def unfinished_advantages(self) -> AdvantagesForm:
        raise NotImplementedError

    def load_unfinished_step(self, samples: SamplesForm | None, advantages: AdvantagesForm) -> None:
        raise NotImplementedError

    # What OLMo-core asks for.

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        while (batch := self.next_batch()) is not None:
            yield batch

    @property
    def total_batches(self) -> None:
        return None

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch = epoch

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # This is how a loader tells the Trainer to skip its dry run.
