from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, setting


@dataclass
class RolloutSettings(Settings):
    """Sampling"""

    num_unique_prompts_rollout: int = setting(16, "Prompts in a step.", minimum=1)
    num_samples_per_prompt_rollout: int = setting(4, "Samples of each prompt; together they are a group.", minimum=1)
    response_length: int = setting(256, "The most new tokens in a sample.", minimum=1)
    temperature: float = setting(1.0, "Sampling temperature. Every log-prob is of the logits divided by it.", above=0)
    vllm_top_p: float = setting(1.0, "Nucleus sampling, for either engine.", above=0, maximum=1)
    stop_strings: list[str] = setting([], "A sample ends with the token that completes one of these.")
    filter_zero_std_samples: bool = setting(True, "Leave out groups whose rewards are all equal.")

    @property
    def samples_per_step(self) -> int:
        return self.num_unique_prompts_rollout * self.num_samples_per_prompt_rollout

    def check(self) -> None:
        if "" in self.stop_strings:
            raise InputError("stop_strings holds an empty string, which would end every sample at once. Remove it.")


@dataclass
class EngineSettings(Settings):
    """Engines"""

    engine: str | None = setting(None, "What samples. Unset, it is embedded.", choices=("embedded",))
    kv_cache_gib: float = setting(2.0, "Memory for the embedded engine's KV cache, in GiB.", above=0)
