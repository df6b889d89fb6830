"""Which node, and which GPUs or cores of it, each learner and engine gets. Nodes are taken to be alike."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from open_rl.config import Config


@dataclass
class Place:
    node: int
    devices: list[int]
    """GPUs where there are any, and otherwise cores."""


def engine_places(config: Config) -> list[Place]:
    engines, learners = config.engine.vllm_num_engines, config.learner.learners_by_node
    if gpus := torch.cuda.device_count():
        return [Place(*place) for place in config.engine_gpus(gpus)]
    nodes = _cpu_engine_nodes(engines, learners)
    return [
        Place(node, _core_shares(learners[node] + nodes.count(node))[learners[node] + nodes[:number].count(node)])
        for number, node in enumerate(nodes)
    ]


@contextlib.contextmanager
def sharing_cores(config: Config, node: int) -> Iterator[None]:
    """Gives a learner its share of the cores: busy processes with more threads than that slow down tenfold."""
    learners, before = config.learner.learners_by_node, torch.get_num_threads()
    processes = learners[node] + _cpu_engine_nodes(config.engine.vllm_num_engines, learners).count(node)
    if processes > 1:
        torch.set_num_threads(min(before, len(_core_shares(processes)[0])))
    try:
        yield
    finally:
        if processes > 1:
            torch.set_num_threads(before)


def _cpu_engine_nodes(engines: int, learners: list[int]) -> list[int]:
    nodes = [node for node, count in enumerate(learners) if not count] or list(range(len(learners)))
    return [nodes[number % len(nodes)] for number in range(engines)]


def _core_shares(processes: int) -> list[list[int]]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    size = max(1, len(cores) // processes)
    return [cores[number * size % len(cores) :][:size] for number in range(processes)]
