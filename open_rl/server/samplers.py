"""Frozen samplers: their limit, and their samples and prompt log-probs on either engine."""

import asyncio
import dataclasses
import functools
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tinker import types

from open_rl.engines.embedded.samples import DecodeRequest
from open_rl.engines.vllm.lora_engine import AdapterSender
from open_rl.engines.vllm.served_adapter import ServedAdapter
from open_rl.errors import InputError, RunError
from open_rl.model.lora import Adapter
from open_rl.server.cancellations import Cancellations
from open_rl.server.messages import read_sample_call, sample_reply
from open_rl.server.models import Frozen, Models
from open_rl.server.sessions import NotFound, session_id_of
from open_rl.server.worker import Worker
from open_rl.types import Completion, Datum, Sampling

# A batch closes after a wait in which no request came, or after the most waits.
_WAIT_SECONDS = 0.03
_MOST_WAITS = 30


@dataclass
class Sampler:
    """What a `SamplingClient` samples from."""

    frozen: Frozen
    base_model: str
    model_path: str | None = None
    served: ServedAdapter | None = None
    """The snapshot as vLLM serves it. None with the embedded engine."""
    last_used: float = field(default_factory=time.monotonic)
    requests: int = 0
    """How many are under way."""


class Samplers:
    """All clients' samplers. Clients make a snapshot for each step and never free one, so old ones are evicted."""

    def __init__(
        self, worker: Worker, limit: int, adapters: AdapterSender | None, cancellations: Cancellations
    ) -> None:
        self._worker = worker
        self._cancellations = cancellations
        self._decoding: set[int | None] = set()
        """The tickets of the calls whose round has been handed to the worker."""
        self._limit = limit
        self._adapters = adapters
        self._by_id: dict[str, Sampler] = {}
        self._adding = asyncio.Lock()
        self._groups = itertools.count()
        self._rounds = _Batches(worker, self._decode)
        self._passes = _Batches(worker, lambda frozen, data: worker.call(Models.logprobs, frozen, data=data))

    def __getitem__(self, sampler_id: str) -> Sampler:
        if sampler_id not in self._by_id:
            raise NotFound(
                f"There is no sampler {sampler_id!r:.100}. The server keeps {self._limit} (max_samplers), and frees "
                "those that have been idle longest. One that was saved can be made again, by create_sampling_client."
            )
        return self._by_id[sampler_id]

    def add_base(self, sampler_id: str, base: int, base_model: str) -> None:
        self._by_id.setdefault(sampler_id, Sampler(Frozen(base), base_model))

    async def add(self, sampler_id: str, source: str | Adapter, base_model: str, model_path: str | None = None) -> None:
        """Adds a sampler of a snapshot of `source`, which is the id of a model in training, or a saved adapter."""
        async with self._adding:
            if sampler_id in self._by_id:
                return
            await self._make_room()
            await self._worker.call(Models.freeze, sampler_id, source)
            sampler = self._by_id[sampler_id] = Sampler(Frozen(0, sampler_id), base_model, model_path)
            if adapters := self._adapters:
                try:
                    snapshot = self._worker.models.snapshots[sampler_id]
                    sampler.served = await self._worker.run(lambda: adapters.serve(snapshot))
                except BaseException:
                    await self._free([sampler_id])
                    raise

    async def free_session(self, session_id: str) -> None:
        async with self._adding:
            # A snapshot whose request was cancelled may have been taken all the same.
            held = await self._worker.run(lambda: list(self._worker.models.snapshots))
            await self._free([name for name in {*self._by_id, *held} if name.startswith(session_id)])

    async def _make_room(self) -> None:
        """Frees an idle snapshot if the limit is reached.

        It is the least recently used of the session that holds the most, so that no client can crowd out the others.
        """
        snapshots = {name: each for name, each in self._by_id.items() if each.frozen.snapshot}
        if len(snapshots) < self._limit:
            return
        held = Counter(map(session_id_of, snapshots))
        idle = [name for name, each in snapshots.items() if not each.requests]
        if not idle:
            raise InputError(f"All {self._limit} samplers are in use. Wait for their samples, or raise max_samplers.")
        evicted = min(idle, key=lambda name: (-held[session_id_of(name)], snapshots[name].last_used))
        await self._free([evicted])

    async def _free(self, names: list[str]) -> None:
        freed = [self._by_id.pop(name) for name in names if name in self._by_id]
        await self._worker.call(Models.drop, names)
        for sampler in freed:
            if self._adapters and sampler.served:
                await self._worker.run(functools.partial(self._adapters.retire, sampler.served))

    async def sample(self, sampler_id: str, request: types.SampleRequest) -> bytes:
        sampler = self[sampler_id]
        base = self._worker.models.bases[sampler.frozen.base]
        prompt, sampling = read_sample_call(request, base.limits, base.source.stop_ids)
        seed = secrets.randbits(64) if request.sampling_params.seed is None else request.sampling_params.seed
        seeds = np.random.SeedSequence(seed % 2**64).generate_state(request.num_samples).tolist()
        sampler.requests += 1
        try:
            logprobs = None
            if request.prompt_logprobs:
                logprobs = await self._prompt_logprobs(sampler, prompt, request.prompt_logprobs_last_n)
            return sample_reply(await self._completions(sampler, prompt, sampling, seeds), logprobs)
        finally:
            sampler.requests -= 1
            sampler.last_used = time.monotonic()

    async def _prompt_logprobs(self, sampler: Sampler, prompt: np.ndarray, last_n: int | None) -> np.ndarray:
        """Returns the log-prob of each of the prompt's tokens, with NaN for the first and for those before `last_n`.

        They come from the learners, which compute once any prefix that waiting prompts share.
        """
        first = max(1, len(prompt) - last_n) if last_n else 1
        logprobs = np.full(len(prompt), np.nan, np.float32)
        if first < len(prompt):
            logprobs[first:] = await self._passes.join(sampler.frozen, Datum.of(prompt[:first], prompt[first:]))
        return logprobs

    async def _completions(
        self, sampler: Sampler, prompt: np.ndarray, sampling: Sampling, seeds: list[int]
    ) -> list[Completion]:
        engine = self._worker.models.engine
        if engine and engine.pool and sampler.frozen.base == 0:
            pool = engine.pool
            group = next(self._groups)
            futures = [pool.run(pool.sample(prompt, sampling, seed, group, sampler.served)) for seed in seeds]
            return await asyncio.gather(*map(asyncio.wrap_future, futures))

        tokens = self._worker.models.bases[sampler.frozen.base].decoder.cache_tokens
        if tokens is not None and len(prompt) + sampling.max_tokens > tokens:
            raise InputError(f"The prompt and max_tokens exceed the KV cache's {tokens} tokens. See kv_cache_gib.")
        ticket = next(self._groups)
        requests = [DecodeRequest(prompt, seed, sampling.max_tokens, ticket=ticket) for seed in seeds]
        try:
            # Requests that differ only in their length share a round.
            failure = await self._rounds.join((sampler.frozen, dataclasses.replace(sampling, max_tokens=1)), requests)
        except asyncio.CancelledError:
            if ticket in self._decoding:
                self._cancellations.set(self._cancellations.tickets() | {ticket})
            raise
        if not all(request.result.done() for request in requests):
            raise failure or RunError("Sampling was cut short: the server is stopping, or the model has diverged.")
        return [request.result.result() for request in requests]

    async def _decode(self, key: tuple[Frozen, Sampling], groups: list[list[DecodeRequest]]) -> list[RunError | None]:
        """Samples a round. The requests hold their own results, so each group gets only the round's failure, if any."""
        tickets = {requests[0].ticket for requests in groups}
        self._decoding |= tickets
        try:
            return [await self._worker.call(Models.sample, *key, groups=groups)] * len(groups)
        finally:
            self._decoding -= tickets
            self._cancellations.set(self._cancellations.tickets() - tickets)


class _Batches:
    """Collects requests with the same key, while they keep coming and while the worker is busy, into one job."""

    def __init__(self, worker: Worker, compute: Callable[[Any, list], Awaitable[list]]) -> None:
        self._worker = worker
        self._compute = compute
        self._waiting: dict[Hashable, list[tuple[Any, asyncio.Future]]] = {}
        self._tasks: set[asyncio.Task] = set()

    async def join(self, key: Hashable, item: Any) -> Any:
        """Adds an item to the next batch of its key, and returns the item's result."""
        if key not in self._waiting:
            self._waiting[key] = []
            task = asyncio.create_task(self._run(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        result = asyncio.get_running_loop().create_future()
        self._waiting[key].append((item, result))
        return await result

    async def _run(self, key: Hashable) -> None:
        for _ in range(_MOST_WAITS):
            count = len(self._waiting[key])
            await asyncio.sleep(_WAIT_SECONDS)
            if count == len(self._waiting[key]):
                break
        await self._worker.run(lambda: None)  # Waits for the jobs ahead, while more requests may join.
        waiting = [(item, result) for item, result in self._waiting.pop(key) if not result.cancelled()]
        try:
            outcomes = await self._compute(key, [item for item, _ in waiting])
        except Exception as error:
            for _, result in waiting:
                if not result.cancelled():
                    result.set_exception(error)
            return
        for (_, result), outcome in zip(waiting, outcomes, strict=True):
            if not result.cancelled():
                result.set_result(outcome)
