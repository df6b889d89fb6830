"""What both ends of a weight transfer share: a process group of the trainer and some engines."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from open_rl.processes.network import address_towards

BACKEND = "open_rl"


class TransferGroup:
    """A process group in which rank 0 is the trainer, and the others are the engines' tensor-parallel workers."""

    def __init__(self, store: dist.TCPStore, rank: int, size: int, device: torch.device, seconds: float) -> None:
        self.device = device
        self._store = store
        self._timeout = timedelta(seconds=seconds)
        self._group: Any
        if device.type == "cuda":
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            # By default NCCL's watchdog ends the process when a peer dies. These make `wait` raise instead.
            with _setting_variables(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
                self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout = self._timeout
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_towards(store.host))]
            self._group = dist.ProcessGroupGloo(store, rank, size, options)
        self._connect()

    def _connect(self) -> None:
        """Makes a first broadcast, in a thread so that it can time out. NCCL connects in it, with no time limit."""
        greeting: Future[None] = Future()

        def greet() -> None:
            try:
                if self.device.type == "cuda":
                    torch.cuda.set_device(self.device)
                self.broadcast(torch.zeros(1, device=self.device))
                greeting.set_result(None)
            except Exception as error:
                greeting.set_exception(error)

        threading.Thread(target=greet, daemon=True).start()
        try:
            greeting.result(self._timeout.total_seconds())
        except Exception as error:
            self.close()
            # NCCL gives the cause in its message's last lines.
            cause = " ".join(str(error).split()) or "it took too long"
            raise RuntimeError(f"the transfer group did not connect: {cause}") from error

    def broadcast(self, bucket: Tensor) -> None:
        self.start_broadcast(bucket)()

    def start_broadcast(self, bucket: Tensor) -> Callable[[], object]:
        """Returns the function that waits for its end."""
        return functools.partial(self._group.broadcast([bucket]).wait, self._timeout)

    def close(self) -> None:
        self._group.abort()


@contextlib.contextmanager
def _setting_variables(**values: str) -> Iterator[None]:
    """Sets these environment variables for a while. It touches no others, since other threads are reading them."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
