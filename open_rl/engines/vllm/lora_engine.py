"""The `vllm` engine for LoRA. The servers get the frozen base model once, and after that only adapters."""

import itertools
import secrets
import shutil
from pathlib import Path

from open_rl.engines.interface import Weights
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.engines.vllm.pool import ServerPool
from open_rl.engines.vllm.served_adapter import ServedAdapter
from open_rl.engines.vllm.wire import ServerLost
from open_rl.errors import RunError
from open_rl.model.lora import Adapter


class AdapterSender:
    """Hands out versions of adapters on the first rank, and removes those that are done with."""

    def __init__(self, pool: ServerPool, run_folder: Path, text_prefix: str | None = None) -> None:
        """`text_prefix` is for servers that hold a whole multimodal model."""
        self._text_prefix = text_prefix
        self._pool = pool
        self._folder = run_folder.resolve() / "adapters_for_engines"
        # A user's server outlives the run, and its cache would take another run's version for this one's.
        token = secrets.token_hex(4)
        self._names = (f"open_rl-{token}-{number}" for number in itertools.count())
        self._served: list[ServedAdapter] = []
        self._retired: list[ServedAdapter] = []

    def serve(self, adapter: Adapter, step: int | None = None) -> ServedAdapter:
        """Returns a snapshot that servers can sample from."""
        dtypes = {server.dtype for server in self._pool.servers}
        self._served.append(ServedAdapter(adapter, self._folder / next(self._names), dtypes, step, self._text_prefix))
        return self._served[-1]

    def load_everywhere(self, served: ServedAdapter) -> None:
        pool = self._pool
        loads = {server: pool.run(served.load_on(server)) for server in pool.having("live")}  # All at once.
        for server, loading in loads.items():
            try:
                loading.result()
            except ServerLost as lost:
                pool.give_up(server, f"while it loaded an adapter, {lost}")

    def retire(self, served: ServedAdapter) -> None:
        """Removes a version with which no request will begin. One that is still in use is removed by a later call."""
        self._retired.append(served)
        self._pool.run(self._remove_unused()).result()

    def close(self) -> None:
        self._retired = list(self._served)
        self._pool.run(self._remove_unused()).result()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _remove_unused(self) -> None:
        for served in [served for served in self._retired if not served.requests]:
            self._retired.remove(served)
            self._served.remove(served)
            await served.remove(self._pool.having("live"))


class LoraEngine(VLLMEngine):
    """Samples with the newest version of one adapter."""

    def __init__(self, engine: VLLMEngine, base: Weights, adapter: Adapter, adapters: AdapterSender | None) -> None:
        """It takes over the servers of `engine`. Only the first rank has `adapters`."""
        super().__init__(engine.halt, engine.pool, engine.sender)
        self._base = base
        self._adapter = adapter
        self._adapters = adapters

    def run_on_learners(self) -> None:
        super().load_weights(self._base, 0)

    def load_weights(self, weights: Weights, version: int) -> None:
        """Sends the adapter, and not `weights`: those have it merged in, which in bfloat16 rounds most of it away."""
        self.run_on_learners()  # Servers that have the base already are left alone.
        if self.pool and self._adapters and not self.halt.agreed:
            try:
                served = self._adapters.serve(self._adapter, version)
                before, self.pool.adapter = self.pool.adapter, served
                self._adapters.load_everywhere(served)
                if before:
                    self._adapters.retire(before)
            except RunError as error:
                self.halt.request(error)
        self.halt.agree()
