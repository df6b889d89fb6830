"""Sampling with `vllm serve` processes. Only `worker` and `scheduler`, which run inside them, import vLLM."""
