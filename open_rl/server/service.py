"""What each of Tinker's requests does. These coroutines run on the server's event loop."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from open_rl.errors import InputError
from open_rl.model.lora import AdapterSpec, choose_targets
from open_rl.model.names import HEAD, linear_layers
from open_rl.server import messages
from open_rl.server.checkpoints import SAMPLER, STATE, Address, Checkpoints
from open_rl.server.losses import STABLE_REINFORCE
from open_rl.server.models import Models, flat_adam_state
from open_rl.server.samplers import Samplers
from open_rl.server.sessions import NotFound, Reply, Session, Turns, session_id_of
from open_rl.server.settings import MAX_SESSIONS, ServerOptions
from open_rl.server.worker import Worker

log = logging.getLogger(__name__)

_ALPHA = 32.0  # LoRA's alpha, which clients do not send.
_SWEEP_SECONDS = 30


@dataclass
class TrainedModel:
    """What a `TrainingClient` trains."""

    id: str
    base_model: str
    lora: dict[str, Any]
    """`lora_rank`, `train_attn`, `train_mlp` and `train_unembed`."""
    user_metadata: dict[str, Any] | None
    turns: Turns = field(default_factory=Turns)
    has_been_warned: bool = False

    @property
    def description(self) -> dict[str, Any]:
        return {"base_model": self.base_model, "lora": self.lora, "user_metadata": self.user_metadata}


class Service:
    """The clients' sessions, models, samplers and checkpoints."""

    def __init__(self, worker: Worker, samplers: Samplers, checkpoints: Checkpoints, options: ServerOptions) -> None:
        self.worker = worker
        self.bases = worker.models.bases
        self.samplers = samplers
        self.checkpoints = checkpoints
        self.sessions: dict[str, Session] = {}
        self.trained: dict[str, TrainedModel] = {}
        self._options = options

    def open_session(self) -> Session:
        if len(self.sessions) >= MAX_SESSIONS:
            raise InputError(f"The server has {MAX_SESSIONS} sessions, which is its limit. Close some clients.")
        session = Session()
        self.sessions[session.id] = session
        return session

    def session_of(self, any_id: str) -> Session:
        """Returns the session of an id, which is its own or that of anything in it, and notes that it is alive."""
        if (session := self.sessions.get(session_id_of(any_id))) is None:
            raise NotFound(
                f"There is no session for {any_id!r:.100}: it was closed, or silent for session_timeout, or the server "
                "has restarted. Make a new ServiceClient, and load a checkpoint."
            )
        session.last_seen = time.monotonic()
        return session

    def model(self, model_id: str) -> TrainedModel:
        self.session_of(model_id)
        if model_id not in self.trained:
            raise NotFound(f"There is no model {model_id!r:.100}. Create it first.")
        return self.trained[model_id]

    async def end_session(self, session_id: str) -> None:
        if (session := self.sessions.pop(session_id, None)) is None:
            return
        for request_id in session.requests:
            session.cancel(request_id)
        models = [name for name in self.trained if name.startswith(session_id)]
        for name in models:
            del self.trained[name]
        await self.worker.call(Models.drop, models)
        await self.samplers.free_session(session_id)

    async def sweep(self) -> None:
        """Frees what has outlived its use, for as long as the server runs."""
        timeout = self._options.session_timeout
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, timeout / 4))
            silent = [name for name, each in self.sessions.items() if time.monotonic() > each.last_seen + timeout]
            for session in self.sessions.values():
                session.forget_fetched()
            for name in silent:
                log.warning("Session %s has been silent for %g s, so its models and samplers are freed.", name, timeout)
                await self.end_session(name)
            try:
                await self.worker.run(self.checkpoints.delete_expired)
            except (InputError, OSError, KeyError) as error:
                log.warning("Expired checkpoints cannot be deleted: %r", error)

    def base_named(self, name: str) -> int:
        for number, base in enumerate(self.bases):
            if name in base.names or (base.source.is_local and Path(name) == Path(base.source.as_base.name_or_path)):
                return number
        names = ", ".join(name for base in self.bases for name in base.names)
        raise InputError(f"The model {name!r:.200} is not served. Use one of {names}, or see served_model_name.")

    async def create_model(self, model_id: str, request: types.CreateModelRequest) -> Reply:
        if (lora := request.lora_config) is None:
            raise InputError("Training all weights is not supported by the server. Give a lora_config.")
        messages.check_optimizer(request.optimizer_config)
        wanted = [name for name in linear_layers(self.bases[0].model) if _is_wanted(name, lora)]
        if not wanted:
            raise InputError("train_attn, train_mlp and train_unembed leave no layer of this model to train.")
        spec = AdapterSpec(lora.rank, _ALPHA, choose_targets(self.bases[0].model, wanted))
        seed = secrets.randbits(64) if lora.seed is None else lora.seed
        shape = {"lora_rank": lora.rank, **lora.model_dump(exclude={"rank", "seed"})}
        await self._add(
            TrainedModel(model_id, request.base_model, shape, request.user_metadata), Models.create, spec, seed
        )
        return {"model_id": model_id, "type": "create_model"}

    async def load_weights(self, model_id: str, request: types.LoadWeightsRequest) -> Reply:
        messages.check_optimizer(request.optimizer_config)
        address = Address.parse(request.path)
        saved = self.checkpoints.record(address)["model"]
        adapter = await self.worker.run(lambda: self.checkpoints.load(address))
        state = None
        if request.optimizer:
            state = await self.worker.run(lambda: self.checkpoints.load_adam_state(address, adapter))
        model = TrainedModel(
            model_id, request.base_model or self._served_base_name(saved), saved["lora"], request.user_metadata
        )
        await self._add(model, Models.restore, adapter, state)
        return {"path": request.path, "model_id": model_id, "type": "load_weights"}

    def _served_base_name(self, saved: Mapping[str, Any]) -> str:
        """Returns a checkpoint's name for its base model if that name is served now, and otherwise the main one."""
        names = self.bases[0].names
        return saved["base_model"] if saved["base_model"] in names else names[0]

    async def _add(self, model: TrainedModel, build: Any, *arguments: Any) -> None:
        """Registers a model, and has every rank build it with `build`, a method of `Models`."""
        if self.base_named(model.base_model) != 0:
            raise InputError(
                f"{model.base_model} is the teacher, and can only be sampled. Train {self.bases[0].names[0]}."
            )
        if model.id in self.trained:
            raise InputError(f"The model {model.id} exists already.")
        self._check_rank(model.lora["lora_rank"])
        if len(self.trained) >= self._options.max_models:
            raise InputError(
                f"The server trains {len(self.trained)} models, which is its max_models. Raise that, or close a "
                "ServiceClient, which frees all of its models."
            )
        self.trained[model.id] = model
        try:
            await self.worker.call(build, model.id, *arguments)
        except Exception:
            self.trained.pop(model.id, None)
            raise

    def _check_rank(self, rank: int) -> None:
        if not 1 <= rank <= self._options.max_lora_rank:
            raise InputError(f"The rank must be from 1 to max_lora_rank, {self._options.max_lora_rank}, but is {rank}.")

    async def forward_backward(self, model: TrainedModel, request: proto.ForwardBackwardRequest) -> Reply:
        call = await asyncio.to_thread(messages.read_training_call, request, self.bases[0].limits)
        if call.loss.name == STABLE_REINFORCE and not model.has_been_warned:
            model.has_been_warned = True
            log.warning(
                "%s trains with %s, of which this server has only an approximation: REINFORCE with a KL term to the "
                "sampler. Tinker's formula is unpublished. On stale samples, prefer ppo or cispo.",
                model.id,
                STABLE_REINFORCE,
            )
        if request.forward_only:
            logprobs = await self.worker.call(Models.forward, model.id, data=call.data)
            loss = call.loss.total(call.data, logprobs)
        else:
            logprobs, loss = await self.worker.call(Models.forward_backward, model.id, call.loss, data=call.data)
        return messages.training_reply(call, logprobs, loss)

    async def optim_step(self, model: TrainedModel, request: types.OptimStepRequest) -> Reply:
        result = await self.worker.call(Models.optim_step, model.id, messages.read_adam(request))
        if result.is_skipped:
            raise InputError("The sum of the gradients is not finite, so it was dropped and no weight has changed.")
        return {"metrics": {"grad_norm": result.gradient_norm}}

    async def save_weights(self, model: TrainedModel, request: types.SaveWeightsRequest) -> Reply:
        address = Address(model.id, STATE, f"request{request.seq_id}" if request.path is None else request.path)
        await self._save(model, address, request, request.overwrite)
        return {"path": str(address), "type": "save_weights"}

    async def save_weights_for_sampler(self, model: TrainedModel, request: types.SaveWeightsForSamplerRequest) -> Reply:
        if request.kind != "snapshot":
            raise InputError(f"Samplers of kind {request.kind} are not supported. Take a snapshot for each step.")
        if request.path is not None:
            address = Address(model.id, SAMPLER, request.path)
            await self._save(model, address, request, overwrite=False)
            return {"path": str(address), "type": "save_weights_for_sampler"}
        sampler_id = f"{model.id}:snapshot:{request.seq_id}"
        await self.samplers.add(sampler_id, model.id, model.base_model)
        return {"sampling_session_id": sampler_id, "type": "save_weights_for_sampler"}

    async def _save(self, model: TrainedModel, address: Address, request: Any, overwrite: bool) -> None:
        def save() -> None:
            learner = self.worker.models.learners[model.id]
            assert learner.adapter is not None
            state = flat_adam_state(learner) if address.kind == STATE else None
            self.checkpoints.save(
                address,
                learner.adapter,
                adam_state=state,
                model=model.description,
                user_metadata=request.user_metadata,
                ttl_seconds=request.ttl_seconds,
                overwrite=overwrite,
            )

        await self.worker.run(save)

    async def create_sampler(self, request: types.CreateSamplingSessionRequest) -> str:
        sampler_id = f"{self.session_of(request.session_id).id}:sample:{request.sampling_session_seq_id}"
        if request.model_path is None:
            self.samplers.add_base(sampler_id, self.base_named(str(request.base_model)), str(request.base_model))
            return sampler_id
        if request.base_model is not None and self.base_named(request.base_model) != 0:
            raise InputError(f"Checkpoints are adapters of {self.bases[0].names[0]}, and not of {request.base_model}.")
        address = Address.parse(request.model_path)
        name = request.base_model or self._served_base_name(self.checkpoints.record(address))
        adapter = await self.worker.run(lambda: self.checkpoints.load(address))
        self._check_rank(adapter.spec.rank)
        await self.samplers.add(sampler_id, adapter, name, request.model_path)
        return sampler_id


def _is_wanted(layer: str, lora: types.LoraConfig) -> bool:
    if layer == HEAD:
        return lora.train_unembed
    return lora.train_mlp if ".mlp." in layer else lora.train_attn
