"""Lets a rank fetch a value from the first rank at a moment of its own choosing, which no collective allows."""

import contextlib
import itertools
import threading
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from olmo_core.distributed.utils import broadcast_object, get_rank

from open_rl.processes.ranks import COLLECTIVE_TIMEOUT, receive, send

_CLOSING = 0  # In place of an asking rank. The first rank never asks.
_LONG_WAIT = timedelta(days=1)


class OnDemand:
    """A rank queues its number in the job's store, and a thread of the first rank then sends it the value.

    Every rank must build this, and only where there are several.
    """

    def __init__(self) -> None:
        name = broadcast_object(f"open_rl on demand {uuid.uuid4().hex}")
        store: Any = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(name, store)
        # A group of its own, since the thread sends while the first rank may be in any collective.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._value: Any = None
        self._thread: threading.Thread | None = None
        if get_rank() == 0:
            # A waiting store keeps its connection busy, so the thread gets another.
            own_store = dist.PrefixStore(name, store.clone())
            self._thread = threading.Thread(target=self._answer, args=(own_store,), name="on demand", daemon=True)
            self._thread.start()

    def offer(self, value: Any) -> None:
        """On the first rank, sets what the others get from now on. It must not be changed afterwards."""
        self._value = value

    def fetch(self) -> Any:
        """On another rank, returns a copy of what is on offer."""
        self._ask(get_rank())
        return receive(0, self._group)

    def close(self) -> None:
        if self._thread:
            with contextlib.suppress(dist.DistNetworkError):  # Without the store, the thread has ended already.
                self._ask(_CLOSING)
            self._thread.join(10)

    def _ask(self, rank: int) -> None:
        """Queues a request in the store."""
        number = self._store.add("asked", 1)
        self._store.set(f"request {number}", str(rank))

    def _answer(self, store: dist.Store) -> None:
        """Sends the value for each request in turn, until it is closed."""
        # If the store or an asking rank has gone, the job is ending, and whoever started it says why.
        with contextlib.suppress(RuntimeError):
            for number in itertools.count(1):
                key = f"request {number}"
                while not store.check([key]):
                    with contextlib.suppress(dist.DistStoreError):  # No rank has asked for that long.
                        store.wait([key], _LONG_WAIT)
                rank = int(store.get(key))
                store.delete_key(key)
                if rank == _CLOSING:
                    return
                send(self._value, rank, self._group)
