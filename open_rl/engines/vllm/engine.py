"""The `vllm` engine. The first rank talks to the servers, and the other ranks only help to gather the weights."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
import time
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from olmo_core.distributed.utils import broadcast_object
from torch import Tensor

from open_rl.engines.interface import EpisodeId, Weights
from open_rl.engines.vllm.pool import ServerPool
from open_rl.engines.vllm.sync import WeightSender
from open_rl.engines.vllm.wire import Context, ServerLost, WithPictures
from open_rl.errors import RunError
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.pictures.tokens import find_runs, with_placeholders
from open_rl.processes.halt import Halt
from open_rl.terminal.display import Activity
from open_rl.types import Completion, Sampling


class VLLMEngine:
    """Samples on a pool of servers, and keeps their weights up to date."""

    def __init__(self, halt: Halt, pool: ServerPool | None = None, sender: WeightSender | None = None) -> None:
        """Only the first rank has a pool and a sender."""
        self.pool = pool
        self.sender = sender
        self.halt = halt
        self._unfinished: set[concurrent.futures.Future] = set()
        self._last_loaded: tuple[Weights, int] | None = None

    @property
    def dtypes(self) -> set[str]:
        servers = self.pool.servers if self.pool else []
        return {"fp8" if server.has_fp8_cache or server.has_fp8_weights else server.dtype for server in servers}

    @property
    def scales_logprobs(self) -> bool:
        return not self.pool or all(server.scales_logprobs for server in self.pool.servers)

    @property
    def context(self) -> int:
        return min(server.context for server in self.pool.servers) if self.pool else sys.maxsize

    def wait_until_up(self) -> None:
        assert self.pool is not None
        with Activity("Starting vLLM", len(self.pool.servers)) as task:
            while self.pool.having("starting") and not self.pool.failure and not self.pool.having("gone"):
                task.advance(len(self.pool.having("needs weights")) - task.done)
                time.sleep(0.1)
        for server in self.pool.having("gone"):
            if server.host and server.problem:
                raise RunError(f"An engine did not start. {server.last_words()}")
        if self.pool.failure:
            raise self.pool.failure

    async def sample(
        self,
        tokens: np.ndarray,
        sampling: Sampling,
        *,
        seed: int,
        episode_id: EpisodeId,
        pictures: Pictures = NO_PICTURES,
    ) -> Completion:
        assert self.pool is not None
        future = self.pool.run(self.pool.sample(self._context(tokens, pictures), sampling, seed, episode_id.group))
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return await asyncio.wrap_future(future)

    def _context(self, tokens: np.ndarray, pictures: Pictures) -> Context:
        assert self.pool is not None
        if not pictures or tokens.min() >= 0:
            return tokens
        if (tower := self.pool.required.tower) is None:
            raise RunError(
                "An episode has a picture, and on a CPU vLLM cannot show one to this model. Set vllm_num_engines to 0."
            )
        runs = find_runs(tokens, pictures, tower.processor.run_lengths)
        return WithPictures(with_placeholders(tokens, tower.processor.placeholder), runs)

    def needs_learners(self, live_episodes: int) -> bool:
        """A restarted server gets its weights with the next sync, unless no other is left to sample until then."""
        assert self.pool is not None
        return bool(self._last_loaded and not self.pool.having("live") and self.pool.having("needs weights"))

    def run_on_learners(self) -> None:
        assert self._last_loaded is not None
        self.load_weights(*self._last_loaded)

    def end_episodes(self) -> None:
        """The servers manage their own caches."""

    def drain(self) -> None:
        """Waits for the samples that are under way, but not for requests that are waiting for weights themselves."""
        while self.pool and self._unfinished and self.pool.having("live") and not self.halt.cause:
            concurrent.futures.wait(self._unfinished.copy(), 0.2)

    def load_weights(self, weights: Weights, version: int) -> None:
        """Sends the weights to each server that lacks this version. A broken sync halts the run."""
        self._last_loaded = weights, version
        if self.sender:
            try:
                self.sender.send(functools.partial(_gathering, weights), version)
            except RunError as error:
                self.halt.request(error)
            broadcast_object(None)
        else:
            # The first rank names a dtype each time that it needs the weights, and None when it is done.
            while dtype := broadcast_object(None):
                deque(weights(dtype), maxlen=0)
        self.halt.agree()

    def probe(
        self, tokens: np.ndarray, sampling: Sampling, version: int, every: int, pictures: Pictures = NO_PICTURES
    ) -> dict[str, Completion]:
        """Samples on each server that is due: a stock one, a new one, or one not probed for `every` versions."""
        samples = {}
        if pool := self.pool:
            context = self._context(tokens, pictures)
            for server in pool.having("live"):
                if server.has_extension and server.probed_at is not None and version < server.probed_at + every:
                    continue
                server.probed_at = version
                try:
                    samples[server.name] = pool.run(pool.sample_on(server, context, sampling, seed=0)).result()
                except ServerLost as lost:
                    pool.give_up(server, str(lost))
                except RunError as error:
                    self.halt.request(error)
        return broadcast_object(samples)


@contextlib.contextmanager
def _gathering(weights: Weights, dtype: torch.dtype) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """Yields the weights on the first rank, and has the other ranks gather them with it, to the end."""
    broadcast_object(dtype)
    tensors = weights(dtype)
    try:
        yield tensors
    finally:
        deque(tensors, maxlen=0)
