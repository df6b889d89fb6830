"""Starts this node's learners, or hosts its engines if it has none. The nodes meet at a store on the leader."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from open_rl.cluster.node import Node
from open_rl.cluster.watch import Watch
from open_rl.config import Config
from open_rl.errors import InputError, RunError, first_line
from open_rl.run_folder import Result, RunFolder
from open_rl.support.lookup import child_python_path
from open_rl.support.network import LOOPBACK, open_store
from open_rl.support.signals import handling_stop_signals

_JOIN_TIMEOUT = timedelta(minutes=30)


def supervise(config: Config, node: Node) -> Result:
    signals: list[int] = []
    with contextlib.ExitStack() as stack:
        store = _meet(node)
        stack.enter_context(handling_stop_signals(lambda caught, _: signals.append(caught)))
        exchange = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        learners = stack.enter_context(_running_learners(config, node, store.port, exchange))
        if not learners:
            from open_rl.startup.gpus import refuse_unusable_gpus
            from open_rl.startup.remote_engines import hosting_engines

            refuse_unusable_gpus()
            stack.enter_context(hosting_engines(config, node.number, node.leader, store.port))
        failure = Watch(config, node, store, learners, exchange, signals).until_the_end()
    if failure:
        raise failure
    return RunFolder(config.run.folder).result()


def _meet(node: Node) -> dist.TCPStore:
    try:
        if node.number > 0:
            print(f"Node {node.number} is joining {node.leader}:{node.port}.", file=sys.stderr)
            return dist.TCPStore(node.leader, node.port, timeout=_JOIN_TIMEOUT)
        interface = LOOPBACK if _is_local(node) else ""
        return open_store(node.leader, (interface, node.port), _JOIN_TIMEOUT)
    except (OSError, dist.DistError) as error:
        raise RunError(
            f"The nodes cannot meet at {node.leader}:{node.port} ({first_line(error)}). Check MASTER_PORT."
        ) from None


def _is_local(node: Node) -> bool:
    return node.leader in (LOOPBACK, "localhost")


@contextlib.contextmanager
def _running_learners(config: Config, node: Node, port: int, exchange: Path) -> Iterator[dict[int, subprocess.Popen]]:
    """Started as torchrun starts them, but nodes may differ in their counts, and a save has no time limit."""
    try:
        (exchange / "config").write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps(config))
    except Exception as error:
        raise InputError(
            f"A setting cannot be sent to the learners ({first_line(error)}). Name it by file.py:name."
        ) from error
    counts, learners = config.learner.learners_by_node, {}
    shared = {
        "WORLD_SIZE": sum(counts),
        "LOCAL_WORLD_SIZE": counts[node.number],
        "GROUP_RANK": node.number,
        "NUM_NODES": len(counts),
        "MASTER_ADDR": node.leader,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "PYTHONPATH": child_python_path(),
        **({"GLOO_SOCKET_IFNAME": "lo"} if _is_local(node) and sys.platform == "linux" else {}),
    }
    try:
        for local_rank in range(counts[node.number]):
            rank = sum(counts[: node.number]) + local_rank
            env = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": local_rank}.items()}
            arguments = ("-m", "open_rl.cluster.learner", str(exchange), str(os.getpid()))
            learners[rank] = get_subprocess_handler(sys.executable, arguments, env, "", "", local_rank).proc
        yield learners
    finally:
        for process in learners.values():
            process.kill()
            process.wait()
