"""Which node, and which GPUs or cores of it, each learner and engine gets. Nodes are taken to be alike."""

import math
import os
from dataclasses import dataclass

from open_rl.engines.settings import EngineSettings
from open_rl.errors import InputError


@dataclass
class Place:
    """Where one engine runs."""

    node: int
    devices: list[int]
    """GPUs where there are any, and otherwise cores."""


def engine_places(settings: EngineSettings, learners: list[int], gpus: int) -> list[Place]:
    """Returns each engine's place. `learners` has each node's number of learners, and every node has `gpus` GPUs."""
    if gpus:
        return _gpu_places(settings, learners, gpus)
    nodes = _cpu_engine_nodes(settings.vllm_num_engines, learners)
    places = []
    for number, node in enumerate(nodes):
        shares = _core_shares(learners[node] + nodes.count(node))
        taken = learners[node] + nodes[:number].count(node)  # By the node's learners and its earlier engines.
        places.append(Place(node, shares[taken]))
    return places


def learner_cores(settings: EngineSettings, learners: list[int], node: int) -> int | None:
    """Returns how many cores a learner may keep busy; None if it has the node to itself."""
    processes = learners[node] + _cpu_engine_nodes(settings.vllm_num_engines, learners).count(node)
    return len(_core_shares(processes)[0]) if processes > 1 else None


def _gpu_places(settings: EngineSettings, learners: list[int], gpus: int) -> list[Place]:
    """Learners take a node's first GPUs, and engines fill the rest, node by node."""
    engines = settings.vllm_num_engines
    width = settings.vllm_tensor_parallel_size
    if settings.single_gpu_mode:
        free = [Place(0, [0])]
    else:
        free = [
            Place(node, list(range(first, first + width)))
            for node, taken in enumerate(learners)
            for first in range(taken, gpus - width + 1, width)
        ]
    if max(learners) > gpus or len(free) < engines:
        more_nodes = ""
        if max(*learners, width) <= gpus:
            more_nodes = f"They need num_nodes {len(learners) + math.ceil((engines - len(free)) / (gpus // width))}. "
        raise InputError(
            f"{sum(learners)} learners and {engines} engines of {width} GPUs do not fit {len(learners)} nodes of "
            f"{gpus} GPUs. {more_nodes}Lower num_learners_per_node or vllm_num_engines, or use single_gpu_mode."
        )
    places = free[:engines]
    for node, count in enumerate(learners):
        if not count and all(place.node != node for place in places):
            raise InputError(f"Node {node} would have no learner and no engine. Lower num_nodes, or give it work.")
    return places


def _cpu_engine_nodes(engines: int, learners: list[int]) -> list[int]:
    """Returns each engine's node. They take turns on the nodes without learners, or on all if there is none."""
    nodes = [node for node, count in enumerate(learners) if not count] or list(range(len(learners)))
    return [nodes[number % len(nodes)] for number in range(engines)]


def _core_shares(processes: int) -> list[list[int]]:
    """Returns an equal share of the cores for each process. With too few cores, processes share one."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    size = max(1, len(cores) // processes)
    return [cores[number * size % len(cores) :][:size] for number in range(processes)]
