"""What the built-in callbacks share."""

from dataclasses import dataclass
from typing import cast

from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import Callback

from open_rl.training.loader import RolloutLoader
from open_rl.training.trainer import RLTrainer
from open_rl.types import Group


@dataclass
class RunCallback(Callback):
    """A callback with typed access to the run's parts."""

    @property
    def rl(self) -> RLTrainer[RolloutLoader]:
        """`trainer`, typed to show the run's parts. In SFT and DPO, its loader is really a `DemonstrationLoader`."""
        return cast(RLTrainer, self.trainer)

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0. Callbacks run on every rank, and only that one writes the run's files."""
        return get_rank() == 0

    @property
    def is_last_step(self) -> bool:
        return self.step == self.trainer.max_steps

    def post_score(self, groups: list[Group]) -> None:
        """Runs on freshly scored groups, before their advantages are computed. It may set `sample.score.reward`.

        The step's number has not risen yet. With `active_sampling` it runs again for each further round of groups.
        """

    def is_due(self, every: int | None) -> bool:
        return every is not None and every > 0 and self.step > 0 and self.step % every == 0

    def record(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.trainer.record_metric(name, value)
