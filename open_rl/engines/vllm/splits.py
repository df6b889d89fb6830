"""The ways in which a job's GPUs can be divided between learners and engines."""

from collections.abc import Iterator
from typing import NamedTuple


class Split(NamedTuple):
    learners_by_node: tuple[int, ...]
    engines: int
    engine_width: int
    """The GPUs of each engine."""

    @property
    def learners(self) -> int:
        return sum(self.learners_by_node)

    @property
    def flags(self) -> str:
        counts = " ".join(str(count) for count in self.learners_by_node if count)
        return f"--num_learners_per_node {counts} --vllm_num_engines {self.engines}"


def splits(nodes: int, gpus: int, engine_width: int, learners_in_a_team: int) -> Iterator[Split]:
    """Yields each split of nodes of `gpus` GPUs. Learners fill the first nodes, and engines get all that is left.

    `learners_in_a_team` is how many work on the same rows, with tensor or sequence parallelism.
    """
    for learners in range(learners_in_a_team, nodes * gpus, learners_in_a_team):
        by_node = tuple(min(gpus, max(0, learners - node * gpus)) for node in range(nodes))
        if engines := sum((gpus - taken) // engine_width for taken in by_node):
            yield Split(by_node, engines, engine_width)
