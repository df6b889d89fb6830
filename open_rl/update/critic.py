"""PPO's critic: it turns a batch's rewards into per-token advantages, and learns to predict the returns."""

import torch

from open_rl.algorithms.advantages import gae, whiten
from open_rl.algorithms.losses import explained_variance, value_loss
from open_rl.algorithms.settings import CriticSettings
from open_rl.model.transformer import TreeTransformer
from open_rl.rollout.batch import Episode
from open_rl.update.micro_batches import Dealer, MicroBatch, Terms
from open_rl.update.optimizer import ModelOptimizer


class Critic:
    def __init__(self, model: TreeTransformer, optimizer: ModelOptimizer, settings: CriticSettings) -> None:
        self.model, self.optimizer, self.settings = model, optimizer, settings

    def assign_advantages(self, episodes: list[Episode], dealer: Dealer) -> dict[str, float]:
        """Fills in each episode's values, returns and advantages, and returns the metrics."""
        values = dealer.compute(episodes, self.model, lambda row: row.values(self.model))
        masks = [e.loss_mask for e in episodes]
        advantages = [
            gae(own, episode.reward, self.settings.gamma, self.settings.gae_lambda)
            for own, episode in zip(values, episodes, strict=True)
        ]
        returns = [own + advantage for own, advantage in zip(values, advantages, strict=True)]
        if self.settings.whiten_advantages:
            advantages = whiten(advantages, masks)
        for episode, *found in zip(episodes, values, returns, advantages, strict=True):
            episode.old_values, episode.returns, episode.advantages = found
        predicted, actual = (torch.cat(each)[torch.cat(masks)] for each in (values, returns))
        metrics = {"critic/values_avg": predicted.mean().item(), "critic/returns_avg": actual.mean().item()}
        explained = explained_variance(predicted, actual)
        return metrics if explained is None else {**metrics, "critic/explained_variance": explained}

    def terms(self, micro: MicroBatch) -> Terms:
        losses, clipped = value_loss(
            micro.row.values(self.model), micro["old_values"], micro["returns"], self.settings.value_clip
        )
        return losses, {"loss/value_avg": losses}, {"critic/clipfrac_avg": clipped}
