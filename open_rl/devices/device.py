"""What depends on the device: where to compute, in which precision, and how cores and memory are used."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import numpy as np
import torch

# The numbers of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_DEFAULT_MMAP_MAX = 65536


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def has_gpu() -> bool:
    return torch.cuda.is_available()


def gpu_memory() -> int:
    """Returns the bytes of one of this machine's GPUs, or 0 without any."""
    return torch.cuda.get_device_properties(0).total_memory if has_gpu() and torch.cuda.device_count() else 0


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns the array on the device, without waiting for the kernels that are still queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def default_dtype_name(on_gpu: bool) -> str:
    return "bfloat16" if on_gpu else "float32"


@contextlib.contextmanager
def borrowing_free_memory(device: torch.device) -> Iterator[int]:
    """Yields a GPU's free bytes. Torch's cache is emptied at both ends, so that it is not left fragmented."""
    torch.cuda.empty_cache()
    try:
        yield torch.cuda.mem_get_info(device)[0]
    finally:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def limiting_threads(count: int | None) -> Iterator[None]:
    """Limits torch to `count` threads. Busy processes with more threads than cores between them slow down tenfold."""
    if count is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Has glibc keep freed memory, as torch does on a GPU. Otherwise each row pays for fresh, zeroed pages."""
    if has_gpu() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
