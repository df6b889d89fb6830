"""Sends the trainer's weights to the servers, and has each prove that it holds them.

The engines of one node share a transfer group, so that a bucket is sent once for each node. One engine's death breaks
its group. The others in it then stay paused, and get the weights in a second pass, each through a group of its own.
"""

import contextlib
import functools
import logging
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.engines.rounding import rounded_without_bias
from open_rl.engines.vllm.checksums import Checksums, mismatches, receipt_mismatches
from open_rl.engines.vllm.pool import ServerPool
from open_rl.engines.vllm.server import Server, ServerRefusal, broken_sync
from open_rl.engines.vllm.transfer import TransferGroup
from open_rl.engines.vllm.wire import ServerLost, version_of_step
from open_rl.errors import RunError, first_line
from open_rl.model.export import write_model
from open_rl.model.stored_form import VISION, as_vllm_reads, text_prefix
from open_rl.processes.network import address_towards, open_store

log = logging.getLogger(__name__)

Tensors = Iterable[tuple[str, Tensor]]
Gather = Callable[[torch.dtype], contextlib.AbstractContextManager[Tensors]]

# Each bucket costs a call to every engine, and twice its size in the trainer's memory.
_BUCKET_BYTES = 2**29
_RELOAD_SECONDS = 1800
_RESET = ("/collective_rpc", {"method": "open_rl_reset"})


@dataclass(eq=False)
class _Link:
    """A transfer group, with the servers that are in it."""

    servers: list[Server]
    group: TransferGroup


class WeightSender:
    """Runs a weight sync on the first rank."""

    def __init__(
        self,
        pool: ServerPool,
        config: PreTrainedConfig,
        model_files: Path,
        device: torch.device,
        rounds_without_bias: bool = False,
    ) -> None:
        """Transfers to a GPU engine start from `device`: over NCCL from a GPU, and over gloo from host memory."""
        self._pool = pool
        self._config = config
        self._model_files = model_files
        self._device = device
        self._rounds_without_bias = rounds_without_bias
        self._folder = model_files.resolve().with_name("weights_for_engines")
        self._links: list[_Link] = []
        self._unshareable: set[Server] = set()
        """Servers that could not form one group although all were well, as when two use the same GPU."""
        self._nodes_without_nccl: set[str] = set()
        self._receiving: list[Server] = []
        """The servers that are still in the current pass."""
        self._loading: dict[_Link, dict[Server, Future]] = {}
        """The calls for the last bucket, which has arrived and may not be loaded yet."""

    def send(self, gather: Gather, step: int) -> None:
        """Sends this step's weights to each server that lacks them.

        A server that is lost on the way is left out. Raises `RunError` if one is there and holds something else.
        """
        version = version_of_step(step)
        servers = [server for server in self._pool.having("live", "needs weights") if server.version != version]
        self._receiving = servers
        for server in servers:
            server.is_syncing = True
        try:
            self._call_each(_pause)
            for shares_groups in (True, False):
                self._receiving = [server for server in _still_there(servers) if server.version != version]
                if self._receiving:
                    self._send_once(gather, version, shares_groups)
        except ServerRefusal as refusal:
            raise RunError(f"The weight sync of step {step} failed: {refusal}") from None
        finally:
            self._resume(servers)
        self._pool.mark_live([server for server in servers if server.version == version])

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        for link in self._links:
            link.group.close()

    def _send_once(self, gather: Gather, version: str, shares_groups: bool) -> None:
        self._connect(shares_groups)
        dtypes = {server.dtype for server in self._receiving}
        if not dtypes:
            return
        # Engines that differ each get their own rounding of the exact weights.
        dtype = getattr(torch, dtypes.pop()) if len(dtypes) == 1 and not self._rounds_without_bias else torch.float32
        with (
            gather(dtype) as tensors,
            contextlib.closing(self._stream(self._as_served(tensors), version)) as passing,
        ):
            if all(server.has_extension for server in self._receiving):
                deque(passing, maxlen=0)
            else:
                self._reload(passing, version)
        for server, info in self._call_each(lambda server: server.call("/weight_info", get=True)).items():
            if info["weight_version"] != version:
                raise broken_sync(server, f"it holds version {info['weight_version']!r} and not {version!r}")
            server.version = version

    def _as_served(self, tensors: Tensors) -> Tensors:
        """Yields the tensors under vLLM's names. A server starts empty, so any vision tower is sent, trained or not."""
        of_text = ((name, tensor) for name, tensor in tensors if not name.startswith(VISION))
        tower = self._pool.required.tower
        if tower is None:
            yield from as_vllm_reads(of_text, self._config)
            return
        prefix = text_prefix(tower.processor.config.model_type)
        yield from ((re.sub(r"^model\.", prefix, name), tensor) for name, tensor in of_text)
        for name, tensor in tower.weights():
            yield f"model.{name.removeprefix(VISION)}", tensor

    def _resume(self, servers: list[Server]) -> None:
        self._receiving = servers
        with contextlib.suppress(ServerRefusal):  # Then it samples nothing, and is given up for that.
            self._call_each(lambda server: server.call("/resume"))
        for server in servers:
            server.is_syncing = False
            # A user's server that we have given up on may still be alive, and must not stay paused.
            if server not in self._receiving and server.host is None:
                calls: list[tuple[str, Any]] = (
                    [_RESET, ("/resume", None)] if server.has_extension else [("/resume", None)]
                )
                for route, body in calls:
                    with contextlib.suppress(ServerLost, ServerRefusal):
                        self._pool.run(server.call(route, body, seconds=5)).result()

    def _connect(self, shares_groups: bool) -> None:
        """Puts each server with our extension in a group. One that has the right members is kept from the last sync."""
        wanted = defaultdict(list)
        for server in self._receiving:
            if server.has_extension:
                is_alone = not shares_groups or server in self._unshareable
                wanted[server if is_alone else (server.node, server.dtype, server.has_gpu)].append(server)
        for servers in wanted.values():
            # A server without a version is a new process, which knows nothing of its old group.
            is_kept = all(server.version for server in servers) and any(link.servers == servers for link in self._links)
            if not is_kept:
                self._close_links_of(servers)
                self._form_group(servers)

    def _form_group(self, wanted: list[Server]) -> None:
        servers = list(self._wait_for({server: self._pool.run(server.call(*_RESET)) for server in wanted}))
        if not servers:
            return
        with self._handling_failure(servers):
            self._links.append(self._link_by_best_route(servers))
        has_failed = servers[0] not in self._receiving
        if has_failed and len(servers) > 1 and _still_there(servers) == servers:
            self._unshareable.update(servers)
            log.warning("The engines on %s cannot share a transfer, so each gets its own copy.", servers[0].node)

    def _link_by_best_route(self, servers: list[Server]) -> _Link:
        """Connects over NCCL where both ends have a GPU, and over gloo if they do not, or if NCCL fails."""
        first = servers[0]
        if self._device.type == "cpu" or not first.has_gpu or first.node in self._nodes_without_nccl:
            return self._link(servers, torch.device("cpu"))
        try:
            return self._link(servers, self._device)
        except RuntimeError as error:
            # Only an engine that is alone and well shows that the fault is NCCL's.
            if len(servers) > 1 or not _still_there(servers) or not self._pool.run(first.is_healthy()).result():
                raise
            log.warning(
                "NCCL cannot reach %s, so the engines on %s get their weights over gloo, which is slower: %s",
                first.name,
                first.node,
                error,
            )
        self._nodes_without_nccl.add(first.node)
        self._unshareable = {server for server in self._unshareable if server.node != first.node}
        return self._link(servers, torch.device("cpu"))

    def _link(self, servers: list[Server], device: torch.device) -> _Link:
        """Opens a transfer group with these servers. Raises `RuntimeError` unless all have joined."""
        seconds = servers[0].timeout
        size = 1 + sum(server.workers for server in servers)
        address = address_towards(servers[0].node)
        store = open_store(address, (address, 0), timedelta(seconds=seconds))
        meeting = {"address": store.host, "port": store.port, "size": size, "on_gpu": device.type == "cuda"}
        joining = {}
        first_rank = 1
        for server in servers:
            body = {"init_info": {**meeting, "first_rank": first_rank, "seconds": seconds}}
            joining[server] = self._pool.run(server.call("/init_weight_transfer_engine", body, seconds=3 * seconds))
            first_rank += server.workers
        try:
            group = TransferGroup(store, 0, size, device, seconds)
        finally:
            # An engine can try another group only once it has given this one up.
            errors = {server: call.exception() for server, call in joining.items()}
            for server, error in errors.items():
                if isinstance(error, ServerLost):
                    self._lose(server, error)
        if first_error := next(filter(None, errors.values()), None):
            group.close()
            raise RuntimeError(str(first_error)) if isinstance(first_error, ServerLost) else first_error
        return _Link(servers, group)

    def _stream(self, tensors: Tensors, version: str) -> Generator[tuple[str, Tensor], None, None]:
        """Sends to the servers with our extension. Passes the tensors on, so that one gathering serves both kinds."""
        call_each = functools.partial(self._call_each, has_extension=True)
        sums = {server.dtype: Checksums() for server in self._receiving if server.has_extension}
        call_each(lambda server: server.call("/start_weight_update"))
        try:
            # Each bucket is gathered while the engines load the one before it.
            for bucket in buckets(tensors):
                for dtype, of_dtype in sums.items():
                    cast = {name: self._cast(tensor, dtype) for name, tensor in bucket.items()}
                    of_dtype.add(cast.items())
                    self._wait_until_loaded()
                    self._send_bucket(cast, [link for link in self._intact_links() if link.servers[0].dtype == dtype])
                yield from bucket.items()
            self._wait_until_loaded()
        except BaseException:
            self._loading = {}
            call_each(lambda server: server.call(*_RESET))
            raise
        call_each(lambda server: server.call("/finish_weight_update", {"weight_version": version}))
        self._check({dtype: of_dtype.read() for dtype, of_dtype in sums.items()})

    def _cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if self._rounds_without_bias and dtype == "bfloat16":
            return rounded_without_bias(tensor)
        return tensor.to(getattr(torch, dtype))

    def _check(self, sent: dict[str, dict[str, int]]) -> None:
        """Raises `RunError` if a server's checksums differ from those in `sent`, which has them for each dtype."""
        for server, (held, received) in self._call_each(_checksums_of, has_extension=True).items():
            wrong = mismatches(sent[server.dtype], held, self._config, server.has_fp8_weights)
            if wrong := wrong or receipt_mismatches(sent[server.dtype], received):
                raise broken_sync(
                    server, f"the checksums of {len(wrong)} parameters differ from those sent, such as {wrong[0]}"
                )

    def _intact_links(self) -> list[_Link]:
        """Returns the groups of this pass that have all their members. The rest of any other leaves the pass."""
        self._receiving = _still_there(self._receiving)
        links = [link for link in self._links if set(link.servers) <= set(self._receiving)]
        linked = {server for link in links for server in link.servers}
        self._leave_pass([server for server in self._receiving if server.has_extension and server not in linked])
        return links

    def _send_bucket(self, bucket: dict[str, Tensor], links: list[_Link]) -> None:
        """Broadcasts the bucket, and waits for that. A broadcast beside the gathering could block it for good."""
        pieces = [tensor.flatten() for tensor in bucket.values()]
        flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        shapes = {name: list(tensor.shape) for name, tensor in bucket.items()}

        def load_on(server: Server) -> Future:
            body = {"update_info": {"shapes": shapes, "keeps_checksums": server.has_fp8_weights}}
            return self._pool.run(server.call("/update_weights", body, seconds=server.timeout * (1 + len(links))))

        self._loading = {link: {server: load_on(server) for server in link.servers} for link in links}
        # All start before any is waited for. Otherwise those behind a hung engine would run out of time with it.
        waits = {}
        for link in links:
            with self._handling_failure(link.servers):
                waits[link] = link.group.start_broadcast(flat.to(link.group.device))
        for link, wait in waits.items():
            with self._handling_failure(link.servers):
                wait()

    def _wait_until_loaded(self) -> None:
        loading, self._loading = self._loading, {}
        for link, calls in loading.items():
            self._wait_for(calls, group=link.servers)

    def _reload(self, tensors: Tensors, version: str) -> None:
        """Gives stock servers the weights through a folder. They read it themselves, so need it at the same path."""
        write_model(self._model_files, tensors, self._folder)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        self._call_each(
            lambda server: server.call("/collective_rpc", body, seconds=_RELOAD_SECONDS), has_extension=False
        )
        self._call_each(
            lambda server: server.call("/update_weight_version", {"new_version": version}), has_extension=False
        )

    def _call_each(self, call: Callable[[Server], Any], has_extension: bool | None = None) -> dict[Server, Any]:
        """Makes the call to every server of the pass, or of one kind, at once. Returns the answers that came."""
        self._receiving = _still_there(self._receiving)
        chosen = [server for server in self._receiving if has_extension in (None, server.has_extension)]
        return self._wait_for({server: self._pool.run(call(server)) for server in chosen})

    def _wait_for(self, calls: dict[Server, Future], group: list[Server] | None = None) -> dict[Server, Any]:
        """Returns the answers that came. Give the servers' `group` if one may fail through another's fault."""
        answers = {}
        for server, call in calls.items():
            try:
                with self._handling_failure(group or [server]):
                    answers[server] = call.result()
            except ServerLost as lost:
                self._lose(server, lost)
        return answers

    @contextlib.contextmanager
    def _handling_failure(self, servers: list[Server]) -> Iterator[None]:
        """Gives up a single server that fails within it, unless that one is well and has only refused.

        A failure among several shows no culprit, so it sends them all to the second pass.
        """
        try:
            yield
        except RuntimeError as error:  # A refusal, or torch.distributed's own error.
            if len(servers) > 1:
                log.debug("A transfer group has broken: %s", first_line(error))
                self._leave_pass(servers)
            elif isinstance(error, ServerRefusal) and self._pool.run(servers[0].is_healthy()).result():
                raise
            else:
                self._lose(servers[0], error)

    def _lose(self, server: Server, error: Exception) -> None:
        self._pool.give_up(server, f"during a weight sync, {first_line(error)}")
        self._leave_pass([server])

    def _leave_pass(self, servers: list[Server]) -> None:
        self._receiving = [server for server in self._receiving if server not in servers]
        self._close_links_of(servers)

    def _close_links_of(self, servers: list[Server]) -> None:
        for link in list(self._links):
            if set(link.servers) & set(servers):
                self._links.remove(link)
                link.group.close()


def _pause(server: Server) -> Any:
    """Pauses the server. Its running requests are kept, unless it has had no weights from this run yet."""
    return server.call(f"/pause?mode={'keep' if server.version else 'abort'}&clear_cache=true")


async def _checksums_of(server: Server) -> tuple[list[dict[str, int]], list[dict[str, int]]]:
    """Returns each worker's checksums of what it holds, and where it quantises, of what it received."""
    held = await server.call("/collective_rpc", {"method": "open_rl_checksums"})
    if not server.has_fp8_weights:
        return held["results"], []
    received = await server.call("/collective_rpc", {"method": "open_rl_received_checksums"})
    return held["results"], received["results"]


def _still_there(servers: list[Server]) -> list[Server]:
    return [server for server in servers if server.state in ("live", "needs weights")]


def buckets(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors in the groups that are sent together. A larger tensor than a bucket goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    yield bucket
