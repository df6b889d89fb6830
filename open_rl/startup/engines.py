"""Builds the engine that the settings ask for, and ends what it started."""

import os
from contextlib import ExitStack

import torch
from olmo_core.distributed.utils import get_rank

from open_rl.model.transformer import TreeTransformer
from open_rl.rollout.embedded import EmbeddedEngine
from open_rl.rollout.engine import Engine
from open_rl.rollout.vllm.engine import VLLMEngine
from open_rl.rollout.vllm.pool import ServerPool
from open_rl.rollout.vllm.process import EngineHost, EngineProcess, serve_arguments
from open_rl.rollout.vllm.server import Needs, Server
from open_rl.rollout.vllm.sync import WeightSender
from open_rl.run_folder import RunFolder
from open_rl.startup.placement import engine_places
from open_rl.startup.plan import Plan
from open_rl.startup.remote_engines import RemoteEngine, granting_access
from open_rl.support.halt import Halt


def build_engine(plan: Plan, model: TreeTransformer, folder: RunFolder, halt: Halt, stack: ExitStack) -> Engine:
    settings, config = plan.config.engine, plan.source.config
    if not settings.uses_vllm:
        return EmbeddedEngine(model, plan.source.tokenizer, plan.kv_cache_tokens, lambda: halt.cause is not None)
    if get_rank() > 0:
        return VLLMEngine(model, plan.source, halt, None, None)
    key = os.environ.get("VLLM_API_KEY")
    servers = [Server(url, url, None, key, settings.vllm_timeout) for url in settings.vllm_server_urls]
    servers = servers or _start_servers(plan, folder, stack)
    pool = ServerPool(servers, Needs(config, plan.context, plan.sampling.temperature), settings)
    # NCCL refuses two ranks on one GPU.
    sender = WeightSender(
        pool, config, folder.model_files, torch.device("cpu") if settings.single_gpu_mode else model.device
    )
    stack.callback(sender.close)
    stack.callback(pool.close)
    engine = VLLMEngine(model, plan.source, halt, pool, sender)
    engine.wait_until_up()
    return engine


def _start_servers(plan: Plan, folder: RunFolder, stack: ExitStack) -> list[Server]:
    config, servers = plan.config, []
    dtype, detokenize = str(config.model.model_dtype), bool(config.rollout.stop_strings)
    arguments = serve_arguments(config.engine, folder.model_files, dtype, plan.context, detokenize)
    places = engine_places(config, torch.cuda.device_count())
    token = stack.enter_context(granting_access(folder, arguments)) if any(place.node for place in places) else None
    for number, place in enumerate(places):
        log = folder.engine_log(number)
        host: EngineHost = RemoteEngine(number, log) if place.node else EngineProcess(arguments, log, place.devices)
        stack.callback(host.stop)
        servers.append(Server(f"engine {number}", host.start(), host, token, config.engine.vllm_timeout))
    return servers
