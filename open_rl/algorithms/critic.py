"""PPO's value model. As an estimator it gives the advantages, and its objective trains it towards the returns."""

from dataclasses import dataclass

import torch

from open_rl.algorithms.advantages import gae, whiten
from open_rl.algorithms.averaging import Averaging, shares_of_averages
from open_rl.algorithms.batch import Batch, Readings
from open_rl.algorithms.episode import Episode
from open_rl.algorithms.estimator import Estimator, read_episodes
from open_rl.algorithms.losses import explained_variance, value_loss
from open_rl.algorithms.objective import Objective
from open_rl.algorithms.settings import CriticSettings
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses, MicroBatch
from open_rl.types import Datum


@dataclass
class Critic(Estimator):
    """Gives the episodes their advantages, and the inputs `old_values` and `returns`.

    With roles, GAE runs through each role's own tokens, so a value is what the role that writes can expect.
    """

    learner: Learner
    settings: CriticSettings

    def read(self, episodes: list[Episode]) -> Readings:
        return {"values": read_episodes(self.learner, episodes, MicroBatch.values)}

    def add_advantages(self, batch: Batch) -> None:
        readings = dict(zip(batch["episodes"], batch.readings["values"], strict=True)) if batch["episodes"] else {}
        for episode, old_values in readings.items():
            episode.inputs |= {"old_values": old_values, "returns": old_values.copy()}
        trained = list(batch.trained_roles())
        if not trained:
            return
        values = []
        advantages = []
        returns = []
        for episode, role in trained:
            is_own = episode.sample.tokens_of(role)
            own = torch.from_numpy(readings[episode][is_own])
            values.append(own)
            advantages.append(gae(own, episode.token_rewards(role), self.settings.gamma, self.settings.gae_lambda))
            returns.append(own + advantages[-1])
            episode.inputs["returns"][is_own] = returns[-1].numpy()
        if self.settings.whiten_advantages:
            advantages = whiten(advantages)
        for (episode, role), own in zip(trained, advantages, strict=True):
            episode.add_advantages(own.numpy(), role)

        predicted = torch.cat(values)
        actual = torch.cat(returns)
        batch["metrics"] |= {"critic/values_avg": predicted.mean().item(), "critic/returns_avg": actual.mean().item()}
        if (explained := explained_variance(predicted, actual)) is not None:
            batch["metrics"]["critic/explained_variance"] = explained


@dataclass
class ValueRegression(Objective):
    """The critic's objective. It is averaged as the policy's is."""

    clip: float | None
    averaging: Averaging

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        return self.averaging.weigh(data, whole_step)

    def __call__(self, batch: MicroBatch) -> Losses:
        losses, is_clipped = value_loss(batch.values(), batch["old_values"], batch["returns"], self.clip)
        metrics = shares_of_averages(batch, {"loss/value_avg": losses}, {"critic/clipfrac_avg": is_clipped})
        return Losses(losses, metrics)
