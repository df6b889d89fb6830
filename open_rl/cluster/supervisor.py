"""Starts this node's learners, or hosts its engines if it has none. The nodes meet at a store on the leader."""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from open_rl.cluster.node import Node
from open_rl.cluster.watch import Watch
from open_rl.config import Config
from open_rl.devices.gpus import refuse_unusable_gpus
from open_rl.engines.vllm.placement import engine_places
from open_rl.engines.vllm.remote import hosting_engines
from open_rl.errors import InputError, RunError, first_line
from open_rl.files.lookup import child_environment
from open_rl.processes.child import Child
from open_rl.processes.network import is_loopback, open_store, own_address
from open_rl.processes.signals import handling_stop_signals
from open_rl.stored.folder import RunFolder

_JOIN_TIMEOUT = timedelta(minutes=30)


def supervise(config: Config, node: Node, function: str, arguments: tuple) -> None:
    signals: list[int] = []
    folder = RunFolder(config.run.folder)
    with contextlib.ExitStack() as stack:
        store = _meet(node)
        stack.enter_context(handling_stop_signals(lambda caught, _: signals.append(caught)))
        exchange = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_call(exchange, function, (config, *arguments))
        learners = stack.enter_context(_running_learners(config, node, store.port, exchange))
        if not learners:
            refuse_unusable_gpus()
            places = engine_places(config.engine, config.learner.learners_by_node, torch.cuda.device_count())
            stack.enter_context(hosting_engines(places, folder, node.number, node.leader, store.port))
        failure = Watch(config, node, store, learners, exchange, signals).until_the_end()
    if failure:
        raise failure


def _meet(node: Node) -> dist.TCPStore:
    """Opens the job's store on node 0, and joins it on the others."""
    try:
        if node.number > 0:
            print(f"Node {node.number} is joining {node.leader}:{node.port}.", file=sys.stderr)
            return dist.TCPStore(node.leader, node.port, timeout=_JOIN_TIMEOUT)
        # The store has no authentication. Our own learners use the address too, since the name may be loopback.
        node.leader = own_address(node.leader)
        return open_store(node.leader, (node.leader, node.port), _JOIN_TIMEOUT)
    except (OSError, dist.DistError) as error:
        raise RunError(
            f"The nodes cannot meet at {node.leader}:{node.port} ({first_line(error)}). Check MASTER_PORT."
        ) from None


def _write_call(exchange: Path, function: str, arguments: tuple) -> None:
    try:
        (exchange / "call").write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps((function, arguments)))
    except Exception as error:
        raise InputError(
            f"A setting cannot be sent to the learners ({first_line(error)}). Name it by file.py:name."
        ) from error


@contextlib.contextmanager
def _running_learners(config: Config, node: Node, port: int, exchange: Path) -> Iterator[dict[int, subprocess.Popen]]:
    """Starts this node's learners with the variables that torchrun would set, and yields them by rank.

    torchrun itself would limit the time for a save, and needs learners on each node.
    """
    counts = config.learner.learners_by_node
    shared = {
        "WORLD_SIZE": sum(counts),
        "LOCAL_WORLD_SIZE": counts[node.number],
        "GROUP_RANK": node.number,
        "NUM_NODES": len(counts),
        "MASTER_ADDR": node.leader,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **({"GLOO_SOCKET_IFNAME": "lo"} if is_loopback(node.leader) and sys.platform == "linux" else {}),
    }
    with contextlib.ExitStack() as stack:
        learners = {}
        for local_rank in range(counts[node.number]):
            rank = sum(counts[: node.number]) + local_rank
            own = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": local_rank}.items()}
            child = Child(
                [sys.executable, "-m", "open_rl.cluster.learner", str(exchange)], env=child_environment() | own
            )
            stack.callback(child.kill)
            learners[rank] = child.process
        yield learners
