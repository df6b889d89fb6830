"""What depends on the device: where to compute, in which precision, and how memory is reused."""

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
