"""Where processes listen for each other."""

import ipaddress
import resource
import socket
from datetime import timedelta

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def open_store(host: str, listen_at: tuple[str, int], timeout: timedelta) -> dist.TCPStore:
    """A store that others reach under the name `host`. Left to itself, it would listen on every interface."""
    listener = socket.create_server(listen_at)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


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
