"""Records the kernels that a function launches as a CUDA graph, which the host can then launch in one call."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class GraphRecorder:
    """Records CUDA graphs. They share their memory, so a result holds only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def record(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that launches the same kernels on the same tensors. `work` must bear being repeated."""
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        stream = _recording_stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                work()  # What happens only once, such as compiling, cannot be recorded.
                graph, result = _capture(work, self._pool)
        finally:
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> T:
            graph.replay()
            return result

        return replay


def _capture(work: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties torch's cache of memory."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on using the GPU.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _undo_failed_capture(pool)
            raise


def _undo_failed_capture(pool: Any) -> None:
    """Torch before 2.13 would never free memory again, and would refuse to draw random numbers."""
    with contextlib.suppress(RuntimeError):  # A later torch has done this itself.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # Only a capture that succeeds takes the generator out of its state for captures.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()


@functools.cache
def _recording_stream() -> torch.cuda.Stream:
    """Returns the same one each time, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()
