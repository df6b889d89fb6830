from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.engines.extra_arguments import extra_words
from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting

_SAMPLER_DTYPES = ("float32", "bfloat16", "fp8_cache", "fp8")
# These say how to start a server, so they cannot change one that is running.
_FIXED_AT_START = [
    "vllm_num_engines",
    "vllm_tensor_parallel_size",
    "vllm_gpu_memory_utilization",
    "vllm_enable_prefix_caching",
    "vllm_enforce_eager",
    "vllm_extra_args",
    "vllm_startup_timeout",
    "sampler_dtype",
]


@dataclass(frozen=True)
class EngineSettings(Settings):
    """Engines"""

    engine: str | None = setting(
        None,
        "The engine that samples. Unset, it is vllm with vllm_num_engines or vllm_server_urls, and else embedded.",
        choices=("embedded", "vllm"),
    )
    sampler_dtype: str | None = setting(
        None,
        "The precision of sampling alone. Unset, it is model_dtype. For vLLM on a GPU, fp8_cache keeps keys and values "
        "in FP8, and fp8 the weights too.",
        choices=_SAMPLER_DTYPES,
    )
    kv_cache_gib: float | None = setting(
        None,
        "KV cache of the embedded engine, and of vLLM on a CPU, in GiB. "
        "Unset, it is 2 on a CPU, and on a GPU follows the free memory.",
        above=0,
        maximum=1e9,
    )
    cuda_graphs: bool = setting(True, "On a GPU, the embedded engine replays each step of decoding as a CUDA graph.")
    vllm_num_engines: int = setting(0, "vLLM servers to start.", minimum=0, maximum=10_000)
    vllm_server_urls: list[str] = setting([], "vLLM servers that are already running. Their weights are replaced.")
    vllm_tensor_parallel_size: int = setting(1, "GPUs for each engine.", minimum=1)
    vllm_gpu_memory_utilization: float | None = setting(
        None, "An engine's share of its GPUs' memory. Unset, it is 0.9, or 0.3 in single_gpu_mode.", above=0, maximum=1
    )
    vllm_enable_prefix_caching: bool = setting(True, "Let an engine compute a shared prompt once.")
    vllm_enforce_eager: bool = setting(False, "Start engines without compiling, as on a CPU they always are.")
    vllm_extra_args: list[str] = setting(
        [], 'Further arguments of `vllm serve`, which win over ours, such as "--max-num-seqs 256".'
    )
    single_gpu_mode: bool = setting(False, "The learner and one engine share a GPU.")
    vllm_timeout: float = setting(60.0, "Seconds without progress after which an engine counts as lost.", above=0)
    vllm_startup_timeout: float = setting(1200.0, "Seconds that an engine may take to start.", above=0)
    vllm_max_restarts: int = setting(3, "The most times that a lost engine is started again.", minimum=0)
    max_logprob_gap: float | None = setting(
        None,
        "A mean gap between vLLM's log-probs and the trainer's above this stops the run. "
        "Unset, it is 0.005 in float32, 0.2 in bfloat16 and 0.5 with FP8.",
        above=0,
    )

    @property
    def kv_cache_bytes(self) -> int:
        """The size of a cache that does not follow a GPU's free memory."""
        return int((self.kv_cache_gib or 2) * 2**30)

    @property
    def has_fp8_cache(self) -> bool:
        return self.sampler_dtype in ("fp8_cache", "fp8")

    @property
    def has_fp8_weights(self) -> bool:
        return self.sampler_dtype == "fp8"

    def compute_dtype(self, model_dtype: str | None) -> str:
        """Returns the type of the sampler's activations, and of the weights that it is sent."""
        return "bfloat16" if self.has_fp8_cache else str(self.sampler_dtype or model_dtype)

    @property
    def gpu_share(self) -> float:
        """An engine's share of its GPUs' memory."""
        return self.vllm_gpu_memory_utilization or (0.3 if self.single_gpu_mode else 0.9)

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or bool(self.vllm_num_engines or self.vllm_server_urls)

    def unused(self) -> Iterator[Unused]:
        if self.engine == "embedded" or not self.uses_vllm:
            names = [name for name in self.changed() if name.startswith("vllm_")]
            yield from self.without_effect([*names, "single_gpu_mode", "max_logprob_gap"], "with the embedded engine")
        else:
            yield from self.without_effect(["cuda_graphs"], "with vLLM, for which there is vllm_enforce_eager")
        if self.vllm_server_urls:
            yield from self.without_effect(_FIXED_AT_START, "on the running servers of vllm_server_urls")

    def check(self) -> None:
        extra_words(self.vllm_extra_args)
        if self.has_fp8_cache and not self.uses_vllm:
            raise InputError(f"sampler_dtype {self.sampler_dtype} needs vLLM. Set vllm_num_engines, or use bfloat16.")
        for url in self.vllm_server_urls:
            if not url.startswith(("http://", "https://", "${env:")) or self.vllm_server_urls.count(url) > 1:
                raise InputError(f"vllm_server_urls takes each server once, like http://HOST:8000, but got {url}.")
        if self.single_gpu_mode and self.vllm_num_engines * self.vllm_tensor_parallel_size > 1:
            raise InputError(
                "single_gpu_mode has room for one engine. Set vllm_num_engines and vllm_tensor_parallel_size to 1."
            )


@dataclass(frozen=True)
class StandaloneOptions(Settings):
    """Options of engine"""

    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs VLLM_API_KEY.")
    port: int = setting(8000, "The port to listen on.", minimum=1, maximum=65535)
    model_revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    model_dtype: str | None = setting(
        None,
        "Precision of computation. Unset, it is bfloat16 on a GPU and float32 on a CPU.",
        choices=("float32", "bfloat16"),
    )
    sampler_dtype: str | None = setting(
        None, "On a GPU, fp8_cache keeps keys and values in FP8, and fp8 the weights too.", choices=_SAMPLER_DTYPES
    )
    max_model_len: int | None = setting(
        None, "The most tokens of a prompt with its sample. Unset, it is the model's context.", minimum=2
    )
    max_lora_rank: int | None = setting(None, "Also serve adapters up to this rank, for runs with use_peft.", minimum=1)
    vllm_tensor_parallel_size: int = setting(1, "GPUs for this engine.", minimum=1)
    vllm_gpu_memory_utilization: float | None = setting(
        None, "The engine's share of its GPUs' memory. Unset, it is 0.9.", above=0, maximum=1
    )
    kv_cache_gib: float | None = setting(None, "The KV cache on a CPU, in GiB. Unset, it is 2.", above=0, maximum=1e9)
    vllm_enable_prefix_caching: bool = setting(True, "Compute a shared prompt once.")
    vllm_enforce_eager: bool = setting(False, "Start without compiling, as on a CPU it always does.")

    @property
    def engine(self) -> EngineSettings:
        return EngineSettings(
            vllm_num_engines=1,
            sampler_dtype=self.sampler_dtype,
            vllm_tensor_parallel_size=self.vllm_tensor_parallel_size,
            vllm_gpu_memory_utilization=self.vllm_gpu_memory_utilization,
            kv_cache_gib=self.kv_cache_gib,
            vllm_enable_prefix_caching=self.vllm_enable_prefix_caching,
            vllm_enforce_eager=self.vllm_enforce_eager,
        )
