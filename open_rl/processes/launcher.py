"""What torchrun, or our own supervisor, tells a learner through its environment."""

import os


def is_launched() -> bool:
    """Whether a launcher has started this process. Only a launcher sets LOCAL_RANK, so a stray RANK does not count."""
    return "LOCAL_RANK" in os.environ


def is_first_rank() -> bool:
    """Whether this is rank 0. It can be asked before the process group exists."""
    return not is_launched() or os.environ.get("RANK", "0") == "0"


def launched_learners() -> tuple[int, int]:
    """Returns how many learners were started in all, and how many on this node."""
    total = int(os.environ.get("WORLD_SIZE", 1))
    return total, int(os.environ.get("LOCAL_WORLD_SIZE", total))


def node_number() -> int:
    return int(os.environ.get("GROUP_RANK", 0)) if is_launched() else 0
