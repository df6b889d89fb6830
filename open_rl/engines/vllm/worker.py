"""Runs inside vLLM's workers: receives weights, and reports what the model then holds."""

from dataclasses import dataclass
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from open_rl.engines.vllm.checksums import Checksums, checksum, unquantised_parameters
from open_rl.engines.vllm.transfer import BACKEND, TransferGroup


@dataclass
class Meeting(WeightTransferInitInfo):
    """Where the trainer waits for an engine to join its transfer group."""

    address: str
    port: int
    size: int
    first_rank: int
    """The rank of this engine's first worker."""
    on_gpu: bool
    seconds: float


@dataclass
class Bucket(WeightTransferUpdateInfo):
    """The tensors of the next broadcast, by name."""

    shapes: dict[str, list[int]]
    keeps_checksums: bool = False
    """For an engine that quantises what it receives, after which no checksum could be foreseen."""


class Receiver(WeightTransferEngine):
    """An engine's end of the weight transfer."""

    init_info_cls = Meeting
    update_info_cls = Bucket
    group: TransferGroup | None = None
    received: Checksums

    def init_transfer_engine(self, meeting: Meeting) -> None:
        self.shutdown()
        store = dist.TCPStore(meeting.address, meeting.port, timeout=timedelta(seconds=meeting.seconds))
        device = self.device if meeting.on_gpu else torch.device("cpu")
        rank = meeting.first_rank + self.parallel_config.rank
        self.group = TransferGroup(store, rank, meeting.size, device, meeting.seconds)

    def start_weight_update(self) -> None:
        self.received = Checksums()
        if self.device.type == "cpu":
            # vLLM packs experts for its CPU kernel only when it makes that kernel, so it must make it again.
            for layer in self.model.modules():
                if isinstance(layer, RoutedExperts):
                    layer.quant_method.moe_kernel = None
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self.receive_weights(self.parse_update_info(update_info))
        except Exception:
            # Otherwise layers stay on the meta device, and the next request kills the engine.
            self.finish_weight_update()
            raise

    def receive_weights(self, bucket: Bucket) -> None:
        assert self.group is not None
        sizes = [prod(shape) for shape in bucket.shapes.values()]
        flat = torch.empty(sum(sizes), dtype=self.model_config.dtype, device=self.group.device)
        self.group.broadcast(flat)
        pieces = zip(bucket.shapes.items(), flat.to(self.device).split(sizes), strict=True)
        tensors = [(name, piece.view(shape)) for (name, shape), piece in pieces]
        if bucket.keeps_checksums:
            self.received.add(tensors)
        self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def shutdown(self) -> None:
        if self.group is not None:
            self.group.close()
            self.group = None


class Extension:
    """vLLM mixes this into its worker class, so its methods can be called through `/collective_rpc`."""

    def open_rl_reset(self: Any) -> None:
        """Ends an update that a killed trainer left open."""
        if self._weight_update_active:
            self.finish_weight_update()

    def open_rl_checksums(self: Any) -> dict[str, int]:
        dtype = self.model_config.dtype  # That in which all were sent. vLLM holds a few in float32.
        return Checksums((name, value.to(dtype)) for name, value in unquantised_parameters(self.get_model())).read()

    def open_rl_received_checksums(self: Any) -> dict[str, int]:
        return self.weight_transfer_engine.received.read()

    def open_rl_adapter_checksums(self: Any) -> dict[str, int]:
        """Returns the newest adapter's checksums. Matrices that match no layer are never applied, so left out."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapters = manager.list_adapters()
        sums = {}
        for name, weights in adapters[max(adapters)].loras.items():
            if name in manager.modules:
                for kind, held in (("A", weights.lora_a), ("B", weights.lora_b)):
                    parts = held if isinstance(held, list) else [held]  # A fused layer has one for each part.
                    sums[f"{name}.lora_{kind}.weight"] = sum(checksum(part) for part in parts if part is not None)
        return sums


WeightTransferEngineFactory.register_engine(BACKEND, Receiver)
