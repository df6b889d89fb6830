from dataclasses import dataclass
from typing import ClassVar, cast

from open_rl.callbacks.base import RunCallback
from open_rl.rollout.vllm.engine import VLLMEngine


@dataclass
class WeightSyncCallback(RunCallback):
    """Gives vLLM the weights of each step, before any eval or sample can ask for them."""

    priority: ClassVar[int] = 50

    def pre_train(self) -> None:
        self._sync()

    def post_step(self) -> None:
        if not self.rl.halt.agree():
            self._sync()

    def _sync(self) -> None:
        engine = cast(VLLMEngine, self.rl.data_loader.sampler.engine)
        if not self.rl.plan.config.rollout.inflight_updates:
            with self.rl.stopwatch.measure("trainer_waiting_for_data"):
                engine.drain()
        with self.rl.stopwatch.measure("weight_sync"):
            engine.send_weights(self.step)
