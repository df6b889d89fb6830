"""The Trainer's data loader for SFT and DPO. Its whole state is how many batches it has given."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from open_rl.demonstrations.batches import Batches
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.forms import DemonstrationsForm
from open_rl.tasks.sampler import Sampler
from open_rl.tasks.task import Task
from open_rl.training.run_loader import PostScore, RunLoader
from open_rl.types import Datum


class DemonstrationBatch(dict[str, Any]):
    """A step's `data`, the numbers of its `rows`, and its `metrics`. Only the first rank's copy is used.

    Nothing was sampled, so its `groups` and `episodes` are empty.
    """

    frozen_episodes = None

    def __init__(self, data: list[Datum], rows: list[int], epoch: float) -> None:
        metrics = {
            "epoch": epoch,
            "batch/rows": len(rows),
            "batch/tokens": sum(len(datum.tokens) + 1 for datum in data),
            "batch/trained_tokens": sum(len(datum.targets) for datum in data),
        }
        super().__init__(data=data, rows=rows, metrics=metrics, groups=[], episodes=[])

    def freeze(self) -> None:
        self["data"] = tuple(self["data"])

    def to_data(self) -> list[Datum]:
        return list(self["data"])


class DemonstrationLoader(RunLoader):
    """The loader of SFT and DPO.

    `held_out` has each eval source's batches, by its name. `sampler` and `tasks` are for evals that sample.
    """

    batch: DemonstrationBatch
    sampler: Sampler | None

    def __init__(
        self,
        batches: Batches,
        held_out: dict[str, Batches],
        sampler: Sampler | None,
        tasks: list[Task],
        stopwatch: Stopwatch,
        work_dir: Path,
        dp_group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(batches.size, stopwatch, work_dir, dp_group)
        self.held_out = held_out
        self.sampler = sampler
        self._batches = batches
        self._tasks = tasks
        self._given = 0

    @property
    def tasks(self) -> list[Task]:
        return self._tasks

    @property
    def new_tokens(self) -> float:
        return self.batch["metrics"]["batch/tokens"]

    def next_batch(self, post_score: PostScore | None = None) -> DemonstrationBatch:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode(0)  # The Trainer would have each wait for a metric warn.
        number = self._given
        self._given += 1
        with self._stopwatch.measure("trainer_waiting_for_data"):
            rows = self._batches.indices(number).tolist()
            self.batch = DemonstrationBatch(self._batches.data(number), rows, self._given / self._batches.per_pass)
        return self.batch

    def begin_stage(self, has_new_data: bool) -> None:
        self._given = 0

    def state_dict(self) -> dict[str, Any]:
        state: DemonstrationsForm = {"batches": self._given}
        return dict(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._given = state_dict["batches"]

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return batch["metrics"]["batch/trained_tokens"]
