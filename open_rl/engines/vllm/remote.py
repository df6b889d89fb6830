"""Engines on other nodes than rank 0's. Rank 0 asks for each start through the job's store, and that node does it.

The engines' arguments and the run's token go through a private file in the run's folder, since the store is open.
"""

import contextlib
import json
import os
import secrets
import threading
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from open_rl.engines.vllm.placement import Place
from open_rl.engines.vllm.process import EngineProcess
from open_rl.errors import RunError
from open_rl.processes.network import address_towards
from open_rl.stored.folder import RunFolder


def _connect(host: str, port: int) -> dist.Store:
    store = dist.TCPStore(host, port, timeout=timedelta(minutes=10))
    return dist.PrefixStore(f"open_rl engines {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _key(engine: int, event: str, start: int) -> str:
    """Returns the store's key for an event of one start of an engine. Starts count from 1.

    Rank 0 sets "start" and "stop". The engine's node sets "url" and "ended".
    """
    return f"{engine} {event} {start}"


def _access_file(folder: RunFolder) -> Path:
    return folder.engine_log(0).with_name("access.json")


@contextlib.contextmanager
def granting_access(folder: RunFolder, arguments: list[str]) -> Iterator[str]:
    """Writes the private file from which other nodes start their engines, and yields the run's token."""
    path = _access_file(folder)
    token = secrets.token_urlsafe(32)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        # Both ends of a transfer must choose the same network interface.
        nccl = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
        json.dump({"arguments": arguments, "token": token, "nccl": nccl}, file)
    try:
        yield token
    finally:
        path.unlink(missing_ok=True)


class RemoteEngine:
    """Hosts an engine on another node, by asking that node."""

    def __init__(self, number: int, log: Path) -> None:
        self.log = log
        self._number = number
        self._starts = 0
        self._store = _connect(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

    @property
    def has_ended(self) -> bool:
        return self._store.check([_key(self._number, "ended", self._starts)])

    def start(self) -> str:
        self._starts += 1
        self._store.set(_key(self._number, "start", self._starts), "")
        try:
            url_key = _key(self._number, "url", self._starts)
            self._store.wait([url_key], timedelta(seconds=600 if self._starts == 1 else 20))
            return self._store.get(url_key).decode()
        except dist.DistError:
            raise RunError(f"The node of engine {self._number} did not start it. See that node's output.") from None

    def stop(self) -> None:
        with contextlib.suppress(dist.DistError):  # Without the store, the node stops its engines by itself.
            self._store.set(_key(self._number, "stop", self._starts), "")


def _engine_process(folder: RunFolder, number: int, place: Place, leader: str) -> EngineProcess:
    access = json.loads(_access_file(folder).read_bytes())
    return EngineProcess(
        access["arguments"],
        folder.engine_log(number),
        place.devices,
        address=address_towards(leader),
        token=access["token"],
        variables=access["nccl"],
    )


@contextlib.contextmanager
def hosting_engines(everywhere: list[Place], folder: RunFolder, node: int, host: str, port: int) -> Iterator[None]:
    """While this is open, the node starts and stops its engines as rank 0 asks."""
    places = {number: place for number, place in enumerate(everywhere) if place.node == node}
    leaving = threading.Event()
    processes: dict[int, EngineProcess] = {}

    def serve() -> None:
        store = _connect(host, port)
        starts = dict.fromkeys(places, 0)
        with contextlib.suppress(dist.DistNetworkError):  # The leader has ended, and so will this node.
            while not leaving.wait(0.25):
                for number, place in places.items():
                    if store.check([_key(number, "start", starts[number] + 1)]):
                        starts[number] += 1
                        process = processes.setdefault(number, _engine_process(folder, number, place, host))
                        store.set(_key(number, "url", starts[number]), process.start())
                    elif store.check([_key(number, "stop", starts[number])]):
                        processes[number].stop()
                    elif number in processes and processes[number].has_ended:
                        store.set(_key(number, "ended", starts[number]), "")

    thread = threading.Thread(target=serve, name="engine host", daemon=True)
    if places:
        thread.start()
    try:
        yield
    finally:
        leaving.set()
        if places:
            thread.join(10)
        for process in processes.values():
            process.stop()
