"""The `vllm` engine. Every rank has one, to gather weights; only rank 0 talks to the servers."""

import bisect
import concurrent.futures
import dataclasses
import itertools
import time
from collections import deque

from olmo_core.distributed.utils import broadcast_object
from transformers import PreTrainedTokenizerBase

from open_rl.errors import RunError
from open_rl.model.source import ModelSource
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import hf_tensors, named_parameters
from open_rl.rollout.engine import Completion, Request, Sampling
from open_rl.rollout.vllm.pool import ServerPool
from open_rl.rollout.vllm.server import ServerLost, version_of_step
from open_rl.rollout.vllm.sync import WeightSender
from open_rl.support.display import Task
from open_rl.support.halt import Halt


class VLLMEngine:
    sampling_ranks = 1

    def __init__(
        self,
        model: TreeTransformer,
        source: ModelSource,
        halt: Halt,
        pool: ServerPool | None,
        sender: WeightSender | None,
    ) -> None:
        self.pool, self._sender = pool, sender
        self._model, self._source, self._halt = model, source, halt
        self._step = 0

    def wait_until_up(self) -> None:
        if self.pool is None:
            return
        with Task("Starting vLLM", len(self.pool.servers)) as task:
            while self.pool.having("starting") and not self.pool.failure and not self.pool.having("gone"):
                task.advance(len(self.pool.having("needs weights")) - task.done)
                time.sleep(0.1)
        for server in self.pool.having("gone"):
            if server.host and server.problem:
                raise RunError(f"An engine did not start. {server.last_words()}")
        if self.pool.failure:
            raise self.pool.failure

    def submit(self, requests: list[Request], sampling: Sampling) -> None:
        for _, group in itertools.groupby(requests, key=lambda request: request.prompt):
            assert self.pool is not None
            self.pool.submit(list(group), sampling, lambda found: _cut(found, sampling, self._source.tokenizer))

    @property
    def is_starved(self) -> bool:
        return self.pool is not None and not self.pool.having("live") and bool(self.pool.having("needs weights"))

    def revive(self) -> None:
        self.send_weights(self._step)

    def drain(self) -> None:
        """Waits for the running requests, unless they are waiting for weights themselves."""
        while self.pool and self.pool.unfinished and self.pool.having("live") and not self._halt.cause:
            concurrent.futures.wait(self.pool.unfinished.copy(), 0.2)

    def send_weights(self, step: int) -> None:
        """To each server that lacks them. Every rank must call this. A broken sync halts the run."""
        self._step = step
        ready = self.pool.having("live", "needs weights") if self.pool else []
        servers = [server for server in ready if server.version != version_of_step(step)]
        if not broadcast_object(bool(servers)):
            return
        tensors = hf_tensors(named_parameters(self._model).items(), self._source.config.model_type)
        try:
            if self._sender:
                self._sender.send(servers, tensors, step)
        except RunError as error:
            self._halt.request(error)
        deque(tensors, maxlen=0)  # Gathering is collective, so every rank goes through all of it.
        self._halt.agree()

    def probe(self, prompt: list[int], sampling: Sampling, step: int, every: int) -> dict[str, Completion]:
        """One sample by server name: from stock servers, new ones, and those not probed for `every` steps.

        Every rank must call this, and gets the same.
        """
        samples = {}
        if pool := self.pool:
            for server in pool.having("live"):
                if server.has_extension and server.probed_at is not None and step < server.probed_at + every:
                    continue
                server.probed_at = step
                try:
                    samples[server.name] = pool.run(pool.generate(server, Request(prompt, 0), sampling)).result()
                except ServerLost as lost:
                    pool.give_up(server, str(lost))
                except RunError as error:
                    self._halt.request(error)
        return broadcast_object(samples)


def _cut(completion: Completion, sampling: Sampling, tokenizer: PreTrainedTokenizerBase) -> Completion:
    """Ends a sample at its first stop string, which a server without a tokenizer samples past."""

    def has_stopped(length: int) -> bool:
        text = tokenizer.decode(completion.tokens[:length])
        return any(stop in text for stop in sampling.stop_strings)

    if not sampling.stop_strings or not has_stopped(len(completion.tokens)):
        return completion
    end = bisect.bisect_left(range(len(completion.tokens)), True, key=has_stopped)
    return dataclasses.replace(
        completion, tokens=completion.tokens[:end], logprobs=completion.logprobs[:end], finish_reason="stop"
    )
