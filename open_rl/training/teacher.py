"""On-policy distillation: a frozen teacher grades each token that the student has sampled."""

import numpy as np
import torch

from open_rl.learner.learner import Learner
from open_rl.rollout.batch import Episode


class Teacher:
    """Drives the teacher's Learner."""

    def __init__(self, learner: Learner, weight: float) -> None:
        self.learner = learner
        self.weight = weight

    def add_advantages(self, episodes: list[Episode], logprobs: list[np.ndarray]) -> dict[str, float]:
        """Adds to each token's advantage how much likelier the teacher finds it than the sampler did. Returns metrics.

        The student sampled the tokens, so the mean of that gap is minus its KL to the teacher.
        """
        total = 0.0
        for episode, own in zip(episodes, logprobs, strict=True):
            gaps = torch.from_numpy(own) - episode.sampler_logprobs
            episode.advantages += self.weight * gaps
            total += gaps.sum(dtype=torch.float64).item()
        return {"objective/teacher_kl": -total / sum(map(len, logprobs))}
