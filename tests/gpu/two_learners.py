"""One of two learners: trains each case of a file, and then is one end of a weight transfer.

Each poses as a node of its own, which lets NCCL put both on one GPU. It then connects them over loopback.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import open_rl
from open_rl.devices.device import default_device
from open_rl.engines.vllm.transfer import TransferGroup
from open_rl.learner import trunk
from open_rl.processes.network import LOOPBACK, open_store
from open_rl.processes.ranks import from_first_rank
from tests.support import Gradients


def train(settings):
    gradients = Gradients()
    result = open_rl.fit(**settings, callbacks={"gradients": gradients})
    if rank == 0:
        torch.save(gradients[1], result.output_dir / "gradient.pt")


def note_timeouts():
    """Of every group that the runs have made."""
    backends = [group._get_backend(default_device()) for group in dist.distributed_c10d._world.pg_map]
    if rank == 0:
        cases.with_name("hours.json").write_text(
            json.dumps([each.options._timeout.total_seconds() / 3600 for each in backends])
        )


def transfer():
    seconds = 60
    store = open_store(LOOPBACK, (LOOPBACK, 0), timedelta(seconds=seconds)) if rank == 0 else None
    port = from_first_rank(lambda: store.port)
    group = TransferGroup(store or dist.TCPStore(LOOPBACK, port), rank, 2, default_device(), seconds)
    bucket = torch.arange(2**20, device=group.device) if rank == 0 else torch.zeros(2**20, device=group.device).long()
    group.broadcast(bucket)
    if rank == 1:
        torch.save(bucket.cpu(), cases.with_name("received.pt"))
    dist.barrier()
    group.close()


rank = int(os.environ["RANK"])
os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": str(rank), "NUM_NODES": "2"}
os.environ |= {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
trunk._PASS_COST = trunk._GPU_PASS_COST = 0  # So that even this short header is shared between rows.
cases = Path(sys.argv[1])
for case in json.loads(cases.read_text()):
    train(case)
note_timeouts()
transfer()
