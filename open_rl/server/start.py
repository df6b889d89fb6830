"""Builds the server's parts on every learner, and runs them until a signal comes."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch
import uvicorn
from olmo_core.distributed.utils import get_rank

from open_rl.config import Config
from open_rl.devices.device import default_device, default_dtype_name, has_gpu, reusing_memory
from open_rl.engines.embedded.decoder import Decoder
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.engines.vllm.lora_engine import AdapterSender
from open_rl.errors import InputError
from open_rl.learner.parallelism import Parallelism
from open_rl.model.families import kv_bytes_per_token
from open_rl.model.lora import Adapter, AdapterSpec
from open_rl.model.model_files import write_model_files
from open_rl.model.names import HEAD
from open_rl.model.source import ModelSource, open_model, open_relative
from open_rl.model.weights import load_model
from open_rl.processes.halt import Halt
from open_rl.processes.launcher import is_first_rank
from open_rl.processes.ranks import from_first_rank
from open_rl.run.engines import VLLMNeeds, start_vllm
from open_rl.run.model_limits import check_lora_on_vllm, check_models, tell_what_lora_leaves_out
from open_rl.run.startup import starting
from open_rl.server.cancellations import Cancellations
from open_rl.server.checkpoints import Checkpoints
from open_rl.server.messages import Limits
from open_rl.server.models import Base, Models
from open_rl.server.routes import build_app
from open_rl.server.samplers import Samplers
from open_rl.server.service import Service
from open_rl.server.settings import KEY_VARIABLE, ServerOptions
from open_rl.server.worker import Worker, follow
from open_rl.stored.folder import RunFolder, locked
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_ROW_TOKENS = {"cpu": 1024, "cuda": 8192}
_ADAPTERS_IN_A_BATCH = 4


def serve(config: Config, options: ServerOptions) -> None:
    folder = RunFolder(config.run.folder)
    is_leader = is_first_rank()
    with starting(config) as (config, halt, server_log, stack):
        config = config.with_values(model_dtype=config.model.model_dtype or default_dtype_name(has_gpu()))
        sources = _open_sources(config)
        listeners: list[socket.socket] = []
        from_first_rank(lambda: listeners.append(_claim(folder, options, stack)))
        if is_leader:
            server_log.write_to(folder.path / "serve.log")

        cancellations = Cancellations()
        models = _build_models(config, options, sources, folder, cancellations, halt, stack)
        models.send_base_to_engines()
        halt.has_state_to_save = True  # From here on, a signal lets the job in hand finish.
        stack.enter_context(reusing_memory())
        if not is_leader:
            follow(models)
            return
        worker = Worker(models)
        adapters = _send_adapters(models, folder, stack)
        samplers = Samplers(worker, options.max_samplers, adapters, cancellations)
        service = Service(worker, samplers, Checkpoints(folder.path, sources[0]), options)
        with _answering(service, listeners[0]):
            host = f"[{options.host}]" if ":" in options.host else options.host
            log.info("Serving %s at http://%s:%d", sources[0].name, host, listeners[0].getsockname()[1])
            worker.lead(halt)
        assert halt.cause is not None
        raise halt.cause


def _open_sources(config: Config) -> list[ModelSource]:
    sources = [open_model(config.model)]
    if teacher := config.algorithm.teacher_name_or_path:
        sources.append(open_relative(teacher, "teacher_name_or_path", sources[0], config.model))
    for source in sources:
        if source.adapter:
            raise InputError(
                f"{source.adapter.folder} is an adapter, and the server needs a whole model. Merge it first."
            )
    check_models(config, sources)
    check_lora_on_vllm(config, sources[0], has_gpu())
    tell_what_lora_leaves_out(sources[0])
    return sources


def _claim(folder: RunFolder, options: ServerOptions, stack: ExitStack) -> socket.socket:
    """Takes the folder and the port, before the weights are loaded."""
    stack.enter_context(locked(folder.path, "output_dir"))
    if folder.record.exists():
        raise InputError(f"{folder.path} holds a run of `open-rl train`. Choose another output_dir.")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return stack.enter_context(socket.create_server((options.host, options.port), family=family))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host}:{options.port} ({error}). Change --host or --port."
        ) from None


def _build_models(
    config: Config,
    options: ServerOptions,
    sources: list[ModelSource],
    folder: RunFolder,
    cancellations: Cancellations,
    halt: Halt,
    stack: ExitStack,
) -> Models:
    device = default_device()
    dtype = getattr(torch, str(config.model.model_dtype))
    parallelism = Parallelism.build(config.learner)
    settings = config.engine
    sampler_dtype = getattr(torch, settings.compute_dtype(config.model.model_dtype))
    bases = []
    for source, aliases in zip(sources, (options.served_model_name, options.served_teacher_name), strict=False):
        with Activity(f"Loading {source.name}", None):
            model = load_model(source, device, dtype, parallelism.apply, as_base=True)
        if has_gpu() and settings.kv_cache_gib is None:
            cache_tokens = None  # The cache's size then follows the free memory.
        else:
            cache_tokens = settings.kv_cache_bytes // kv_bytes_per_token(source.config, sampler_dtype)
        decoder = Decoder(
            model,
            source.tokenizer,
            cache_tokens,
            lambda: halt.cause is not None,
            settings.cuda_graphs,
            cancelled=cancellations.tickets,
            dtype=sampler_dtype,
        )
        context = min(options.max_sequence_length, source.config.max_position_embeddings)
        limits = Limits(source.config.vocab_size, context)
        bases.append(Base([source.name, *aliases], source, model, decoder, limits))
    engine = _start_vllm(config, options, bases[0], folder, halt, stack) if settings.uses_vllm else None
    row_tokens = (config.learner.pack_length or _ROW_TOKENS[device.type]) * config.learner.per_device_train_batch_size
    return Models(bases, row_tokens, parallelism.dp_group, engine)


def _start_vllm(
    config: Config, options: ServerOptions, base: Base, folder: RunFolder, halt: Halt, stack: ExitStack
) -> VLLMEngine:
    if get_rank() == 0:
        write_model_files(base.source, folder.model_files)
    needs = VLLMNeeds(
        context=base.limits.context,
        temperature=0.5,  # Clients choose their own, and any value but 1 asks vLLM to be ready for that.
        stops_at_text=True,
        lora_rank=options.max_lora_rank,
        adapters_at_once=_ADAPTERS_IN_A_BATCH,
    )
    return start_vllm(config, base.source, needs, folder, base.model.device, halt, stack)


def _send_adapters(models: Models, folder: RunFolder, stack: ExitStack) -> AdapterSender | None:
    if models.engine is None or (pool := models.engine.pool) is None:
        return None
    adapters = stack.enter_context(closing(AdapterSender(pool, folder.path)))
    # On a CPU, vLLM applies another adapter's output layer to a request without one. So the base gets one of zeros.
    pool.adapter = adapters.serve(Adapter.new(AdapterSpec(1, 1.0, (HEAD,)), models.bases[0].model, seed=0))
    return adapters


@contextlib.contextmanager
def _answering(service: Service, listener: socket.socket) -> Iterator[None]:
    """Answers HTTP in a thread, so that heartbeats and polls go on while the main thread computes."""
    app = build_app(service, os.environ.get(KEY_VARIABLE) or None)
    settings = uvicorn.Config(app, log_config=None, log_level="error", access_log=False, timeout_keep_alive=120)
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        thread.join(5)
