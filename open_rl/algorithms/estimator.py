"""What gives a batch its advantages. A run has one estimator for its rewards, and a teacher is a second."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from open_rl.algorithms.batch import Batch, Readings
from open_rl.algorithms.episode import Episode
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import MicroBatch, Read
from open_rl.processes.ranks import from_first_rank
from open_rl.types import Datum, joined


class Estimator(Protocol):
    """Adds to the episodes' advantages, which start at 0. Only one that has a model needs its own `read`."""

    def read(self, episodes: list[Episode]) -> Readings:
        """Runs a model over the episodes that will be trained on. Every rank calls this, and only the first has any.

        The result joins `batch.readings`. A stop between two updates saves those, since the model may have changed.
        """
        return {}

    def add_advantages(self, batch: Batch) -> None:
        """Runs on the first rank. It may also add to the episodes' `inputs`, and to the batch's metrics."""


def read_episodes(
    learner: Learner,
    episodes: list[Episode],
    read: Read = MicroBatch.logprobs,
    sequences_of: Callable[[Episode], list[Datum]] = lambda episode: episode.sequences,
) -> list[np.ndarray]:
    """Returns what `read` gives for each episode's sampled tokens."""
    by_episode: list[list[Datum]] = []
    from_first_rank(lambda: by_episode.extend(map(sequences_of, episodes)))  # So that an error reaches every rank.
    results = iter(learner.forward([datum for sequences in by_episode for datum in sequences], read))
    return [joined([next(results) for _ in sequences]) for sequences in by_episode]
