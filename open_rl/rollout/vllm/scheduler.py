"""For vLLM's `--scheduler-cls`."""

from open_rl.engines.vllm.scheduler import build_scheduler

__all__ = ["build_scheduler"]
