"""The one interface to sampling: token ids in, token ids out. Imports no torch, so that small processes can use it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.types import Completion, Sampling

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

Weights = Callable[["torch.dtype"], Iterator[tuple[str, "torch.Tensor"]]]
"""Gathers the current weights in a dtype, as `Learner.weights` does. Every rank must go through all of them."""


class EpisodeId(NamedTuple):
    """Which episode a call belongs to. Those of one group share a prompt, so an engine samples them in one place."""

    group: int
    sample: int
    has_turns: bool = False
    """Whether a later call may go on from this one, so that its cache is worth keeping."""


class Engine(Protocol):
    """Samples continuations of token ids. Every rank has one.

    Only the first rank calls `sample` and `needs_learners`. The other methods are collective.
    """

    @property
    def dtypes(self) -> set[str]:
        """The precisions that it computes in, as far as this rank knows them."""

    @property
    def scales_logprobs(self) -> bool:
        """Whether its log-probs are of the logits divided by the temperature, as far as this rank knows."""

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its sample may have, as far as this rank knows."""

    async def sample(
        self,
        tokens: np.ndarray,
        sampling: Sampling,
        *,
        seed: int,
        episode_id: EpisodeId,
        pictures: Pictures = NO_PICTURES,
    ) -> Completion:
        """Continues the tokens. It may not return before `run_on_learners` is called."""

    def needs_learners(self, live_episodes: int) -> bool:
        """Whether sampling waits for `run_on_learners`, given how many episodes have begun and not ended."""

    def run_on_learners(self) -> None:
        """Does what only the learners can: a round of sampling, or giving a restarted server its weights."""

    def end_episodes(self) -> None:
        """Frees what it keeps between turns, since the learners need their memory back."""

    def load_weights(self, weights: Weights, version: int) -> None:
        """Has every sample that begins from now on use these weights."""

    def drain(self) -> None:
        """Waits for the samples that are under way."""

    def probe(
        self, tokens: np.ndarray, sampling: Sampling, version: int, every: int, pictures: Pictures = NO_PICTURES
    ) -> dict[str, Completion]:
        """Returns, by name, a fresh sample from each copy of the weights that is due for a check."""


def make_completion(
    tokens: Sequence[int],
    logprobs: Sequence[float],
    finish_reason: str,
    sampling: Sampling,
    tokenizer: "PreTrainedTokenizerBase",
    policy_step: int | None = None,
) -> Completion:
    """Returns what was sampled as arrays, with its text. A stop id is no part of the text."""
    shown = tokens[:-1] if tokens[-1] in sampling.stop_ids else tokens
    text = str(tokenizer.decode([token for token in shown if token not in sampling.hidden_ids]))
    if sampling.hidden_ending:
        text = text.partition(sampling.hidden_ending)[0]
    return Completion.of(tokens, logprobs, text, finish_reason, policy_step)
