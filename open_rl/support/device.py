"""What depends on the device: where to compute, in which precision, and how cores and memory are used."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def default_dtype_name() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"


@contextlib.contextmanager
def limiting_threads(count: int | None) -> Iterator[None]:
    """Busy processes that have more threads than cores between them slow down tenfold."""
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
    if torch.cuda.is_available() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
