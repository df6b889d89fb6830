"""Refuses what this machine cannot run. `open-rl check` leaves this out, since a job may run on another."""

from importlib.util import find_spec

import torch

from open_rl.config import Config
from open_rl.errors import InputError
from open_rl.startup.placement import engine_places


def check_machine(config: Config) -> None:
    if config.engine.vllm_num_engines and find_spec("vllm") is None:
        raise InputError(
            "vllm_num_engines needs vLLM, which is not installed. Install open-rl's vllm extra, or without a GPU "
            "run `make vllm-cpu` and use .venv-vllm."
        )
    trackers = {"wandb": config.tracking.with_tracking, "tensorboard": config.tracking.with_tensorboard}
    for library, is_wanted in trackers.items():
        if is_wanted and find_spec(library) is None:
            raise InputError(f"Tracking needs {library}, which is not installed. Install open-rl's {library} extra.")
    if not torch.cuda.is_available():
        config.engine.refuse_unused(["vllm_gpu_memory_utilization"], "without a GPU (see kv_cache_gib)")
    engine_places(config, torch.cuda.device_count())
