"""DPO's reference log-probs. They are computed once, before training, and kept beside the tokens in the cache."""

import dataclasses
import io
from collections.abc import Callable

import numpy as np
from filelock import FileLock
from olmo_core.distributed.utils import get_rank

from open_rl.algorithms.supervised import answer_numbers
from open_rl.data.cache import cache_key, cache_path
from open_rl.demonstrations.batches import Batches
from open_rl.files import write_file
from open_rl.learner.learner import Learner
from open_rl.processes.ranks import from_first_rank
from open_rl.terminal.display import Activity


def with_reference(batches: Batches, count: int, reference: Callable[[], Learner], model_key: object) -> Batches:
    """Returns the batches with the reference's log-probs, on the first rank. Every rank must call this.

    Only the first `count` batches get them, and those of later passes. A start that is cut short keeps what it has
    computed. `model_key` must cover all that their last bits depend on, or a run would depend on what is cached.
    """
    key = cache_key(model_key, batches.rows.fingerprint, batches.size, batches.seed)
    totals = np.empty((0, 2))

    def find_missing() -> list[int]:
        nonlocal totals
        totals = _open(key, len(batches.rows))
        numbers = range(min(count, batches.per_pass))
        return [number for number in numbers if np.isnan(totals[batches.indices(number)]).any()]

    missing = from_first_rank(find_missing)
    with Activity("Computing the reference's log-probs", len(missing)) as activity:
        for number in missing:
            data = batches.data(number) if get_rank() == 0 else []
            logprobs = reference().forward(data)
            if data:
                sums = np.bincount(answer_numbers(data), [each.sum(dtype=float) for each in logprobs])
                totals[batches.indices(number)] = sums.reshape(-1, 2)
            activity.advance()
    return dataclasses.replace(batches, reference=totals) if get_rank() == 0 else batches


def _open(key: str, rows: int) -> np.ndarray:
    """Maps the file into memory. What is not computed yet is NaN."""
    path = cache_path(f"{key}.npy")
    with FileLock(path.with_suffix(".lock")):
        try:
            return np.load(path, mmap_mode="r+")
        except (OSError, ValueError, EOFError):
            content = io.BytesIO()
            np.save(content, np.full((rows, 2), np.nan))
            write_file(path, content.getvalue())
            return np.load(path, mmap_mode="r+")
