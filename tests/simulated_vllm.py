"""A server with vLLM's wire format and our extension's weight transfer, but no model."""

import asyncio
import math
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist
from aiohttp import web

from open_rl.engines.vllm.checksums import checksum
from open_rl.engines.vllm.process import EXTENSION
from open_rl.engines.vllm.transfer import BACKEND, TransferGroup
from open_rl.processes.event_loop import EventLoop


def reply_of(tokens, logprobs):
    """As vLLM 0.32 answers a request with `logprobs` 0."""
    chosen = [
        {"token_id": token, "logprob": logprob, "rank": 1} for token, logprob in zip(tokens, logprobs, strict=True)
    ]
    content = [{**each, "top_logprobs": [each]} for each in chosen]
    choice = {"index": 0, "logprobs": {"content": content}, "finish_reason": "length", "token_ids": tokens}
    return msgspec.json.encode({"choices": [{**choice, "weight_versions": None}]})


class SimulatedEngine:
    def __init__(self, answer=None, dtype="bfloat16", address="127.0.0.1", device="cpu"):
        """`answer` makes the reply to a request's body. Each loopback address counts as a node."""
        self.answer, self.dtype, self.device = answer, dtype, device
        self.version, self.checksums, self.calls = None, {}, []
        self.peers = []
        """The client's port for each request for a sample."""
        self.fault = None
        """Called with each route. It may wait, or end the server."""
        self.quantization = None
        """With one, it holds only its first tensor as that was sent."""
        self._group, self._incoming = None, {}
        self._loop = EventLoop("simulated engine")
        self.url = self._loop.run(self._listen(address)).result()

    async def _listen(self, address):
        self._running = asyncio.Event()
        self._running.set()
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, address, 0, backlog=4096).start()
        return f"http://{address}:{self._runner.addresses[0][1]}"

    @property
    def is_paused(self):
        return not self._running.is_set()

    async def die(self):
        """Drops every connection, as a killed process does."""
        self._group = None
        for site in self._runner.sites:
            await site.stop()
        for connection in self._runner.server.connections:
            connection.force_close()
        raise asyncio.CancelledError

    def close(self):
        self._loop.run(self._runner.cleanup()).result()
        self._loop.close()

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else None
        self.calls.append(request.path)
        self.connection = request.transport
        """That of the latest request."""
        if self.fault:
            await self.fault(request.path)
        if request.path == "/inference/v1/generate" and body:
            self.peers.append(request.transport.get_extra_info("peername")[1])
            await self._running.wait()
            return web.Response(body=self.answer(body), content_type="application/json")
        try:
            return web.json_response(await self._control(request.path, body))
        except RuntimeError as error:
            return web.json_response({"error": str(error)}, status=500)

    async def _control(self, route, body):
        match route:
            case "/version":
                return {"version": "0.32.0"}
            case "/server_info":
                return {"vllm_config": self._config()}
            case "/pause":
                self._running.clear()
            case "/resume":
                self._running.set()
            case "/init_weight_transfer_engine":
                await asyncio.to_thread(self._join, **body["init_info"])
            case "/start_weight_update":
                self._incoming = {}
            case "/update_weights":
                await asyncio.to_thread(self._receive, body["update_info"]["shapes"])
            case "/finish_weight_update":
                self.version, self.checksums = body["weight_version"], self._incoming
            case "/collective_rpc" if self.quantization and body["method"] == "open_rl_checksums":
                return {"results": [dict(list(self.checksums.items())[:1])]}
        return {"weight_version": self.version, "results": [self.checksums]}

    def _join(self, address, port, size, first_rank, on_gpu, seconds):
        if on_gpu:
            raise RuntimeError("NCCL error: the engine has no NCCL")
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=seconds))
        self._group = TransferGroup(store, first_rank, size, torch.device("cpu"), seconds)

    def _receive(self, shapes):
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = torch.empty(sum(sizes), dtype=getattr(torch, self.dtype))
        self._group.broadcast(flat)
        self._incoming |= {name: checksum(piece) for name, piece in zip(shapes, flat.split(sizes), strict=True)}

    def _config(self):
        sizes = {f"{kind}_parallel_size": 1 for kind in ("data", "pipeline", "tensor")}
        return {
            "model_config": {
                "model": "./simulated",
                "max_model_len": 2**20,
                "logprobs_mode": "processed_logprobs",
                "dtype": f"torch.{self.dtype}",
                "skip_tokenizer_init": True,
                "quantization": self.quantization,
            },
            "parallel_config": {**sizes, "worker_extension_cls": EXTENSION},
            "scheduler_config": {"policy": "priority"},
            "device_config": {"device": self.device},
            "weight_transfer_config": {"backend": BACKEND},
        }
