"""What a Learner is trained towards. The train module knows an algorithm only as this."""

from typing import Protocol

from open_rl.learner.micro_batch import Losses, MicroBatch
from open_rl.types import Datum

OLD_LOGPROBS = "old_logprobs"
"""The input with the policy's log-probs before the step. A step of one update lacks it, since nothing has moved."""
REFERENCE_LOGPROBS = "reference_logprobs"

# These two inputs are (targets, k): the teacher's likeliest tokens.
TEACHER_IDS = "teacher_ids"
TEACHER_LOGPROBS = "teacher_logprobs"


class Objective(Protocol):
    """A loss, with how it is averaged and what it needs."""

    needs: frozenset[str] = frozenset()
    """Those of `OLD_LOGPROBS` and `REFERENCE_LOGPROBS` that the train module must add to the data."""
    needs_whole_episodes: bool = False
    """Whether the loss compares data of one episode, which must then share a row."""
    always_logs: tuple[str, ...] = ()
    """Metrics that are 0, and not missing, in a step without an update."""
    beta: float = 0.0
    """The weight of the reference, which a callback may change."""

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        """Returns one update's data with the input `weights`. The loss is the weighted sum over their targets."""

    def __call__(self, batch: MicroBatch) -> Losses:
        """Returns each target's loss, and metrics. Over a step's updates these are averaged, but for `*_max`."""
