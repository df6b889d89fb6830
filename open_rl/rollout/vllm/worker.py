"""For vLLM's `--worker-extension-cls`."""

from open_rl.engines.vllm.worker import Extension

__all__ = ["Extension"]
