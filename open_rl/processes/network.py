"""Where processes listen for each other."""

import contextlib
import ipaddress
import os
import resource
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"
_BEYOND_THIS_NETWORK = "192.0.2.1"  # Reserved for documentation, so it has no route but the default one.


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def own_address(name: str) -> str:
    """Returns where this machine must listen to be reached under `name`."""
    address = address_towards(name)
    if is_loopback(address) and not is_loopback(name):
        # Many machines have their own name as 127.0.1.1. Others then reach them on the usual route.
        with contextlib.suppress(OSError):
            return address_towards(_BEYOND_THIS_NETWORK)
    return address


@contextlib.contextmanager
def collectives_on_loopback() -> Iterator[None]:
    """Keeps NCCL and gloo off the network, for a job on one machine. An interface that the user has chosen stays."""
    names = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") if sys.platform == "linux" else ()
    added = [name for name in names if name not in os.environ]
    os.environ.update(dict.fromkeys(added, "lo"))
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def open_store(host: str, listen_at: tuple[str, int], timeout: timedelta) -> "TCPStore":
    """Opens a store that others reach under the name `host`. Left to itself, it would listen on every interface."""
    from torch.distributed import TCPStore  # Settings import this module, and must not wait for torch.

    listener = socket.create_server(listen_at)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def spare_files() -> int:
    """Raises the limit on open files, and returns how many are to spare. An eval needs over the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted - 256


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
