"""Starts a `vllm serve` process."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch

from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.auth import TOKEN_VARIABLE
from open_rl.engines.vllm.transfer import BACKEND
from open_rl.errors import InputError
from open_rl.files.lookup import child_environment
from open_rl.processes.child import Child
from open_rl.processes.network import LOOPBACK
from open_rl.types import LONGEST_MASK, Sampling

log = logging.getLogger(__name__)

EXTENSION = "open_rl.engines.vllm.worker.Extension"
_SCHEDULER = "open_rl.engines.vllm.scheduler.build_scheduler"
PICTURE_ARGUMENTS = [
    "--middleware=open_rl.engines.vllm.picture_route.PictureRoute",
    '--limit-mm-per-prompt={"video": 0}',
    # That route hands over finished pixels, and keeps them itself.
    "--no-mm-device-do-normalize",
    "--mm-processor-cache-gb=0",
    "--disable-chunked-mm-input",  # A weight sync forgets the tower's outputs, also of a picture that is half read.
]
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LEARNER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "VLLM_API_KEY")


class EngineHost(Protocol):
    """What can start an engine again: here, or on another node."""

    log: Path

    @property
    def has_ended(self) -> bool: ...

    def start(self) -> str:
        """Ends the running process, if any, starts a new one, and returns its URL."""

    def stop(self) -> None: ...


def serve_arguments(
    settings: EngineSettings, model_files: Path, dtype: str, context: int, detokenize: bool, is_hybrid: bool = False
) -> list[str]:
    """Returns the arguments of `vllm serve`. It starts with no weights, since the first sync brings the trainer's."""
    return [
        str(model_files.resolve()),
        "--load-format=dummy",
        *options(settings, dtype, context, detokenize, is_hybrid),
    ]


def options(settings: EngineSettings, dtype: str, context: int, detokenize: bool, is_hybrid: bool) -> list[str]:
    """Returns all that `vllm serve` needs to take part in training, whatever model it is given."""
    arguments = [*precision_arguments(settings, dtype), f"--max-model-len={context}"]
    arguments += ["--enable-scale-out", "--generation-config=vllm", "--logprobs-mode=processed_logprobs"]
    arguments += ["--max-logprobs=-1"]  # Its default of 20 would limit score_centering.
    arguments += [f"--worker-extension-cls={EXTENSION}", f"--weight-transfer-config={json.dumps({'backend': BACKEND})}"]
    arguments += [f"--scheduler-cls={_SCHEDULER}", "--scheduling-policy=priority"]
    arguments += [f"--tensor-parallel-size={settings.vllm_tensor_parallel_size}", "--disable-uvicorn-access-log"]
    caches_prefixes = settings.vllm_enable_prefix_caching
    if caches_prefixes and is_hybrid and not torch.cuda.is_available():
        log.warning("vLLM runs without its prefix cache: a hybrid's needs chunked prefill, which fails on a CPU.")
        caches_prefixes = False
    arguments += ["--enable-prefix-caching" if caches_prefixes else "--no-enable-prefix-caching"]
    if not detokenize:
        arguments += ["--skip-tokenizer-init"]
    if settings.vllm_enforce_eager or not torch.cuda.is_available():
        arguments += ["--enforce-eager"]
    if torch.cuda.is_available():
        return [*arguments, f"--gpu-memory-utilization={settings.gpu_share}"]
    # On a CPU, vLLM crashes when it splits the prefill of a request that has a seed.
    arguments += ["--no-enable-chunked-prefill"]
    return [*arguments, f"--kv-cache-memory-bytes={settings.kv_cache_bytes}", "--block-size=32"]


def precision_arguments(settings: EngineSettings, model_dtype: str | None) -> list[str]:
    dtype = settings.compute_dtype(model_dtype)
    arguments = [f"--dtype={dtype}"]
    if not torch.cuda.is_available():
        if settings.has_fp8_cache:
            raise InputError(f"sampler_dtype {settings.sampler_dtype} needs a GPU. Remove it, or use bfloat16.")
        return arguments
    if dtype != "float32":
        # Like the trainer's, its logits are then not rounded to bfloat16.
        arguments += [f"--hf-overrides={json.dumps({'head_dtype': 'float32'})}"]
    if settings.has_fp8_cache:
        arguments += ["--kv-cache-dtype=fp8"]
    if settings.has_fp8_weights:
        arguments += ["--quantization=fp8_per_channel"]  # Unlike blocks of 128, this fits a matrix of any shape.
        # A sync makes the FP8 experts' kernel anew. vLLM's own choice, CUTLASS, then frees what its CUDA graphs read.
        arguments += ["--moe-backend=triton"]
    return arguments


def mask_arguments(samplings: Sequence[Sampling]) -> list[str]:
    """Has vLLM report its sampling masks, which it can only on a GPU, and only if a top-k bounds every one."""
    are_needed = any(sampling.has_mask for sampling in samplings)
    are_bounded = all(0 < sampling.top_k <= LONGEST_MASK for sampling in samplings)
    return ["--return-sampling-mask"] if are_needed and are_bounded and torch.cuda.is_available() else []


def routing_arguments(samplings: Sequence[Sampling]) -> list[str]:
    return ["--enable-return-routed-experts"] if any(sampling.reports_routing for sampling in samplings) else []


def lora_arguments(rank: int, at_once: int) -> list[str]:
    """Returns the further arguments for serving adapters, `at_once` of them in one batch."""
    if rank > _LORA_RANKS[-1]:
        raise InputError(f"vLLM serves adapters up to rank {_LORA_RANKS[-1]}, not {rank}. Lower the rank.")
    room = next(size for size in _LORA_RANKS if size >= rank)
    return ["--enable-lora", f"--max-lora-rank={room}", f"--max-loras={at_once}", f"--max-cpu-loras={4 * at_once}"]


class EngineProcess:
    """Hosts an engine on this node."""

    def __init__(
        self,
        arguments: list[str],
        log: Path,
        devices: list[int],
        address: str = LOOPBACK,
        token: str | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        """`devices` are GPUs where there are any, and otherwise cores. Our own environment wins over `variables`."""
        assert token or address == LOOPBACK
        self.log = log
        self._arguments = arguments
        self._devices = devices
        self._address = address
        self._token = token
        self._variables = variables or {}
        self.child: Child | None = None

    @property
    def has_ended(self) -> bool:
        return (child := self.child) is not None and child.process.poll() is not None

    def start(self) -> str:
        self.stop()
        with socket.create_server((self._address, 0)) as probe:
            port = probe.getsockname()[1]
        command = serve_command(self._arguments, self._address, port, needs_token=bool(self._token))
        env = serve_environment(self._arguments, self._devices, self._token, self._variables)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as output:
            self.child = Child(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if not torch.cuda.is_available():
            os.sched_setaffinity(self.child.process.pid, self._devices)  # It has started no thread yet.
        return f"http://{self._address}:{port}"

    def stop(self) -> None:
        child = self.child
        self.child = None
        if child:
            status = child.process.poll()
            child.kill()
            if status is not None:
                with contextlib.suppress(OSError), self.log.open("a") as output:  # The disk may be full.
                    print(f"The process ended with status {status}.", file=output)


def serve_command(arguments: list[str], address: str, port: int, needs_token: bool) -> list[str]:
    script = Path(sys.executable).with_name("vllm")
    command = [str(script)] if script.exists() else [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    command += ["serve", *arguments, "--host", address, "--port", str(port)]
    if needs_token:
        command += ["--middleware=open_rl.engines.vllm.auth.RequireToken"]
    return command


def serve_environment(
    arguments: list[str], devices: list[int], token: str | None, variables: dict[str, str]
) -> dict[str, str]:
    inherited = {**variables, **child_environment()}
    env = {name: value for name, value in inherited.items() if not name.startswith(_LEARNER_VARIABLES)}
    env |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    env |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "0", "VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    if "--enable-lora" in arguments:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if token:
        env[TOKEN_VARIABLE] = token
    if not torch.cuda.is_available():
        threads = str(len(devices))
        # With no threads to bind, the worker needs no process of its own, and the start is faster.
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        env["TORCHDYNAMO_DISABLE"] = "1"  # Even an eager engine would compile parts of its sampler.
        return env | {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": threads,
        }
    visible = env.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(names[index] for index in devices)}
