"""Starts the `vllm` engine: its servers, or those that the user runs, and what talks to them."""

import os
from contextlib import ExitStack

import torch
from olmo_core.distributed.utils import get_local_rank, get_rank
from transformers import PreTrainedTokenizerBase

from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.engines.vllm.placement import Place, engine_places
from open_rl.engines.vllm.pool import ServerPool
from open_rl.engines.vllm.process import EngineHost, EngineProcess
from open_rl.engines.vllm.remote import RemoteEngine, granting_access, hosting_engines
from open_rl.engines.vllm.server import Requirements, Server
from open_rl.engines.vllm.sync import WeightSender
from open_rl.processes.halt import Halt
from open_rl.processes.launcher import node_number
from open_rl.stored.folder import RunFolder


def start_engine(
    settings: EngineSettings,
    learners_by_node: list[int],
    arguments: list[str],
    required: Requirements,
    tokenizer: PreTrainedTokenizerBase,
    folder: RunFolder,
    device: torch.device,
    halt: Halt,
    stack: ExitStack,
) -> VLLMEngine:
    """Returns this rank's engine. `arguments` are those of `vllm serve`, unless the user runs the servers."""
    places = engine_places(settings, learners_by_node, torch.cuda.device_count())
    if get_rank() > 0:
        if node_number() > 0 and get_local_rank() == 0:
            leader = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            stack.enter_context(hosting_engines(places, folder, node_number(), *leader))
        return VLLMEngine(halt)
    if settings.vllm_server_urls:
        servers = running_servers(settings)
    else:
        servers = start_servers(settings, arguments, places, folder, stack)
    return connect(servers, required, settings, tokenizer, folder, device, halt, stack)


def running_servers(settings: EngineSettings) -> list[Server]:
    key = os.environ.get("VLLM_API_KEY")
    return [Server(url, url, None, key, settings.vllm_timeout) for url in settings.vllm_server_urls]


def start_servers(
    settings: EngineSettings, arguments: list[str], places: list[Place], folder: RunFolder, stack: ExitStack
) -> list[Server]:
    """Starts `vllm serve` with these arguments in each place. They end when `stack` closes."""
    has_other_nodes = any(place.node for place in places)
    token = stack.enter_context(granting_access(folder, arguments)) if has_other_nodes else None
    servers = []
    for number, place in enumerate(places):
        log = folder.engine_log(number)
        host: EngineHost = RemoteEngine(number, log) if place.node else EngineProcess(arguments, log, place.devices)
        stack.callback(host.stop)
        servers.append(Server(f"engine {number}", host.start(), host, token, settings.vllm_timeout))
    return servers


def connect(
    servers: list[Server],
    required: Requirements,
    settings: EngineSettings,
    tokenizer: PreTrainedTokenizerBase,
    folder: RunFolder,
    device: torch.device,
    halt: Halt,
    stack: ExitStack,
) -> VLLMEngine:
    """Returns once every server is up. They sample nothing until they have been given weights."""
    pool = ServerPool(servers, required, settings, tokenizer)
    # NCCL refuses two ranks on one GPU.
    sending_from = torch.device("cpu") if settings.single_gpu_mode else device
    sender = WeightSender(pool, required.model, folder.model_files, sending_from, required.rounds_without_bias)
    stack.callback(sender.close)
    stack.callback(pool.close)
    engine = VLLMEngine(halt, pool, sender)
    engine.wait_until_up()
    return engine
