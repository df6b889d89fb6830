"""Tinker's HTTP routes. A request that computes is answered with an id, whose reply `retrieve_future` gives."""

import asyncio
import contextlib
import hmac
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.message import DecodeError
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from open_rl.errors import InputError, RunError
from open_rl.processes.network import is_loopback
from open_rl.server.checkpoints import Address
from open_rl.server.messages import parse
from open_rl.server.service import Service, TrainedModel
from open_rl.server.sessions import Busy, NotFound, Reply
from open_rl.server.settings import KEY_VARIABLE, MAX_REQUEST_BYTES, MAX_SAMPLES

_POLL_SECONDS = 30  # The SDK gives up on a poll after 45.
_SMALL_REQUEST_BYTES = 2**16
_CLIENT_CONFIG = {
    # A call of up to this size arrives whole, so it shares all its prefixes, and one bad datum fails all of it.
    "fwdbwd_max_chunk_len": 2**20,
    "fwdbwd_max_chunk_bytes_count": MAX_REQUEST_BYTES // 2,
    "parallel_fwdbwd_chunks": False,
    # Each waiting sample holds a connection, and a process may have as few as 1,024 open files.
    "sample_max_concurrent_requests": 512,
    "sample_enable_stuck_detection": False,
}


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES} bytes. Split it into several calls.")
    return bytes(body)


async def _json(body: Annotated[bytes, Depends(_body)]) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError("The request must be a JSON object.")
    return content


async def _service(request: Request) -> Service:
    return request.app.state.service


Json = Annotated[dict[str, Any], Depends(_json)]
Served = Annotated[Service, Depends(_service)]
api = APIRouter(prefix="/api/v1")


def build_app(service: Service, key: str | None) -> FastAPI:
    @contextlib.asynccontextmanager
    async def sweeping(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(service.sweep())
        yield
        task.cancel()

    async def authorise(request: Request) -> None:
        if key is None:
            # A web page could otherwise reach the server through the browser of whoever runs it.
            if "origin" in request.headers or not is_loopback(request.url.hostname or ""):
                raise HTTPException(
                    403, f"Without {KEY_VARIABLE}, only programs that call a loopback address are served."
                )
        elif not hmac.compare_digest(request.headers.get("x-api-key", "").encode(), key.encode()):
            raise HTTPException(401, f"The key is missing or wrong. Set {KEY_VARIABLE} as it is set for the server.")

    app = FastAPI(lifespan=sweeping, openapi_url=None)
    app.state.service = service
    app.get("/api/v1/healthz")(lambda: {"status": "ok"})
    app.include_router(api, dependencies=[Depends(authorise)])
    # The SDK repeats a request for minutes after a status of 500, so a failure that has its reason gets another.
    for kind, status in ((NotFound, 404), (InputError, 400), (RunError, 424), (Busy, 429)):
        app.exception_handler(kind)(lambda _, error, status=status: JSONResponse({"detail": str(error)}, status))
    return app


@api.api_route("/client/config", methods=["GET", "POST"])
async def client_config() -> dict[str, Any]:
    return _CLIENT_CONFIG


@api.post("/telemetry")
async def telemetry() -> dict[str, Any]:
    """Accepts the SDK's telemetry, and drops it unread."""
    return {"status": "accepted"}


@api.get("/get_server_capabilities")
async def capabilities(service: Served) -> dict[str, Any]:
    models = [
        {"model_name": name, "max_context_length": base.limits.context, "trainable": number == 0, "sampleable": True}
        for number, base in enumerate(service.bases)
        for name in base.names
    ]
    return {"supported_models": models}


@api.post("/create_session")
async def create_session(service: Served) -> dict[str, Any]:
    return {"type": "create_session", "session_id": service.open_session().id}


@api.post("/session_heartbeat")
async def heartbeat(service: Served, body: Json) -> dict[str, Any]:
    try:
        service.session_of(str(body.get("session_id")))
    except NotFound as error:
        raise HTTPException(410, str(error)) from None  # This ends the SDK's heartbeat.
    return {"type": "session_heartbeat"}


@api.post("/sessions/{session_id}/finish")
async def finish(service: Served, session_id: str) -> dict[str, Any]:
    await service.end_session(session_id)
    return {}


@api.post("/retrieve_future")
async def retrieve_future(service: Served, body: Json) -> Response:
    request_id = str(body.get("request_id"))
    reply = await service.session_of(request_id).reply_to(request_id, _POLL_SECONDS)
    if reply is None:
        return JSONResponse({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
    return Response(reply, media_type="application/x-protobuf") if isinstance(reply, bytes) else JSONResponse(reply)


@api.post("/cancel_future")
async def cancel_future(service: Served, body: Json) -> dict[str, Any]:
    request_id = str(body.get("request_id"))
    if ":asample:" not in request_id:
        raise InputError("Only samples can be cancelled: a model's later requests build on its earlier ones.")
    service.session_of(request_id).cancel(request_id)
    return {}


def _submit_new_model(service: Service, request: Any, make: Callable[[str, Any], Awaitable[Reply]]) -> dict[str, Any]:
    session = service.session_of(request.session_id)
    if not 0 <= request.model_seq_id < 10**18:
        raise InputError("model_seq_id must count from 0.")
    model_id = f"{session.id}:train:{request.model_seq_id}"
    session.submit(f"{model_id}:0", _SMALL_REQUEST_BYTES, lambda: make(model_id, request))
    return {"request_id": f"{model_id}:0", "model_id": model_id}


@api.post("/create_model")
async def create_model(service: Served, body: Json) -> dict[str, Any]:
    return _submit_new_model(service, parse(types.CreateModelRequest, body), service.create_model)


@api.post("/load_weights")
async def load_weights(service: Served, body: Json) -> dict[str, Any]:
    return _submit_new_model(service, parse(types.LoadWeightsRequest, body), service.load_weights)


@api.post("/get_info")
async def get_info(service: Served, body: Json) -> dict[str, Any]:
    model = service.model(str(body.get("model_id")))
    source = service.bases[0].source
    is_on_the_hub = not source.is_local and source.tokenizer_folder == source.folder
    tokenizer = source.name if is_on_the_hub else str(source.tokenizer_folder.resolve())
    return {
        "model_id": model.id,
        "model_name": model.base_model,
        "model_data": {"arch": source.config.model_type, "model_name": model.base_model, "tokenizer_id": tokenizer},
        "is_lora": True,
        "lora_rank": model.lora["lora_rank"],
    }


def _submit_in_order(
    service: Service, model_id: Any, number: Any, work: Callable[[TrainedModel], Awaitable[Reply]], size: int = 0
) -> dict[str, Any]:
    """Queues a model's request behind its earlier ones.

    `work` also parses the request, so a wrong one fails as a future, and leaves no gap in the numbers.
    """
    model = service.model(str(model_id))
    if not isinstance(number, int) or number < 1:
        raise InputError("seq_id must count a model's requests from 1.")

    async def when_due() -> Reply:
        async with model.turns.taking(number):
            return await work(model)

    request_id = f"{model.id}:{number}"
    service.session_of(model.id).submit(request_id, max(size, _SMALL_REQUEST_BYTES), when_due)
    return {"request_id": request_id, "model_id": model.id}


def _submit_json_in_order(
    service: Service, body: Json, kind: type, work: Callable[[TrainedModel, Any], Awaitable[Reply]]
) -> dict[str, Any]:
    async def parse_and_work(model: TrainedModel) -> Reply:
        return await work(model, parse(kind, body))

    return _submit_in_order(service, body.get("model_id"), body.get("seq_id"), parse_and_work)


@api.post("/forward_backward")
async def forward_backward(service: Served, body: Annotated[bytes, Depends(_body)]) -> dict[str, Any]:
    try:
        request = proto.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The request is no protobuf message. Use the SDK's version that the server has.") from None
    return _submit_in_order(
        service, request.model_id, request.seq_id, lambda model: service.forward_backward(model, request), len(body)
    )


@api.post("/optim_step")
async def optim_step(service: Served, body: Json) -> dict[str, Any]:
    return _submit_json_in_order(service, body, types.OptimStepRequest, service.optim_step)


@api.post("/save_weights")
async def save_weights(service: Served, body: Json) -> dict[str, Any]:
    return _submit_json_in_order(service, body, types.SaveWeightsRequest, service.save_weights)


@api.post("/save_weights_for_sampler")
async def save_weights_for_sampler(service: Served, body: Json) -> dict[str, Any]:
    return _submit_json_in_order(service, body, types.SaveWeightsForSamplerRequest, service.save_weights_for_sampler)


@api.post("/save_weights_external")
async def save_weights_external(service: Served, body: Json) -> dict[str, Any]:
    async def refuse(_: TrainedModel) -> Reply:
        raise InputError("save_weights_external is not supported. Every checkpoint in output_dir is a PEFT adapter.")

    return _submit_in_order(service, body.get("model_id"), body.get("seq_id"), refuse)


@api.post("/create_sampling_session")
async def create_sampling_session(service: Served, body: Json) -> dict[str, Any]:
    sampler_id = await service.create_sampler(parse(types.CreateSamplingSessionRequest, body))
    return {"type": "create_sampling_session", "sampling_session_id": sampler_id}


@api.get("/samplers/{sampler_id}")
async def get_sampler(service: Served, sampler_id: str) -> dict[str, Any]:
    sampler = service.samplers[sampler_id]
    return {"sampler_id": sampler_id, "base_model": sampler.base_model, "model_path": sampler.model_path}


@api.post("/asample")
async def asample(service: Served, body: Json) -> dict[str, Any]:
    request = parse(types.SampleRequest, body)
    if request.sampling_session_id is None or request.seq_id is None:
        raise InputError("A sample needs a sampling_session_id and a seq_id. Call create_sampling_session first.")
    sampler_id = request.sampling_session_id
    request_id = f"{sampler_id}:asample:{request.seq_id}"
    count = min(request.num_samples, MAX_SAMPLES)
    context = service.bases[0].limits.context
    tokens = min(request.sampling_params.max_tokens or context, context)
    size = max(_SMALL_REQUEST_BYTES, 8 * count * tokens)  # A token's id and its log-prob take 4 bytes each.
    service.session_of(sampler_id).submit(request_id, size, lambda: service.samplers.sample(sampler_id, request))
    return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{number}" for number in range(count)]}


@api.post("/weights_info")
async def weights_info(service: Served, body: Json) -> dict[str, Any]:
    model = service.checkpoints.record(Address.parse(str(body.get("tinker_path"))))["model"]
    return {"base_model": model["base_model"], "is_lora": True, **model["lora"]}


@api.get("/training_runs/{model_id}")
async def training_run(service: Served, model_id: str) -> dict[str, Any]:
    records = service.checkpoints.records(model_id)
    is_live = model_id in service.trained
    if not is_live and not records:
        raise NotFound(f"There is no model {model_id!r:.100}, and no checkpoint of it.")
    model = service.trained[model_id].description if is_live else records[-1]["model"]
    newest = {record["checkpoint_type"]: record for record in records}
    return {
        "training_run_id": model_id,
        "base_model": model["base_model"],
        "model_owner": "local",
        "is_lora": True,
        "lora_rank": model["lora"]["lora_rank"],
        "user_metadata": model["user_metadata"],
        "last_request_time": datetime.now(UTC).isoformat() if is_live else records[-1]["time"],
        "last_checkpoint": newest.get("training"),
        "last_sampler_checkpoint": newest.get("sampler"),
    }


@api.get("/training_runs/{model_id}/checkpoints")
async def list_checkpoints(service: Served, model_id: str) -> dict[str, Any]:
    return {"checkpoints": service.checkpoints.records(model_id)}


@api.get("/checkpoints")
async def list_all_checkpoints(service: Served, limit: int = 100, offset: int = 0) -> dict[str, Any]:
    records = service.checkpoints.records()[::-1]
    return {
        "checkpoints": records[offset:][:limit],
        "cursor": {"offset": offset, "limit": limit, "total_count": len(records)},
    }


@api.delete("/training_runs/{model_id}/checkpoints/{kind}/{name}")
async def delete_checkpoint(service: Served, model_id: str, kind: str, name: str) -> dict[str, Any]:
    address = Address(model_id, kind, name)
    await service.worker.run(lambda: service.checkpoints.delete(address))
    return {}


@api.api_route("/{route:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def unserved(route: str) -> None:
    raise NotFound(f"/api/v1/{route:.200} is not supported by open_rl's server.")
