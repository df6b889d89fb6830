"""Joins the learners' process group, when the environment says that this process is one of several."""

import os
from datetime import timedelta

import torch
from olmo_core.distributed.utils import init_distributed, is_distributed

from open_rl.config import Config
from open_rl.errors import InputError

# Dead ranks are noticed by whoever started them. This only has to outlast one rank's slowest sampling or saving.
_COLLECTIVE_TIMEOUT = timedelta(hours=3)


def count_learners(config: Config) -> None:
    """Under torchrun, takes the number of learners from it, or checks that the settings agree with it."""
    size, settings = int(os.environ.get("WORLD_SIZE", 1)), config.learner
    if "LOCAL_RANK" not in os.environ:
        return
    if not settings.num_learners_per_node:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        settings.num_learners_per_node = [local] * (size // local)
        settings.check()
    if sum(settings.learners_by_node) != size:
        raise InputError(
            f"torchrun started {size} learners, but num_learners_per_node adds up to {sum(settings.learners_by_node)}. "
            "Remove the setting, or make the two agree."
        )


def join_learners() -> int:
    """Returns this node's number."""
    if "LOCAL_RANK" not in os.environ:
        return 0
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        init_distributed("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", _COLLECTIVE_TIMEOUT)
    return int(os.environ.get("GROUP_RANK", 0))
