"""Tells the decoders on all ranks which samples are no longer wanted, in the middle of a round."""

import json
import math
import time
from typing import Any

import torch.distributed as dist
from olmo_core.distributed.utils import get_rank, get_world_size

_KEY = "open_rl cancelled samples"
_POLL_SECONDS = 0.05


class Cancellations:
    """The tickets of the cancelled requests. A ticket is a number that all samples of one request have.

    The first rank changes the set, and the others see that through the job's store. No collective could carry it,
    since each rank decodes at its own pace.
    """

    def __init__(self) -> None:
        self._tickets: frozenset[int] = frozenset()
        self._store: Any = None
        self._read_at = -math.inf
        if get_world_size() > 1:
            # A connection of its own, since the thread that answers HTTP writes to it.
            store: Any = dist.distributed_c10d._get_default_store()
            self._store = store.clone()

    def set(self, tickets: frozenset[int]) -> None:
        if tickets != self._tickets and self._store is not None:
            self._store.set(_KEY, json.dumps(list(tickets)))
        self._tickets = tickets

    def tickets(self) -> frozenset[int]:
        if get_rank() > 0 and time.monotonic() > self._read_at + _POLL_SECONDS:
            self._read_at = time.monotonic()
            if self._store.check([_KEY]):
                self._tickets = frozenset(json.loads(self._store.get(_KEY)))
        return self._tickets
