"""Lets a reference, a critic or a teacher read the samples of a policy that has more rows of embeddings.

Models pad their embeddings beyond the tokenizer's last token, and relatives pad differently: Qwen2.5-7B has 152,064
rows, and Qwen2.5-3B 151,936. A padding row is no token, but the policy can sample it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from open_rl.learner.learner import Learner, Output
from open_rl.learner.micro_batch import Loss, MicroBatch, Read
from open_rl.types import Datum

NEVER = -30.0
"""The log-prob of what a model never says. Minus infinity would leave no finite gradient."""


class RelativeLearner(Learner):
    """Reads an id that its model has no row for as the last one that it has, and never predicts such an id."""

    def forward(self, data: Sequence[Datum], read: Read = MicroBatch.logprobs) -> list[np.ndarray]:
        results = super().forward(self._within_its_rows(data), read)
        if read is MicroBatch.logprobs:
            for datum, logprobs in zip(data, results, strict=False):  # Only the first rank has results.
                logprobs[datum.targets >= self.model.vocab_size] = NEVER
        return results

    def forward_backward(self, data: Sequence[Datum], loss: Loss, whole_episodes: bool = False) -> Output:
        return super().forward_backward(self._within_its_rows(data), loss, whole_episodes)

    def _within_its_rows(self, data: Sequence[Datum]) -> list[Datum]:
        last = self.model.vocab_size - 1
        readable = []
        for datum in data:
            if max(datum.tokens.max(), datum.targets.max()) > last:
                tokens, targets = np.minimum(datum.tokens, last), np.minimum(datum.targets, last)
                datum = dataclasses.replace(datum, tokens=tokens, targets=targets)
            readable.append(datum)
        return readable
