"""vLLM's route for token ids in and out: what is sent, and how its reply is read. Imports no torch."""

import base64
import bisect
import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from open_rl.engines.interface import make_completion
from open_rl.pictures.tokens import Run
from open_rl.types import IMPOSSIBLE, LONGEST_MASK, MASK_END, Alternatives, Completion, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GENERATE = "/inference/v1/generate"
GENERATE_WITH_PICTURES = "/open_rl/generate"
_EVERY_TOKEN = 2**30


class ServerLost(Exception):
    """The server has died or hangs. Another can take over its work."""


class WithPictures(NamedTuple):
    """Tokens as the model's processor gives them, and which pictures their placeholders stand for."""

    tokens: np.ndarray
    runs: list[Run]

    def fields(self) -> dict[str, Any]:
        """Each picture goes as its file, which is far smaller than the pixels that a tower reads."""
        pictures = {run.picture.key: run.picture for run in self.runs}
        return {
            "token_ids": self.tokens.tolist(),
            "runs": [[run.start, run.stop, run.picture.key, run.tile] for run in self.runs],
            "files": {key: base64.b64encode(picture.read()).decode() for key, picture in pictures.items()},
        }


Context = np.ndarray | WithPictures


@dataclass
class GenerateCall:
    """One sample to be asked of one server."""

    server_name: str
    url: str
    headers: dict[str, str]
    tokens: Context
    sampling: Sampling
    seed: int
    has_tokenizer: bool = False
    """Whether the server can look for stop strings itself."""
    priority: int = 0
    adapter: str | None = None
    returns_masks: bool = False
    """Whether the server was started with `--return-sampling-mask`."""

    @property
    def route(self) -> str:
        return GENERATE_WITH_PICTURES if isinstance(self.tokens, WithPictures) else GENERATE

    def body(self) -> dict[str, Any]:
        sampling = self.sampling
        parameters = {
            "max_tokens": sampling.max_tokens,
            "temperature": float(sampling.temperature),  # A callback may have set one of NumPy's.
            "top_p": float(sampling.top_p),
            "top_k": sampling.top_k,
            "seed": self.seed,
            # vLLM lists the sampled token first, and counts it among these even if it is an unlikely one.
            "logprobs": sampling.likeliest + 1 if sampling.likeliest else 0,
            "ignore_eos": True,  # The run's stop ids alone decide.
            "stop_token_ids": sampling.stop_ids,
            "detokenize": self.has_tokenizer and bool(sampling.stop_strings),
            "stop": sampling.stop_strings if self.has_tokenizer else [],
            "skip_special_tokens": False,
        }
        # Such a server refuses a temperature of 0 and a request without a top-k. These sample in the same way.
        if self.returns_masks and sampling.temperature == 0:
            parameters |= {"temperature": 1.0, "top_k": 1}
        elif self.returns_masks and not sampling.top_k:
            parameters["top_k"] = _EVERY_TOKEN
        context = self.tokens.fields() if isinstance(self.tokens, WithPictures) else {"token_ids": self.tokens.tolist()}
        body = {**context, "sampling_params": parameters, "priority": self.priority}
        return body | {"model": self.adapter} if self.adapter else body


class _Token(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Token]


class _Choice(msgspec.Struct):
    finish_reason: str | None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[dict[str, Any]] | None = None
    sampling_mask: list[list[int]] | None = None
    routed_experts: str | None = None


class _Reply(msgspec.Struct):
    """The fields that we use. The decoder skips the others, which are most of a reply."""

    choices: list[_Choice]


class _Ranked(msgspec.Struct, gc=False):
    token_id: int
    logprob: float
    rank: int | None = None


class _TokenWithOthers(_Token):
    top_logprobs: list[_Ranked]


class _LogprobsWithOthers(msgspec.Struct):
    content: list[_TokenWithOthers]


class _FullChoice(_Choice):
    logprobs: _LogprobsWithOthers | None = None  # type: ignore[assignment]


class _FullReply(msgspec.Struct):
    choices: list[_FullChoice]


def read_reply(reply: bytes, sampling: Sampling, tokenizer: "PreTrainedTokenizerBase") -> Completion:
    """Returns the sample in a server's reply. Raises `ValueError` if it holds none."""
    kind: Any = _FullReply if sampling.likeliest else _Reply
    (choice,) = msgspec.json.decode(reply, type=kind).choices
    reason = choice.finish_reason
    if reason not in ("stop", "length"):
        raise ServerLost(f"it ended a sample with {reason}")
    tokens = choice.token_ids
    logprobs = [token.logprob for token in choice.logprobs.content] if choice.logprobs else []
    if not tokens or len(logprobs) != len(tokens):
        raise ValueError("it needs tokens, with a log-prob for each")
    sampled = len(tokens)
    if (end := _end_of_stop_string(tokens, sampling.stop_strings, tokenizer)) is not None:
        del tokens[end:], logprobs[end:]
        reason = "stop"
    first_version = (choice.weight_versions or [{}])[0].get("version")
    completion = make_completion(tokens, logprobs, reason, sampling, tokenizer, step_of_version(first_version))

    alternatives = Alternatives()
    if sampling.likeliest:
        alternatives = _likeliest(choice.logprobs.content[: len(tokens)], sampling.likeliest)
    if sampling.has_mask and choice.sampling_mask:
        alternatives = alternatives._replace(sampling_mask=_sampling_mask(choice.sampling_mask, len(tokens)))
    routing = _routing(choice.routed_experts, sampled - len(tokens)) if sampling.reports_routing else None
    return replace(completion, alternatives=alternatives, routing=routing)


def _routing(encoded: str | None, tokens_cut: int) -> np.ndarray:
    if not encoded:
        raise ValueError("it lacks the routing that router_replay needs")
    routing = np.load(io.BytesIO(base64.b64decode(encoded)))
    return routing[: len(routing) - tokens_cut].astype(np.min_scalar_type(routing.max()))


def _likeliest(tokens: list[_TokenWithOthers], count: int) -> Alternatives:
    ids = np.zeros((len(tokens), count), np.int32)
    logprobs = np.full((len(tokens), count), IMPOSSIBLE, np.float32)
    for position, token in enumerate(tokens):
        for other in token.top_logprobs:
            if other.rank and other.rank <= count:
                ids[position, other.rank - 1] = other.token_id
                logprobs[position, other.rank - 1] = other.logprob
    if (logprobs[:, 0] == IMPOSSIBLE).any():
        raise ValueError("it lacks the likeliest tokens that were asked for")
    return Alternatives(likeliest_ids=ids, likeliest_logprobs=logprobs)


def _sampling_mask(kept: list[list[int]], length: int) -> np.ndarray:
    if len(kept) < length:
        raise ValueError("its sampling mask leaves out some of its tokens")
    mask: list[int] = []
    for ids in kept[:length]:
        if len(ids) <= LONGEST_MASK:
            mask += ids
        mask.append(MASK_END)
    return np.array(mask, np.int32)


def _end_of_stop_string(tokens: list[int], stops: tuple[str, ...], tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """Returns the length at which the first stop string is complete. A server without a tokenizer samples past it."""

    def has_stopped(length: int) -> bool:
        text = tokenizer.decode(tokens[:length])
        return any(stop in text for stop in stops)

    if not stops or not has_stopped(len(tokens)):
        return None
    return bisect.bisect_left(range(len(tokens)), True, key=has_stopped)


def version_of_step(step: int) -> str:
    return f"open_rl step {step}"


def step_of_version(version: str | None) -> int | None:
    return int(version.split()[-1]) if version and version.startswith("open_rl step ") else None
