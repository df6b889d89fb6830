"""PPO's value model. It gives the advantages, and is trained towards the returns."""

import itertools

import torch

from open_rl.algorithms.advantages import gae, whiten
from open_rl.algorithms.losses import explained_variance, value_loss
from open_rl.algorithms.settings import CriticSettings
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses, MicroBatch
from open_rl.training.objective import shares_of_averages
from open_rl.types import Datum


class Critic:
    """Drives the value model's Learner."""

    def __init__(self, learner: Learner, settings: CriticSettings) -> None:
        self.learner = learner
        self.settings = settings

    def with_advantages(self, data: list[Datum], rewards: list[float]) -> tuple[list[Datum], dict[str, float]]:
        """Returns the data with `advantages` and `returns`, and metrics. `rewards` has an entry for each episode.

        The data must have the input `old_values`.
        """
        values = [torch.from_numpy(datum.inputs["old_values"]) for datum in data]
        masks = [torch.tensor(datum.per_target("mask")) for datum in data]
        advantages: list[torch.Tensor] = []
        for episode, indices in itertools.groupby(range(len(data)), key=lambda index: data[index].episode):
            parts = [values[index] for index in indices]
            whole = gae(torch.cat(parts), rewards[episode], self.settings.gamma, self.settings.gae_lambda)
            advantages += whole.split([len(part) for part in parts])
        returns = [own + advantage for own, advantage in zip(values, advantages, strict=True)]
        if self.settings.whiten_advantages:
            advantages = whiten(advantages, masks)
        data = [
            datum.with_inputs(advantages=advantage.numpy(), returns=own_returns.numpy())
            for datum, advantage, own_returns in zip(data, advantages, returns, strict=True)
        ]

        predicted = torch.cat(values)[torch.cat(masks)]
        actual = torch.cat(returns)[torch.cat(masks)]
        metrics = {"critic/values_avg": predicted.mean().item(), "critic/returns_avg": actual.mean().item()}
        if (explained := explained_variance(predicted, actual)) is not None:
            metrics["critic/explained_variance"] = explained
        return data, metrics

    def loss(self, batch: MicroBatch) -> Losses:
        losses, is_clipped = value_loss(batch.values(), batch["old_values"], batch["returns"], self.settings.value_clip)
        return Losses(
            losses, shares_of_averages(batch, {"loss/value_avg": losses}, {"critic/clipfrac_avg": is_clipped})
        )
