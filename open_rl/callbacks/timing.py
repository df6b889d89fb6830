import time
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from olmo_core.distributed.utils import get_world_size
from olmo_core.train.callbacks.speed_monitor import get_device_peak_flops_per_second

from open_rl.callbacks.base import RunCallback

_PARTS = ("trainer_waiting_for_data", "rewards", "training", "weight_sync", "eval", "saving")
# OLMo-core takes a GPU that it does not know for an A100.
_KNOWN_GPUS = ("A100", "H100", "B200", "B300", "RTX PRO 6000")


def peak_flops() -> float | None:
    """Returns the GPU's peak rate in bfloat16, if it is a known one."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    gpu = gpu.replace("H200", "H100")  # They differ in memory alone.
    if not any(name in gpu for name in _KNOWN_GPUS):
        return None
    return get_device_peak_flops_per_second(gpu, using_half_precision=True)


@dataclass
class TimingCallback(RunCallback):
    """Runs last, and measures from one step's end to the next, so that the totals add up to the wall clock."""

    priority: ClassVar[int] = -1000

    _last_end: float = 0.0
    _is_mid_step: bool = False

    def state_dict(self) -> dict[str, Any]:
        """Saves the step's times so far, so that they are logged even if the process dies right after the save."""
        return {"so_far": self._measure(self.rl.stopwatch.so_far()) if self._is_mid_step else {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.record(state_dict["so_far"])

    def pre_train(self) -> None:
        seconds = self.rl.stopwatch.lap()
        if self.step == 0 and seconds["eval"]:
            self.record({"time/eval": seconds["eval"]})
        self._last_end = time.perf_counter()

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._is_mid_step = True

    def post_step(self) -> None:
        metrics = self._measure(self.rl.stopwatch.lap())
        self._last_end += metrics["time/total"]
        self._is_mid_step = False
        self.record(metrics | self._utilisation(metrics["time/training"]))

    def _utilisation(self, seconds: float) -> dict[str, float]:
        """Returns the MFU in percent, over the tokens that the policy computed."""
        peak = peak_flops()
        if peak is None or not seconds:
            return {}
        flop = self.rl.train_module.model.training_flop()
        tokens = float(self.trainer.get_metric("batch/packed_tokens") or 0)
        return {"learner_mfu": 100 * flop * tokens / (seconds * peak * get_world_size())}

    def _measure(self, seconds: dict[str, float]) -> dict[str, float]:
        total = time.perf_counter() - self._last_end
        tokens = self.rl.data_loader.new_tokens
        return {
            "time/total": total,
            **{f"time/{part}": seconds.get(part, 0.0) for part in _PARTS},
            "learner_tokens_per_second_step": tokens / total,
        }
