"""Sends the trainer's weights to the servers, and has each prove that it holds them."""

import contextlib
import functools
import re
import shutil
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.errors import RunError, first_line
from open_rl.model.export import write_model
from open_rl.rollout.vllm.pool import ServerPool
from open_rl.rollout.vllm.server import Server, ServerLost, ServerRefusal, version_of_step
from open_rl.rollout.vllm.transfer import TransferGroup, checksum
from open_rl.support.network import address_towards, open_store

Tensors = Iterable[tuple[str, Tensor]]

_BUCKET_BYTES = 2**26
_RELOAD_SECONDS = 1800
_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


class WeightSender:
    def __init__(self, pool: ServerPool, config: PreTrainedConfig, model_files: Path, device: torch.device) -> None:
        """Transfers to a GPU engine start from `device`: over NCCL from a GPU, and over gloo from host memory."""
        self._pool, self._config, self._model_files, self._device = pool, config, model_files, device
        self._folder = model_files.resolve().with_name("weights_for_engines")
        self._servers: list[Server] = []

    def send(self, servers: list[Server], tensors: Tensors, step: int) -> None:
        """A server that is lost on the way is left out. Raises `RunError` if one is there and holds something else."""
        self._servers, version = list(servers), version_of_step(step)
        for server in servers:
            server.is_syncing = True
        try:
            self._each(
                lambda server: server.call(f"/pause?mode={'keep' if server.version else 'abort'}&clear_cache=true")
            )
            for server in [server for server in self._servers if server.has_extension and server.version is None]:
                with self._surviving(server):
                    self._meet(server)
            with contextlib.closing(self._stream(tensors, version)) as passing:
                if all(server.has_extension for server in self._servers):
                    deque(passing, maxlen=0)
                else:
                    self._reload(passing, version)
            for server, info in self._each(lambda server: server.call("/weight_info", get=True)).items():
                if info["weight_version"] != version:
                    raise _broken(server, f"it holds version {info['weight_version']!r} and not {version!r}")
                server.version = version
        except ServerRefusal as refusal:
            raise RunError(f"The weight sync of step {step} failed: {refusal}") from None
        finally:
            with contextlib.suppress(ServerRefusal):  # Then it samples nothing, and is given up for that.
                self._each(lambda server: server.call("/resume"))
            for server in servers:
                server.is_syncing = False
                if server not in self._servers and server.host is None:
                    self._release(server)
        for server in self._servers:
            self._pool.mark_live(server)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        for server in self._pool.servers:
            if server.group:
                server.group.close()

    def _release(self, server: Server) -> None:
        """A user's server that we have given up on may still be alive, and must not stay paused."""
        reset = [("/collective_rpc", {"method": "open_rl_reset"})] if server.has_extension else []
        for route, body in [*reset, ("/resume", None)]:
            with contextlib.suppress(ServerLost, ServerRefusal):
                self._pool.run(server.call(route, body, seconds=5)).result()

    def _meet(self, server: Server) -> None:
        if server.group:
            server.group.close()
        self._pool.run(server.call("/collective_rpc", {"method": "open_rl_reset"})).result()
        device = self._device if server.has_gpu else torch.device("cpu")
        address = address_towards(str(urlsplit(server.url).hostname))
        store = open_store(address, (address, 0), timedelta(seconds=server.timeout))
        meeting = {
            "address": store.host,
            "port": store.port,
            "size": 1 + server.workers,
            "on_gpu": device.type == "cuda",
            "seconds": server.timeout,
        }
        joining = self._pool.run(server.call("/init_weight_transfer_engine", {"init_info": meeting}))
        server.group = TransferGroup(store, 0, 1 + server.workers, device, server.timeout)
        joining.result()

    def _stream(self, tensors: Tensors, version: str) -> Generator[tuple[str, Tensor], None, None]:
        """To the servers with our extension. Passes the tensors on, so that they are gathered once for both kinds."""
        each = functools.partial(self._each, has_extension=True)
        sent: dict[str, dict[str, int]] = {server.dtype: {} for server in self._servers if server.has_extension}
        each(lambda server: server.call("/start_weight_update"))
        try:
            for bucket in _buckets(tensors):
                for dtype, sums in sent.items():
                    cast = {name: tensor.to(getattr(torch, dtype)) for name, tensor in bucket.items()}
                    sums.update({name: checksum(tensor) for name, tensor in cast.items()})
                    self._send_bucket(
                        cast, [server for server in self._servers if server.has_extension and server.dtype == dtype]
                    )
                yield from bucket.items()
        except BaseException:
            each(lambda server: server.call("/collective_rpc", {"method": "open_rl_reset"}))
            raise
        each(lambda server: server.call("/finish_weight_update", {"weight_version": version}))
        proofs = each(lambda server: server.call("/collective_rpc", {"method": "open_rl_checksums"}))
        for server, proof in proofs.items():
            if wrong := mismatches(sent[server.dtype], proof["results"], self._config):
                raise _broken(
                    server, f"the checksums of {len(wrong)} parameters differ from those sent, such as {wrong[0]}"
                )

    def _send_bucket(self, bucket: dict[str, Tensor], servers: list[Server]) -> None:
        pieces = [tensor.flatten() for tensor in bucket.values()]
        flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        body = {"update_info": {"shapes": {name: list(tensor.shape) for name, tensor in bucket.items()}}}
        loading = {
            server: self._pool.run(server.call("/update_weights", body, seconds=server.timeout * (1 + len(servers))))
            for server in servers
        }
        # All start before any is waited for. Otherwise those behind a hung engine would run out of time with it.
        waits = {}
        for server in servers:
            with self._surviving(server):
                assert server.group is not None
                waits[server] = server.group.start_broadcast(flat.to(server.group.device))
        for server, wait in waits.items():
            with self._surviving(server):
                wait()
        self._gather(loading)

    def _reload(self, tensors: Tensors, version: str) -> None:
        """For stock servers. They read the folder themselves, so they need it at the same path."""
        write_model(self._model_files, tensors, self._folder)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        self._each(lambda server: server.call("/collective_rpc", body, seconds=_RELOAD_SECONDS), has_extension=False)
        self._each(lambda server: server.call("/update_weight_version", {"new_version": version}), has_extension=False)

    def _each(self, call: Callable[[Server], Any], has_extension: bool | None = None) -> dict[Server, Any]:
        self._servers = [server for server in self._servers if server.state in ("live", "needs weights")]
        return self._gather(
            {
                server: self._pool.run(call(server))
                for server in self._servers
                if has_extension in (None, server.has_extension)
            }
        )

    def _gather(self, calls: dict[Server, Future]) -> dict[Server, Any]:
        answers = {}
        for server, call in calls.items():
            with self._surviving(server):
                answers[server] = call.result()
        return answers

    @contextlib.contextmanager
    def _surviving(self, server: Server) -> Iterator[None]:
        try:
            yield
        except (ServerLost, RuntimeError) as error:  # torch.distributed raises the latter.
            if isinstance(error, ServerRefusal) and self._pool.run(server.is_healthy()).result():
                raise
            self._pool.give_up(server, f"during a weight sync, {first_line(error)}")
            self._servers = [other for other in self._servers if other is not server]


def _broken(server: Server, problem: str) -> RunError:
    return RunError(
        f"The weight sync is broken: {server.name} took the update, but {problem}. Nothing was sampled from it."
    )


def _buckets(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if bucket and sum(held.nbytes for held in bucket.values()) + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket[name] = tensor
    yield bucket


def mismatches(sent: dict[str, int], held: list[dict[str, int]], config: PreTrainedConfig) -> list[str]:
    """The parameters that the workers do not hold as sent. vLLM fuses some, and splits or repeats them over workers."""

    def fused(sums: dict[str, int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for name, value in sums.items():
            totals[re.sub(r"\w+", lambda word: _FUSED.get(word[0], word[0]), name)] += value
        return totals

    repeats = max(1, len(held) // config.num_key_value_heads)
    expected = fused(
        {name: value * (repeats if re.search(r"\.[kv]_proj\.", name) else 1) for name, value in sent.items()}
    )
    workers = [fused(sums) for sums in held]
    if config.tie_word_embeddings and "lm_head.weight" in workers[0]:
        expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    return [
        name
        for name in sorted(expected.keys() | workers[0].keys())
        if name not in expected
        or name not in workers[0]
        or (
            sum(sums[name] for sums in workers) != expected[name]
            and any(sums[name] != expected[name] for sums in workers)
        )
    ]
