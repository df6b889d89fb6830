from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting


@dataclass(frozen=True)
class RolloutSettings(Settings):
    """Sampling"""

    num_unique_prompts_rollout: int = setting(16, "Prompts in a step.", minimum=1, maximum=1_000_000)
    num_samples_per_prompt_rollout: int = setting(
        4, "Samples of each prompt; together they are a group.", minimum=1, maximum=1_000_000
    )
    response_length: int = setting(256, "The most new tokens in a sample.", minimum=1)
    temperature: float = setting(1.0, "Sampling temperature. Every log-prob is of the logits divided by it.", above=0)
    vllm_top_p: float = setting(1.0, "Nucleus sampling, for either engine.", above=0, maximum=1)
    top_k: int = setting(0, "Sample only among the k likeliest tokens; 0 or -1 is off.", minimum=-1)
    replay_sampling_mask: bool = setting(
        True, "Train on log-probs among the tokens that vllm_top_p and top_k kept. Off, they are among all tokens."
    )
    stop_strings: list[str] = setting([], "A sample ends with the token that completes one of these.")
    skip_special_tokens: bool = setting(
        False, "Rewards read a sample without any special token. Off, tags such as <think> stay in its text."
    )
    filter_zero_std_samples: bool | None = setting(
        None,
        "Leave out groups whose rewards are all equal. Unset, it is on for grpo, rloo and maxrl without a teacher.",
    )
    active_sampling: bool = setting(False, "Sample further prompts in place of filtered groups.")
    active_sampling_cap: int = setting(
        8,
        "The most prompts that active_sampling tries in a step, as a multiple of the step's own.",
        minimum=1,
    )
    no_resampling_pass_rate: float | None = setting(
        None, "A prompt is not sampled again once this share of its group is correct.", above=0, maximum=1
    )
    no_resampling_by_reward: bool = setting(
        False,
        "Compare no_resampling_pass_rate with mean reward over highest reward, as open-instruct does.",
    )
    async_steps: int = setting(0, "How many steps vLLM may sample ahead of training; 0 is synchronous.", minimum=0)
    max_off_policy_steps: int | None = setting(
        None,
        "How many steps old a slow group may get while finished ones overtake it. Equal to async_steps, groups "
        "stay in order. Unset, it is 4 times async_steps, but at most async_steps + 12.",
        minimum=1,
    )
    inflight_updates: bool = setting(True, "Swap weights under running requests, instead of waiting for them.")

    @property
    def samples_per_step(self) -> int:
        return self.num_unique_prompts_rollout * self.num_samples_per_prompt_rollout

    @property
    def most_steps_stale(self) -> int:
        # An answer of 12 times the mean length takes about 12 steps. Few steps ahead ask for fresh samples, though.
        return self.max_off_policy_steps or min(4 * self.async_steps, self.async_steps + 12)

    def filters(self, algorithm: AlgorithmSettings) -> bool:
        if self.filter_zero_std_samples is None:
            return algorithm.ignores_equal_groups
        return self.filter_zero_std_samples

    def unused(self) -> Iterator[Unused]:
        if not self.active_sampling:
            yield from self.without_effect(["active_sampling_cap"], "while active_sampling is off")
        if not self.no_resampling_pass_rate:
            yield from self.without_effect(["no_resampling_by_reward"], "without no_resampling_pass_rate")
        if not self.async_steps:
            yield from self.without_effect(["max_off_policy_steps"], "without async_steps")

    def check(self) -> None:
        if self.async_steps and self.max_off_policy_steps and self.max_off_policy_steps < self.async_steps:
            raise InputError("max_off_policy_steps cannot be below async_steps. Raise it, or lower async_steps.")
        if "" in self.stop_strings:
            raise InputError("stop_strings holds an empty string, which would end every sample at once. Remove it.")
