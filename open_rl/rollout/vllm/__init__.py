"""The module paths that users' own `vllm serve` commands name. The code is in `open_rl.engines.vllm`."""
