"""A worker with which vLLM serves adapters on a mixture of experts on a CPU.

With LoRA on, vLLM chooses its Triton kernel for the experts, which needs a GPU. That choice alone is undone here. Which
layers are wrapped, and how weights and adapters are loaded, stay as they are on a GPU.
"""

from vllm.model_executor.layers.fused_moe import layer
from vllm.v1.worker.cpu_worker import CPUWorker

_config = layer.FusedMoEConfig
layer.FusedMoEConfig = lambda **fields: _config(**{**fields, "is_lora_enabled": False})


class Worker(CPUWorker):
    pass
