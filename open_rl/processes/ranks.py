"""The learners' process group, and what the first rank exchanges with the others.

Every rank must make the same calls, in the same order. If the first rank fails while it makes what the others wait for,
they all raise, so that they can still save together.
"""

import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import broadcast_object, get_rank, get_world_size, init_distributed, is_distributed

from open_rl.errors import Failure, RunError
from open_rl.processes.launcher import is_launched, launched_learners

T = TypeVar("T")

# Dead ranks are noticed by whoever started them. This only has to outlast one rank's slowest sampling or saving.
COLLECTIVE_TIMEOUT = timedelta(hours=3)


@dataclass
class _Failed:
    """What the first rank sends in place of a result that it could not make."""

    error: Failure


def join_learners() -> None:
    """Starts the process group, if this process is one of several."""
    if is_launched() and launched_learners()[0] > 1 and not is_distributed():
        init_distributed("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", COLLECTIVE_TIMEOUT)


def from_first_rank(make: Callable[[], T]) -> T:
    """Calls `make` on the first rank alone, and returns its result on every rank."""
    if get_rank() > 0:
        return _unwrap(broadcast_object(None))
    try:
        result = make()
    except Exception as error:
        broadcast_object(_Failed(for_other_ranks(error)))
        raise
    broadcast_object(result)
    return result


def scatter(make_shares: Callable[[], Sequence[T]]) -> T:
    """Calls `make_shares` on the first rank alone, and returns this rank's share. No rank is sent another's."""
    if get_rank() > 0:
        return _unwrap(receive(0))
    others = range(1, get_world_size())
    try:
        shares = make_shares()
    except Exception as error:
        for rank in others:
            send(_Failed(for_other_ranks(error)), rank)
        raise
    # One at a time: torch's own scatter would hold every share at once, each padded to the largest.
    for rank in others:
        send(shares[rank], rank)
    return shares[0]


def gather(share: T) -> list[T]:
    """Returns every rank's share on the first rank, and an empty list on the others."""
    if get_rank() > 0:
        send(share, 0)
        return []
    return [share, *(receive(rank) for rank in range(1, get_world_size()))]


def for_other_ranks(error: BaseException) -> Failure:
    """Returns the error in a form that can be sent. A user's own exception may not survive pickling."""
    if isinstance(error, Failure):
        return error
    return RunError(f"Rank {get_rank()} failed:\n{''.join(traceback.format_exception(error)).strip()}")


def send(content: Any, rank: int, group: dist.ProcessGroup | None = None) -> None:
    """Like torch's `send_object_list`, with fewer copies of the content."""
    buffer = io.BytesIO()
    pickle.dump(content, buffer, protocol=5)
    payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    dist.send(torch.tensor([len(payload)]), rank, group)
    dist.send(payload, rank, group)


def receive(rank: int, group: dist.ProcessGroup | None = None) -> Any:
    """Returns what that rank has passed to `send`."""
    size = torch.zeros(1, dtype=torch.int64)
    dist.recv(size, rank, group)
    payload = torch.empty(int(size), dtype=torch.uint8)
    dist.recv(payload, rank, group)
    return pickle.loads(payload.numpy().data)


def _unwrap(received: Any) -> Any:
    if isinstance(received, _Failed):
        raise received.error
    return received
