"""Runs one vLLM server in the foreground, for runs that name it in `vllm_server_urls`."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch

from open_rl.devices.device import default_dtype_name, has_gpu
from open_rl.engines.settings import StandaloneOptions
from open_rl.engines.vllm import process
from open_rl.engines.vllm.model_arguments import lora_target_arguments, sequence_limit_arguments
from open_rl.errors import InputError, RunError, Stopped
from open_rl.files import read_json
from open_rl.model.families import recurrent_layers
from open_rl.model.model_files import files_for_vllm, write_model_files
from open_rl.model.settings import ModelSettings
from open_rl.model.source import ModelSource, open_model
from open_rl.processes.child import Child
from open_rl.processes.network import collectives_on_loopback, is_loopback
from open_rl.processes.signals import handling_stop_signals
from open_rl.settings import refuse
from open_rl.terminal.display import reporting

_ADAPTERS_IN_A_BATCH = 4


def read_key(host: str) -> str | None:
    """Returns the key that clients must send. Whoever reaches the server without one can replace its weights."""
    key = os.environ.get("VLLM_API_KEY") or None
    if key is None and not is_loopback(host):
        raise InputError(
            f"Anyone who can reach {host or 'this machine'} could use the engine and replace its weights. "
            "Set VLLM_API_KEY to a secret, here and for the run."
        )
    return key


def serve(model: str, options: StandaloneOptions, key: str | None, for_vllm: list[str]) -> None:
    """Returns or raises once the server has ended."""
    devices = _devices(options)
    if options.sampler_dtype:
        options.refuse_unused(["model_dtype"], "beside sampler_dtype, since an engine only samples")
    with tempfile.TemporaryDirectory() as scratch:
        with reporting():
            settings = ModelSettings(model, model_revision=options.model_revision)
            refuse(settings.unused())
            source = open_model(settings)
            arguments = _model_arguments(source, Path(scratch))
        dtype = options.model_dtype or default_dtype_name(has_gpu())
        arguments += process.options(
            options.engine,
            dtype,
            options.max_model_len or source.config.max_position_embeddings,
            detokenize=True,
            is_hybrid=bool(recurrent_layers(source.config)),
        )
        arguments += sequence_limit_arguments(source.config, options.engine, dtype)
        if options.max_lora_rank:
            arguments += process.lora_arguments(options.max_lora_rank, _ADAPTERS_IN_A_BATCH)
            arguments += lora_target_arguments(source.config)
        arguments += for_vllm
        command = process.serve_command(arguments, options.host, options.port, needs_token=bool(key))
        with collectives_on_loopback() if is_loopback(options.host) else contextlib.nullcontext():
            _run(command, process.serve_environment(arguments, devices, key, {}))


def _devices(options: StandaloneOptions) -> list[int]:
    """Returns the GPUs, or without any the cores."""
    if not has_gpu():
        options.refuse_unused(["vllm_gpu_memory_utilization"], "without a GPU (see kv_cache_gib)")
        return sorted(os.sched_getaffinity(0))
    options.refuse_unused(["kv_cache_gib"], "on a GPU (see vllm_gpu_memory_utilization)")
    if options.vllm_tensor_parallel_size > torch.cuda.device_count():
        raise InputError(
            f"vllm_tensor_parallel_size is above this machine's {torch.cuda.device_count()} GPUs. Lower it."
        )
    return list(range(options.vllm_tensor_parallel_size))


def _model_arguments(source: ModelSource, scratch: Path) -> list[str]:
    has_longer_context = source.raw_config != read_json(source.folder / "config.json")  # As YaRN gives it.
    if source.checkpoint or source.adapter or source.is_multimodal or has_longer_context:
        # vLLM cannot load these as a run trains them. It gets the architecture, and the run sends the weights.
        write_model_files(source, scratch / "model")
        return [str(files_for_vllm(source, scratch / "model")), "--load-format=dummy"]
    source.weight_files()
    return [str(source.folder.resolve())]


def _run(command: list[str], environment: dict[str, str]) -> None:
    child = Child(command, env=environment)
    signals = []

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        child.process.terminate()

    try:
        with handling_stop_signals(pass_on):
            status = child.process.wait()
    finally:
        child.kill()
    if signals:
        raise Stopped(signals[0])
    if status:
        raise RunError(f"vLLM ended with status {status}. Its own message is above.")
