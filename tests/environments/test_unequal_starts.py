"""A group whose episodes start from different tasks, since no seed reaches the environment's `reset`."""

import itertools
import math

import numpy as np
import pytest
import torch

from open_rl.algorithms.advantages import group_advantages
from open_rl.algorithms.settings import AlgorithmSettings

GROUP_SIZE = 4
# By task and action. The worse action of the easy task earns more than the better one of the hard task.
REWARDS = [[5.0, 6.0], [1.0, 0.0]]
CHANCES = [[0.7, 0.3], [0.4, 0.6]]


def expected_gradient(shares_its_task):
    """Goes through every possible group. The policy is a softmax over two actions for each task."""
    normalization = AlgorithmSettings().advantage_normalization_type
    gradient = np.zeros((2, 2))
    for group in itertools.product(itertools.product(range(2), range(2)), repeat=GROUP_SIZE):
        if shares_its_task and len({task for task, _ in group}) > 1:
            continue
        chance_of_tasks = 0.5 if shares_its_task else 0.5**GROUP_SIZE
        chance = chance_of_tasks * math.prod(CHANCES[task][action] for task, action in group)
        rewards = torch.tensor([REWARDS[task][action] for task, action in group], dtype=torch.float64)
        for (task, action), advantage in zip(group, group_advantages(rewards, normalization).tolist(), strict=True):
            gradient[task] += chance * advantage * (np.eye(2)[action] - CHANCES[task])
    return gradient


def test_the_default_advantages_give_the_same_gradient_on_average_as_with_one_task():
    """This is why such an environment is only warned of."""
    shared = expected_gradient(shares_its_task=True)
    assert shared[0, 1] > 0 and shared[1, 0] > 0
    assert expected_gradient(shares_its_task=False) == pytest.approx(shared, abs=1e-12)
