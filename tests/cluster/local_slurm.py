"""A real Slurm of two nodes on loopback, with all of its files in one folder."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import wait_until

CONFIG = """\
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=curt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_slurm(logs):
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.

        def start(name, *command):
            log = stack.enter_context((logs / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)

        (root / "key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={root}/munge.{name}" for name in ("pid", "seed")]
        start("munged", "munged", "-F", "--force", f"--key-file={root}/key", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists, seconds=30)
        host = socket.gethostname().partition(".")[0]
        ports = [_free_port() for _ in range(3)]
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=host, ports=ports, user=getpass.getuser()))
        os.environ["SLURM_CONF"] = str(root / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")
        start("slurmctld", "slurmctld", "-D")
        for node in ("first", "second"):
            start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: ask("sinfo", "-h", "-p", "low", "-o", "%t %D") == "idle 2", seconds=60)
        try:
            yield
        finally:
            ask("scancel", "--user", getpass.getuser())
            wait_until(lambda: not ask("squeue", "-h"), seconds=90)
