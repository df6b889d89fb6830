"""The embedded engine. It samples in rounds, for which every learner lends its device.

A round begins when every live episode is waiting for it, and takes their requests in the order of their ids. What
is sampled together therefore never depends on timing, which keeps a run exactly repeatable.
"""

import asyncio
import dataclasses
import sys
from typing import NamedTuple

import numpy as np
from olmo_core.distributed.utils import broadcast_object, get_rank, get_world_size

from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.engines.interface import EpisodeId, Weights
from open_rl.errors import RunError
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.processes.halt import Halt
from open_rl.processes.ranks import gather, scatter
from open_rl.types import Completion, Sampling


class _Waiting(NamedTuple):
    """A call of `sample` that waits for the next round."""

    episode_id: EpisodeId
    sampling: Sampling
    request: DecodeRequest


class EmbeddedEngine:
    """Collects the episodes' requests, and shares each round out to the ranks' decoders."""

    def __init__(self, decoder: Decoder, halt: Halt) -> None:
        self.decoder = decoder
        self._halt = halt
        self._waiting: list[_Waiting] = []
        self._ranks: dict[int, int] = {}
        """Each group's rank. An episode stays on one rank, which keeps its cache."""

    @property
    def dtypes(self) -> set[str]:
        return {str(self.decoder.dtype).removeprefix("torch.")}

    @property
    def scales_logprobs(self) -> bool:
        return True

    @property
    def context(self) -> int:
        return sys.maxsize  # The plan sizes its cache.

    async def sample(
        self,
        tokens: np.ndarray,
        sampling: Sampling,
        *,
        seed: int,
        episode_id: EpisodeId,
        pictures: Pictures = NO_PICTURES,
    ) -> Completion:
        episode = episode_id if episode_id.has_turns else None
        request = DecodeRequest(tokens, seed, sampling.max_tokens, episode, pictures=dict(pictures))
        request.result.set_running_or_notify_cancel()  # A round sets it, even if its episode has been cancelled.
        # Requests that differ only in their length share a batch.
        self._waiting.append(_Waiting(episode_id, dataclasses.replace(sampling, max_tokens=1), request))
        return await asyncio.wrap_future(request.result)

    def needs_learners(self, live_episodes: int) -> bool:
        return 0 < live_episodes <= len(self._waiting)

    def run_on_learners(self) -> None:
        waiting = sorted(self._waiting, key=lambda each: each.episode_id)
        self._waiting = []
        samplings = list(dict.fromkeys(each.sampling for each in waiting))
        episodes = [each.episode_id for each in waiting if each.episode_id.has_turns]
        samplings, episodes = broadcast_object((samplings, episodes))
        self.decoder.keep_only(episodes)  # Every live episode is in the round, so any other has ended.
        for sampling in samplings:
            self._sample_on_all_ranks([each for each in waiting if each.sampling == sampling], sampling)

    def _sample_on_all_ranks(self, waiting: list[_Waiting], sampling: Sampling) -> None:
        by_rank: list[list[DecodeRequest]] = [[] for _ in range(get_world_size())]
        for each in waiting:
            rank = self._ranks.setdefault(each.episode_id.group, len(self._ranks) % len(by_rank))
            by_rank[rank].append(each.request)

        if error := decode_on_all_ranks(self.decoder, by_rank, sampling):
            self._halt.request(error)

    def end_episodes(self) -> None:
        self._ranks = {}
        self.decoder.keep_only([])

    def load_weights(self, weights: Weights, version: int) -> None:
        """It samples from the very weights that are trained."""

    def drain(self) -> None:
        """Nothing is under way between two rounds."""

    def probe(
        self, tokens: np.ndarray, sampling: Sampling, version: int, every: int, pictures: Pictures = NO_PICTURES
    ) -> dict[str, Completion]:
        """There is no copy of the weights to check."""
        return {}


def decode_on_all_ranks(decoder: Decoder, by_rank: list[list[DecodeRequest]], sampling: Sampling) -> RunError | None:
    """Sets the results of the first rank's requests. Returns this rank's failure, which leaves some of them unset."""
    failure = None
    share = scatter(lambda: [[request.without_result() for request in requests] for requests in by_rank])
    # The first rank's own results reach their episodes at once, so that scoring overlaps with sampling.
    own = by_rank[0] if get_rank() == 0 else [DecodeRequest(*fields) for fields in share]
    try:
        decoder.submit(own, sampling)
    except RunError as error:
        failure = error

    results = gather([request.result.result() if request.result.done() else None for request in own])
    for requests, completions in zip(by_rank[1:], results[1:], strict=False):
        for request, completion in zip(requests, completions, strict=True):
            if completion:  # A halt leaves some unfinished.
                request.result.set_result(completion)
    return failure
