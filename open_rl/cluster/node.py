"""Which node of the job this is, and where its leader listens: from Beaker's variables, Slurm's or torchrun's."""

import os
import subprocess
import zlib
from dataclasses import dataclass

from open_rl.config import Config
from open_rl.errors import InputError


@dataclass
class Node:
    """This machine's place in the job."""

    number: int = 0
    leader: str = "127.0.0.1"
    port: int = 0
    """0 is any free one."""


def _first_variable(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def with_job_nodes(config: Config) -> Config:
    """In a Beaker job, takes `num_nodes` from it, or checks that the settings agree with it."""
    replicas = int(_first_variable("BEAKER_REPLICA_COUNT") or 0)
    if not replicas:
        return config
    nodes = config.learner.num_nodes or max(replicas, len(config.learner.learners_by_node))
    if nodes != replicas:
        raise InputError(f"The settings call for {nodes} nodes, but the job has {replicas}. Set num_nodes.")
    return config.with_values(num_nodes=nodes)


def find_node(config: Config) -> Node:
    count = len(config.learner.learners_by_node)
    if count == 1:
        return Node()
    number = _first_variable("BEAKER_REPLICA_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_NODEID")
    leader = _first_variable("BEAKER_LEADER_REPLICA_HOSTNAME", "MASTER_ADDR") or _slurms_first_node()
    if number is None or leader is None or int(number) >= count:
        raise InputError(
            f"The settings call for {count} nodes, but nothing says which of them this is. Use `open-rl launch`, or "
            f"set NODE_RANK (0 to {count - 1}) and MASTER_ADDR on each."
        )
    # Jobs share their hosts' ports, so each derives its own from what all its nodes know.
    job = f"{config.run.folder} {_first_variable('BEAKER_WORKLOAD_ID', 'BEAKER_EXPERIMENT_ID', 'SLURM_JOB_ID')}"
    port = _first_variable("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000
    return Node(int(number), leader, int(port))


def _slurms_first_node() -> str | None:
    """Returns the address of the job's first node. Slurm's name for a node need not be known to DNS."""
    if not (nodes := _first_variable("SLURM_STEP_NODELIST")):
        return None
    try:
        first = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        facts = subprocess.check_output(["scontrol", "show", "node", first], text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot tell the first of {nodes} ({error}). Set MASTER_ADDR to it.") from None
    return next((fact.removeprefix("NodeAddr=") for fact in facts if fact.startswith("NodeAddr=")), first)
