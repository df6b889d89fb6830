"""The weights that average tokens' losses and metrics over an update, however its data are split into rows."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from open_rl.algorithms.episode import count_unmasked
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.learner.micro_batch import MicroBatch
from open_rl.types import Datum


@dataclass(frozen=True)
class Averaging:
    """Gives an update's data their weights."""

    settings: AlgorithmSettings
    denominator: str | float
    """`token`, `step_token`, `sequence`, or a divisor."""

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        denominator = self.denominator
        if denominator == "step_token":
            denominator = sum(map(trained_tokens, whole_step)) / self.settings.num_mini_batches
        return with_weights(data, denominator, self.settings.keep_all_samples)


@torch.no_grad()
def shares_of_averages(
    batch: MicroBatch, like_loss: dict[str, Tensor], by_token: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Returns this micro-batch's share of metrics that are averaged as the loss is, or over the update's tokens."""
    return {
        **{name: batch.weighted_sum(values) for name, values in like_loss.items()},
        **{name: batch.weighted_sum(values, "token_weights") for name, values in by_token.items()},
    }


def trained_tokens(datum: Datum) -> int:
    return count_unmasked(datum.inputs["mask"], len(datum.targets))


def with_weights(data: list[Datum], denominator: str | float, counts_masked: bool = False) -> list[Datum]:
    """Returns one update's data with `weights` that average the loss, and `token_weights` that average over tokens.

    `denominator` is `token`, `sequence` or a number. A masked token's weights are 0, and a wholly masked episode is
    no sequence, unless `counts_masked`.
    """
    by_episode: Counter[int] = Counter()
    for datum in data:
        by_episode[datum.episode] += trained_tokens(datum)
    tokens = by_episode.total()
    sequences = len(by_episode) if counts_masked else np.count_nonzero(list(by_episode.values()))
    weighted = []
    for datum in data:
        if denominator == "sequence":
            divisor = float(by_episode[datum.episode] * sequences)
        else:
            divisor = float(tokens if denominator == "token" else denominator)
        mask = datum.inputs["mask"]
        weighted.append(datum.with_inputs(weights=_divided(mask, divisor), token_weights=_divided(mask, tokens)))
    return weighted


def _divided(mask: np.ndarray, divisor: float) -> np.ndarray:
    # The divisor is 0 only where all is masked. A weight that overflows shows as a gradient that is not finite.
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(mask, np.float32(1) / np.float32(divisor), np.float32(0))
