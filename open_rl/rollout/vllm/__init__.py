"""Sampling with `vllm serve` processes. Only `worker`, which runs inside them, imports vLLM."""
