"""Reads Tinker's messages into our types, refusing what is wrong or not served, and writes its replies."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pydantic
import torch
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from open_rl.errors import InputError, first_line
from open_rl.learner.optimizer import AdamParams
from open_rl.server.losses import STABLE_REINFORCE, NamedLoss
from open_rl.server.settings import MAX_SAMPLES, MAX_TARGETS
from open_rl.types import Completion, Datum, Sampling

M = TypeVar("M", bound=pydantic.BaseModel)

_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}
_UNSERVED_SAMPLE_FIELDS = (
    "topk_prompt_logprobs",
    "topk_sample_logprobs",
    "target_prompt_logprobs",
    "prompt_alt_tokens_k",
)


@dataclass(frozen=True)
class Limits:
    """The sizes of a base model's vocabulary and context, which a request must stay within."""

    vocab_size: int
    context: int

    def checked_ids(self, ids: Any, subject: str) -> np.ndarray:
        array = np.asarray(ids)
        if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= self.vocab_size):
            raise InputError(
                f"{subject} must be token ids in the vocabulary: integers from 0 to {self.vocab_size - 1}."
            )
        return array.astype(np.int32)

    def check_length(self, length: int, subject: str) -> None:
        if length > self.context:
            raise InputError(
                f"{subject} is too long: {length} tokens, and the limit is {self.context}. See max_sequence_length."
            )


def parse(kind: type[M], body: dict[str, Any]) -> M:
    try:
        return kind.model_validate(body)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))} is not valid: {first['msg']}.") from None


@dataclass
class TrainingCall:
    """The content of a `forward_backward`."""

    loss: NamedLoss
    data: list[Datum]
    trailing_shape: tuple[int, ...]
    """(K,) where each position has K targets."""


def read_training_call(request: proto.ForwardBackwardRequest, limits: Limits) -> TrainingCall:
    if request.head_losses or any(datum.head_loss_fn_inputs for datum in request.data):
        raise InputError("head_losses are not supported: the model has no further heads.")
    if not request.data:
        raise InputError("The request has no data.")
    given = {
        key: value.text if value.HasField("text") else value.number for key, value in request.loss_fn_config_v2.items()
    }
    loss = NamedLoss.of(request.loss_fn, {**request.loss_fn_config, **given})
    data: list[Datum] = []
    shapes: list[tuple[int, ...]] = []
    targets_left = MAX_TARGETS
    for number, message in enumerate(request.data):
        try:
            datum, shape = _read_datum(message, loss, limits, targets_left)
        except InputError as error:
            raise InputError(f"Datum {number}: {error}") from None
        data.append(datum.with_inputs(sequence=number))
        shapes.append(shape)
        targets_left -= len(datum.targets)
    if len(set(shapes)) > 1:
        raise InputError("The data of one call must all have the same number of target_tokens for each position.")
    return TrainingCall(loss, data, shapes[0])


def _read_datum(
    message: proto.Datum, loss: NamedLoss, limits: Limits, targets_left: int
) -> tuple[Datum, tuple[int, ...]]:
    for chunk in message.model_input:
        if (kind := chunk.WhichOneof("chunk")) != "encoded_text":
            raise InputError(f"model_input has a chunk of kind {kind}, and only text is supported.")
    encoded = b"".join(chunk.encoded_text.tokens for chunk in message.model_input)
    if not encoded or len(encoded) % 4:
        raise InputError("model_input needs at least one token, each as 4 bytes.")
    tokens = limits.checked_ids(np.frombuffer(encoded, np.int32), "model_input")
    limits.check_length(len(tokens), "model_input")

    needed = ("target_tokens", *loss.inputs)
    for name in sorted(set(needed) ^ set(message.loss_fn_inputs)):
        problem = f"lacks {name}" if name in needed else f"has {name!r:.60}, which would be ignored"
        raise InputError(f"loss_fn_inputs {problem}. {loss.name} takes {', '.join(needed)}.")
    arrays = {name: _read_tensor(message.loss_fn_inputs[name], name, targets_left) for name in needed}
    targets = limits.checked_ids(arrays.pop("target_tokens"), "target_tokens")
    most_dims = 2 if loss.name == "cross_entropy" else 1
    if not 1 <= targets.ndim <= most_dims or len(targets) != len(tokens) or not targets.size:
        raise InputError(
            f"target_tokens has shape {targets.shape}, but model_input has length {len(tokens)}. "
            "Give one target for each position, or with cross_entropy a row of them."
        )
    inputs = {"weights": np.array(1, np.float32)}
    for name, values in arrays.items():
        if values.shape != targets.shape:
            raise InputError(
                f"{name} has shape {values.shape}, but needs the length of target_tokens: {targets.shape}."
            )
        if not np.isfinite(values).all():
            raise InputError(f"{name} must be finite, but has NaN or infinity.")
        inputs[name] = values.astype(np.float32).ravel()
    if loss.name == STABLE_REINFORCE:
        inputs["is_sampled"] = _sampled_targets(message, inputs).astype(np.float32)
    positions = np.repeat(np.arange(len(tokens), dtype=np.int32), targets.size // len(tokens))
    return Datum(tokens, positions, targets.ravel(), inputs), targets.shape[1:]


def _read_tensor(message: proto.Tensor, name: str, most: int) -> np.ndarray:
    if message.dtype not in _DTYPES:
        raise InputError(f"{name} must be float32 or int64.")
    dtype = _DTYPES[message.dtype]
    if max(math.prod(message.shape), len(message.dense) // np.dtype(dtype).itemsize) > most:
        raise InputError(f"The request has more than {MAX_TARGETS} targets. Split it into several calls.")
    try:
        if not message.HasField("sparse_csr"):
            return np.frombuffer(message.dense, dtype).reshape(message.shape or -1)
        sparse = message.sparse_csr
        rows = torch.tensor(np.frombuffer(sparse.crow_indices, np.int64))
        columns = torch.tensor(np.frombuffer(sparse.col_indices, np.int64))
        values = torch.tensor(np.frombuffer(sparse.values, dtype))
        matrix = torch.sparse_csr_tensor(rows, columns, values, tuple(message.shape), check_invariants=True)
        return matrix.to_dense().numpy()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"The values of {name} do not fit its shape {list(message.shape)}: {first_line(error)}"
        ) from None


def _sampled_targets(message: proto.Datum, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Returns which targets were sampled. A client either sends spans that say so, or pads the others with zeros."""
    if not message.loss_fn_input_spans:
        return (inputs["logprobs"] != 0) | (inputs["advantages"] != 0)
    is_sampled = [span.HasField("sampled_tokens") for span in message.loss_fn_input_spans]
    lengths = [span.sampled_tokens.length + span.prompt_tokens.length for span in message.loss_fn_input_spans]
    if min(lengths) < 0 or sum(lengths) != len(inputs["logprobs"]):
        raise InputError(f"The provenance covers {sum(lengths)} targets, and there are {len(inputs['logprobs'])}.")
    return np.repeat(is_sampled, lengths)


def training_reply(call: TrainingCall, logprobs: list[np.ndarray], loss: float) -> bytes:
    offsets = np.cumsum([0, *(values.nbytes for values in logprobs)], dtype=np.int64)
    batched = proto.BatchedTensor(
        data=np.concatenate(logprobs).tobytes(),
        offsets=offsets.tobytes(),
        dtype=proto.DTYPE_FLOAT32,
        trailing_shape=call.trailing_shape,
    )
    record = proto.ArrayRecord(fields={"logprobs": batched}, num_datums=len(logprobs))
    output = proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics={"loss:sum": loss}
    )
    return output.SerializeToString()


def check_optimizer(config: Any) -> None:
    if config is not None and config.type != "adamw":
        raise InputError(f"The optimizer {config.type!r:.60} is not supported. Use AdamW.")


def read_adam(request: types.OptimStepRequest) -> AdamParams:
    given = request.optim_params
    if not isinstance(given, types.AdamParams):
        raise InputError(f"The optimizer {given.type!r:.60} is not supported. Use AdamParams.")
    for name, value in given.model_dump().items():
        limit = 1 if name.startswith("beta") else math.inf
        if not 0 <= value < limit:
            raise InputError(f"{name} must be at least 0 and below {limit}, but is {value}.")
    if given.eps < np.finfo(np.float32).tiny:
        raise InputError("eps must be above 0 in float32, since Adam divides by it where a gradient is 0.")
    return AdamParams(
        learning_rate=given.learning_rate,
        betas=(given.beta1, given.beta2),
        eps=given.eps,
        weight_decay=given.weight_decay,
        max_grad_norm=given.grad_clip_norm,
    )


def read_sample_call(
    request: types.SampleRequest, limits: Limits, eos_ids: tuple[int, ...]
) -> tuple[np.ndarray, Sampling]:
    """Returns the prompt, and how to go on from it."""
    for name in _UNSERVED_SAMPLE_FIELDS:
        if getattr(request, name):
            raise InputError(f"{name} is not supported. Remove it; include_prompt_logprobs works.")
    for chunk in request.prompt.chunks:
        if not isinstance(chunk, types.EncodedTextChunk):
            raise InputError(f"The prompt has a chunk of kind {chunk.type}, and only text is supported.")
    prompt = limits.checked_ids(request.prompt.to_ints(), "The prompt")
    given = request.sampling_params
    max_tokens = max(1, limits.context - len(prompt)) if given.max_tokens is None else given.max_tokens
    rules = {
        "The prompt needs at least one token.": len(prompt) > 0,
        f"num_samples must be from 1 to {MAX_SAMPLES}.": 1 <= request.num_samples <= MAX_SAMPLES,
        "max_tokens must be at least 1.": max_tokens >= 1,
        "temperature must be 0, or from 0.01 to 100.": given.temperature == 0 or 0.01 <= given.temperature <= 100,
        "top_p must be above 0 and at most 1.": 0 < given.top_p <= 1,
        "top_k must be at least 1, or -1 for no limit.": given.top_k >= -1,
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(rule)
    limits.check_length(len(prompt) + max_tokens, "The prompt with max_tokens")

    stop_ids, stop_strings = _read_stops(eos_ids if given.stop is None else given.stop, limits)
    top_k = min(max(given.top_k, 0), limits.vocab_size)
    return prompt, Sampling(max_tokens, given.temperature, given.top_p, stop_ids, stop_strings, top_k)


def _read_stops(stop: Any, limits: Limits) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Returns the stop ids and the stop strings. `stop` is one string, a list of strings, or a list of ids."""
    stops = [stop] if isinstance(stop, str) else stop
    strings = tuple(each for each in stops if isinstance(each, str))
    if "" in strings:
        raise InputError("A stop string must not be empty. To never stop, give an empty list.")
    if strings:
        return (), strings
    return tuple(limits.checked_ids(stops, "stop").tolist()), ()


def sample_reply(completions: list[Completion], prompt_logprobs: np.ndarray | None) -> bytes:
    reasons = {"stop": proto.STOP_REASON_STOP, "length": proto.STOP_REASON_LENGTH}
    sequences = [
        proto.SampledSequence(
            stop_reason=reasons[each.finish_reason],
            tokens=each.token_array.tobytes(),
            logprobs=each.logprob_array.tobytes(),
        )
        for each in completions
    ]
    encoded = None if prompt_logprobs is None else prompt_logprobs.tobytes()
    return proto.SampleResponse(sequences=sequences, prompt_logprobs=encoded).SerializeToString()
