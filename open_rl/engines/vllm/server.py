"""One vLLM server, as its HTTP routes show it."""

import asyncio
import json
import logging
import re
import sys
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp
from transformers import AutoConfig, PreTrainedConfig

from open_rl.engines.vllm.process import EXTENSION, EngineHost
from open_rl.engines.vllm.reader import ReplyReader
from open_rl.engines.vllm.transfer import BACKEND
from open_rl.engines.vllm.wire import GENERATE, Context, GenerateCall, ServerLost
from open_rl.errors import InputError, RunError, first_line
from open_rl.model.families import has_experts
from open_rl.model.vision import VisionTower
from open_rl.types import Completion, Sampling

log = logging.getLogger(__name__)

VERSION = "0.32"
_ARCHITECTURE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "tie_word_embeddings", "rope_parameters", "sliding_window"),
    # These leave every tensor's shape as it is, so a sync would not notice them.
    *("layer_types", "rms_norm_eps", "hidden_act", "hidden_activation", "query_pre_attn_scalar", "no_rope_layers"),
    *("num_experts_per_tok", "norm_topk_prob", "linear_allow_neg_eigval"),
)
_HOW_TO_SERVE = "Start it with `open-rl engine MODEL`."


class ServerRefusal(RunError):
    """The server has answered a call with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple:
        return RunError, self.args


@dataclass
class Requirements:
    """What a run needs of a server."""

    model: PreTrainedConfig
    context: int
    temperature: float
    lora_rank: int = 0
    """The largest rank of the adapters that it is sent, or 0 without any."""
    rounds_without_bias: bool = False
    """Whether weights are rounded stochastically, as for float32 training with a sampler in bfloat16."""
    samplings: tuple[Sampling, ...] = ()
    """Each task's. An eval has its task's top-k."""
    tower: VisionTower | None = None
    """The trainer's, if the server holds the whole model and not only its text part."""


class Server:
    """One vLLM server: its calls, and what is known of it."""

    def __init__(self, name: str, url: str, host: EngineHost | None, token: str | None, timeout: float) -> None:
        """`host` is None for a server that the user has started."""
        self.name = name
        self.url = url.rstrip("/").removesuffix("/v1")
        self.host = host
        self.timeout = min(timeout, 1e8)  # Three years. Much more overflows torch.distributed's clocks.
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.scales_logprobs = True
        self.context = sys.maxsize
        # The pool keeps these.
        self.session: aiohttp.ClientSession
        self.reader: ReplyReader
        self.state: Literal["starting", "needs weights", "live", "lost", "gone"] = "starting"
        self.problem = ""
        self.load = 0
        self.restarts = 0
        self.calls: set[asyncio.Task] = set()
        self.last_progress = 0.0
        self.idle_seconds = 0.0
        """For how long it has had no request."""
        # The weight sync keeps these.
        self.is_syncing = False
        self.version: str | None = None
        self.probed_at: int | None = None
        self.adapters: set[str] = set()
        self.loading_adapter = asyncio.Lock()
        # `inspect` finds these.
        self.dtype = ""
        self.workers = 1
        self.has_extension = self.has_tokenizer = self.has_gpu = self.has_priorities = False
        self.has_fp8_cache = self.has_fp8_weights = self.returns_masks = False

    @property
    def node(self) -> str:
        """The machine that it runs on, as far as its address tells."""
        return str(urlsplit(self.url).hostname)

    async def call(self, route: str, body: Any = None, *, get: bool = False, seconds: float | None = None) -> Any:
        """Calls a route, and returns its answer. `seconds` is by default the server's time limit."""
        try:
            return await self._until_given_up(
                self._call("GET" if get else "POST", route, body, seconds or self.timeout)
            )
        except TimeoutError:
            raise ServerLost(f"it did not answer {route} in time") from None
        except aiohttp.ClientError as error:
            raise ServerLost(f"its connection failed: {first_line(error)}") from None

    async def _until_given_up(self, call: Coroutine) -> Any:
        """Awaits the call. Raises `ServerLost` if the pool gives this server up meanwhile."""
        task = asyncio.create_task(call)
        self.calls.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise ServerLost(self.problem) from None
        finally:
            self.calls.discard(task)

    async def _call(self, method: str, route: str, body: Any, seconds: float) -> Any:
        options: dict[str, Any] = {"json": body, "headers": self.headers, "timeout": aiohttp.ClientTimeout(seconds)}
        async with self.session.request(method, self.url + route, **options) as response:
            text = await response.text(errors="replace")
        if response.status >= 400:
            raise ServerRefusal(f"{self.name} answered {route} with {response.status}: {text[:400]}", response.status)
        return json.loads(text) if response.content_type == "application/json" else text

    async def is_healthy(self) -> bool:
        try:
            await self.call("/health", get=True)
        except (ServerLost, ServerRefusal):
            return False
        return True

    async def inspect(self, required: Requirements) -> None:
        """Learns what the server is, and refuses one that does not fit the run."""
        try:
            version = (await self.call("/version", get=True))["version"]
            if not version.startswith(f"{VERSION}."):
                raise InputError(f"{self.name} runs vLLM {version}, but this release needs {VERSION}. Install that.")
            config = (await self.call("/server_info?config_format=json", get=True, seconds=300))["vllm_config"]
        except (ServerRefusal, KeyError, TypeError) as error:
            raise InputError(f"{self.name} lacks the routes that training needs ({error}). {_HOW_TO_SERVE}") from None
        model = config["model_config"]
        if self.host is None:
            await asyncio.to_thread(self._check_model, model["model"], required.model)
        if model["max_model_len"] < required.context:
            raise InputError(
                f"{self.name} has a context length of {model['max_model_len']}, and the run needs {required.context}. "
                "Raise its --max_model_len, or lower response_length."
            )
        self.context = model["max_model_len"]
        self._inspect_logprobs(model, required)
        if (config.get("lora_config") or {}).get("max_lora_rank", 0) < required.lora_rank:
            raise InputError(
                f"{self.name} cannot serve an adapter of rank {required.lora_rank}. Start it with "
                f"`open-rl engine MODEL --max_lora_rank {required.lora_rank}`."
            )
        self.dtype = model["dtype"].removeprefix("torch.")
        quantization = model.get("quantization") or ""
        self.has_fp8_weights = quantization.startswith("fp8")
        self.has_fp8_cache = str(config.get("cache_config", {}).get("cache_dtype")).startswith("fp8")
        if quantization and not self.has_fp8_weights:
            raise InputError(
                f"{self.name} quantises its weights as {quantization}, and the weight sync covers only FP8. "
                "Remove that, or start it with `open-rl engine MODEL --sampler_dtype fp8`."
            )
        self.has_tokenizer = not model["skip_tokenizer_init"]
        for kind in ("data", "pipeline"):
            if config["parallel_config"][f"{kind}_parallel_size"] > 1:
                raise InputError(
                    f"{self.name} uses {kind} parallelism, which the weight sync does not cover. "
                    "Start several servers instead, or use --tensor-parallel-size."
                )
        self.workers = config["parallel_config"]["tensor_parallel_size"]
        self.has_priorities = config["scheduler_config"]["policy"] == "priority"
        self.has_gpu = str(config["device_config"]["device"]).startswith("cuda")
        is_ours = (config["weight_transfer_config"] or {}).get("backend") == BACKEND
        self.has_extension = is_ours and config["parallel_config"]["worker_extension_cls"] == EXTENSION
        if has_experts(required.model) and not (self.has_extension or self.has_gpu):
            raise InputError(
                f"{self.name} is a stock server on a CPU, which gets a model's experts wrong when it reloads them. "
                f"{_HOW_TO_SERVE}"
            )
        reports_routing = config.get("aux_output_config", {}).get("enable_return_routed_experts")
        if not reports_routing and any(sampling.reports_routing for sampling in required.samplings):
            raise InputError(
                f"{self.name} does not report its routing. Start it with --enable-return-routed-experts, or remove "
                "router_replay."
            )
        try:
            await self.call(GENERATE, {})  # An empty request is refused. The status says whether the route is open.
        except ServerRefusal as refusal:
            if refusal.status in (401, 403, 404):
                raise InputError(f"{refusal}. {_HOW_TO_SERVE} If it has a key, set VLLM_API_KEY.") from None

    def _inspect_logprobs(self, model: dict[str, Any], required: Requirements) -> None:
        mode = model["logprobs_mode"]
        self.scales_logprobs = mode == "processed_logprobs"
        if not self.scales_logprobs and (required.temperature != 1 or mode != "raw_logprobs"):
            raise InputError(f"{self.name} gives {mode}, which ignore temperature. {_HOW_TO_SERVE}")
        for sampling in required.samplings:
            if sampling.has_mask and not self.scales_logprobs:
                raise InputError(f"{self.name} gives {mode}, which ignore vllm_top_p and top_k. {_HOW_TO_SERVE}")
            if sampling.likeliest and 0 <= model.get("max_logprobs", -1) <= sampling.likeliest:
                raise InputError(
                    f"{self.name} gives {model['max_logprobs']} log-probs for a token, and score_centering needs "
                    f"{sampling.likeliest + 1}. {_HOW_TO_SERVE}"
                )
        self.returns_masks = bool(model.get("return_sampling_mask"))
        if self.returns_masks and not (required.samplings and all(each.top_k for each in required.samplings)):
            raise InputError(
                f"{self.name} returns sampling masks, which without a top_k list the whole vocabulary for each token. "
                "Set top_k, or start it without --return-sampling-mask."
            )

    def _check_model(self, served: str, wanted: PreTrainedConfig) -> None:
        """Refuses a server of another architecture. No route tells that, so it is read from the model's files."""
        try:
            found = AutoConfig.from_pretrained(served, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError):
            log.warning("%s serves %s, which cannot be read from here. The first sync will test it.", self.name, served)
            return
        for field in _ARCHITECTURE:
            if getattr(found, field, None) != getattr(wanted, field, None):
                raise InputError(
                    f"{self.name} serves another model, {served}, whose {field} is {getattr(found, field, None)} and "
                    f"not {getattr(wanted, field, None)}. Start it with the model of model_name_or_path."
                )

    async def generate(
        self, tokens: Context, sampling: Sampling, seed: int, is_urgent: bool = False, adapter: str | None = None
    ) -> Completion:
        priority = -1 if is_urgent and self.has_priorities else 0
        call = GenerateCall(
            server_name=self.name,
            url=self.url,
            headers=self.headers,
            tokens=tokens,
            sampling=sampling,
            seed=seed,
            has_tokenizer=self.has_tokenizer,
            priority=priority,
            adapter=adapter,
            returns_masks=self.returns_masks,
        )
        return await self._until_given_up(self.reader.generate(call))

    async def warm_up(self, seconds: float) -> None:
        """Sends a first request with a long time limit. It may compile kernels, which would look like a hang."""
        parameters = {"max_tokens": 2, "seed": 0, "logprobs": 0, "detokenize": False}
        if self.returns_masks:
            parameters["top_k"] = 2
        await self.call(GENERATE, {"token_ids": [0], "sampling_params": parameters}, seconds=seconds)

    async def tokens_computed(self) -> float:
        """Returns the server's count of tokens. It rises while the engine works, which /health does not show."""
        counters = re.findall(
            r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)$", await self.call("/metrics", get=True), re.M
        )
        return sum(map(float, counters))

    def last_words(self) -> str:
        """Returns why the server is gone, with the end of its log and the first errors before that."""
        if self.host is None or not self.host.log.exists():
            return f"{self.name}: {self.problem}."
        with self.host.log.open("rb") as file:
            file.seek(max(0, self.host.log.stat().st_size - 20_000))
            lines = file.read().decode(errors="replace").splitlines()
        errors = [line for line in lines[:-12] if re.search(r"\w(Error|Exception): ", line)]
        quoted = "\n".join(f"  {line[:300]}" for line in [*errors[:2], *lines[-12:]])
        return f"{self.name}: {self.problem}. The last lines of {self.host.log}:\n{quoted}"


def broken_sync(server: Server, problem: str) -> RunError:
    return RunError(
        f"The weight sync is broken: {server.name} took the update, but {problem}. Nothing was sampled from it."
    )
