import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from open_rl.errors import InputError
from open_rl.rewards.judge_address import check_judge_url, provider_of
from open_rl.settings import Settings, Unused, check_url, setting

LARGEST_REWARD = 1e38
"""The difference of two such rewards, an advantage, still fits float32."""
NO_REWARD = "Nothing gives a reward. Set reward_fn, or turn apply_verifiable_reward on."

_DEPENDENT_SETTINGS = {
    "llm_judge_model": [
        "llm_judge_url",
        "llm_judge_key_variable",
        "llm_judge_sees_images",
        "llm_judge_timeout",
        "llm_judge_retries",
        "llm_judge_concurrency",
        "llm_judge_criteria",
        "llm_judge_temperature",
        "llm_judge_max_tokens",
        "llm_judge_max_context_length",
    ],
    "reward_fn": ["reward_batch_size", "reward_kwargs"],
    "code_api_url": ["code_api_timeout", "code_api_retries", "code_api_concurrency"],
    "reward_model_path": ["reward_model_device"],
    "apply_r1_style_format_reward": ["additive_format_reward", "loose_format_check"],
    "additive_format_reward": ["r1_style_format_reward"],
    "non_stop_penalty": ["non_stop_penalty_value"],
    "overlong_buffer_length": ["overlong_penalty_factor"],
}
"""For each switch, the settings that have no effect while it is off."""


@dataclass(frozen=True)
class RewardSettings(Settings):
    """Rewards"""

    verifier: str | None = setting(None, "The verifier for rows that name none.")
    remap_verifier: list[str] = setting([], "OLD=NEW pairs: rows that name the verifier OLD are checked with NEW.")
    apply_verifiable_reward: bool | None = setting(
        None, "Score with each row's verifier. Unset, it is on, unless only reward_fn or reward_model_path is given."
    )
    gsm8k_needs_marker: bool | None = setting(
        None, "Check rows of openai/gsm8k with strict_gsm8k, as verl does. Unset, it is on for rows in verl's layout."
    )
    string_matcher_needs_tags: bool = setting(
        False, "string_matcher wants <answer> tags, and drops articles and all punctuation, as open-instruct's does."
    )
    verification_reward: float = setting(1.0, "The reward for passing a verifier.", above=0)
    reward_fn: list[Any] = setting([], "Reward functions, as file.py:function or module:function.")
    reward_weights: list[float] = setting([], "One weight for each reward function. Unset, each is 1.")
    reward_kwargs: dict[str, Any] = setting({}, "Further arguments for the reward functions, as a mapping or JSON.")
    reward_batch_size: int | None = setting(
        None, "Completions in one call of a batch function. Unset, it is the prompt's whole group.", minimum=1
    )
    reward_model_path: str | None = setting(
        None, "A sequence classifier with one output, whose score is added.", is_path=True
    )
    reward_model_device: str = setting("cpu", "Where the reward model runs, such as cuda:7.")
    llm_judge_model: str | None = setting(
        None,
        "The model that judges rows whose verifier is rubric, or starts with general. Without llm_judge_url, it is "
        "named as in LiteLLM: hosted_vllm/MODEL, openai/MODEL or azure/MODEL.",
    )
    llm_judge_url: str | None = setting(None, "The judge's OpenAI-compatible address, such as http://HOST:8000/v1.")
    llm_judge_key_variable: str | None = setting(
        None, "The environment variable that holds the judge's key. Unset, a provider's key goes only to that provider."
    )
    llm_judge_criteria: dict[str, Any] = setting(
        {}, "What the judge is to grade, as a mapping or JSON from a verifier's name, such as general, to your text."
    )
    llm_judge_temperature: float | None = setting(
        None, "The judge's temperature. Unset, it is 0, or the server's own if it refuses that.", minimum=0
    )
    llm_judge_max_tokens: int | None = setting(
        None, "The most tokens in the judge's reply. Unset, the server's limit.", minimum=1
    )
    llm_judge_max_context_length: int | None = setting(
        None,
        "The judge's context in tokens, with its reply. Longer texts have their middle cut out.",
        minimum=1,
    )
    llm_judge_sees_images: bool = setting(
        True, "Send the judge a row's pictures. Turn it off for one that reads only text."
    )
    llm_judge_timeout: float = setting(60.0, "Seconds for one request to the judge.", above=0)
    llm_judge_retries: int = setting(
        3, "Retries of a request to the judge after a time-out, a 429, a server error or an empty reply.", minimum=0
    )
    llm_judge_concurrency: int = setting(16, "Requests to the judge at one time.", minimum=1)
    code_max_execution_time: float = setting(
        1.0, "Seconds that a program gets for each test, or for each 10 asserts of a longer one.", above=0, maximum=3600
    )
    code_max_memory_mib: int = setting(
        1024, "The most memory (address space) that a program may use, in MiB.", minimum=64, maximum=2**20
    )
    code_packages: list[str] = setting(
        [], "Installed packages that programs may import, besides NumPy, SymPy and sortedcontainers."
    )
    code_pass_rate_reward_threshold: float = setting(
        0.0, "A program that passes less than this share of its tests scores 0.", minimum=0, maximum=1
    )
    code_apply_perf_penalty: bool = setting(
        False, "Reward speed: a passed test earns only the share of its time limit that the program left unused."
    )
    code_shown_tests_earn: bool = setting(False, "A test that the prompt shows earns as much as a hidden one.")
    code_keep_shown_rows: bool = setting(
        False, "Evals and `open-rl score` keep a row whose prompt shows every test, although copying passes it."
    )
    code_max_bad_row_share: float | None = setting(
        None,
        "The run stops if more than this share of its rows have tests that cannot tell a right program from a wrong "
        "one. Unset, it is 0.5, and for `open-rl score` 0.",
        minimum=0,
        maximum=1,
    )
    code_api_url: str | None = setting(
        None, "A server to run code on, instead of the local sandbox: http://HOST/test_program or http://HOST/run_code."
    )
    code_api_timeout: float = setting(
        30.0, "Seconds for a request to the code server, on top of its tests' time limits.", above=0, maximum=1e6
    )
    code_api_retries: int = setting(
        3, "Retries of a request to the code server after a time-out, a 429 or a server error.", minimum=0, maximum=100
    )
    code_api_concurrency: int = setting(16, "Requests to the code server at one time.", minimum=1, maximum=1024)
    apply_r1_style_format_reward: bool = setting(False, "Check for R1's format: ...</think> <answer>...</answer>.")
    loose_format_check: bool = setting(False, "Allow any text around R1's format, as open-instruct does.")
    additive_format_reward: bool = setting(
        False, "Add a reward for R1's format. Otherwise a sample that lacks the format gets at most 0."
    )
    r1_style_format_reward: float = setting(1.0, "The reward that additive_format_reward adds.")
    non_stop_penalty: bool = setting(False, "Replace the reward of a training sample that reached response_length.")
    non_stop_penalty_value: float = setting(0.0, "The reward that non_stop_penalty gives such a sample.")
    overlong_buffer_length: int = setting(
        0, "How many tokens before response_length DAPO's length penalty begins to grow. 0 turns it off.", minimum=0
    )
    overlong_penalty_factor: float = setting(1.0, "DAPO's length penalty for a sample of response_length.", above=0)
    reward_timeout: float = setting(
        20.0, "Seconds after which scoring one sample fails. Waiting for a core does not count.", above=0
    )
    failure_reward: float | None = setting(
        None,
        "The reward of a sample that makes a function, a reward model, an environment or an agent fail. "
        "Unset, it is 0, or the group's lowest reward if that is lower.",
        minimum=-LARGEST_REWARD,
        maximum=LARGEST_REWARD,
    )
    reward_workers: int | None = setting(
        None,
        "The most scoring processes. Unset, it follows the load. 0 scores in a thread, with no time limit.",
        minimum=0,
    )
    max_reward_failure_share: float = setting(
        0.5,
        "The run stops if scoring fails for more than this share of a step's or an eval's samples. 1 never stops it.",
        minimum=0,
        maximum=1,
    )

    @property
    def uses_verifiers(self) -> bool:
        if self.apply_verifiable_reward is None:
            return self.names_a_verifier or not (self.reward_fn or self.reward_model_path)
        return self.apply_verifiable_reward

    @property
    def names_a_verifier(self) -> bool:
        return bool(self.verifier or self.remap_verifier or self.llm_judge_model)

    @property
    def verifies_by_default(self) -> bool:
        """Whether verifiers are on only because these settings name no other reward."""
        return self.uses_verifiers and self.apply_verifiable_reward is None and not self.names_a_verifier

    @property
    def gives_a_reward(self) -> bool:
        return bool(self.uses_verifiers or self.reward_fn or self.reward_model_path or self.additive_format_reward)

    @property
    def highest_reward(self) -> float:
        """What a right answer in good form earns from one verifier."""
        return self.verification_reward + (self.r1_style_format_reward if self.additive_format_reward else 0.0)

    def code_settings(self) -> dict[str, Any]:
        """Returns the settings of the verifiers that run code, by name."""
        return {name: value for name, value in vars(self).items() if name.startswith("code_")}

    def check(self) -> None:
        if self.reward_weights and len(self.reward_weights) != len(self.reward_fn):
            raise InputError(
                f"reward_weights has {len(self.reward_weights)} weights for {len(self.reward_fn)} functions. "
                "Give one each."
            )
        if not all(pair.count("=") == 1 for pair in self.remap_verifier):
            raise InputError(f"remap_verifier takes OLD=NEW pairs, but got {' '.join(self.remap_verifier)}.")
        for name, text in self.llm_judge_criteria.items():
            if not name.lower().startswith("general") or not isinstance(text, str) or not text.strip():
                raise InputError(
                    f"llm_judge_criteria maps names that start with general to text, but has {name}: {text!r:.60}."
                )
        if (self.llm_judge_max_context_length or math.inf) < (self.llm_judge_max_tokens or 0) + 1024:
            raise InputError(
                "llm_judge_max_context_length must be at least 1024 more than llm_judge_max_tokens. Raise it."
            )
        if self.code_api_url:
            check_url(self.code_api_url, "code_api_url", ("/test_program", "/test_program_stdio", "/run_code"))
        if self.llm_judge_model and (self.llm_judge_url or not provider_of(self.llm_judge_model)):
            check_judge_url(self.llm_judge_url or "", "llm_judge_model needs llm_judge_url")

    def unused(self) -> Iterator[Unused]:
        if not self.uses_verifiers:
            names = [
                "verifier",
                "remap_verifier",
                "verification_reward",
                "string_matcher_needs_tags",
                "llm_judge_model",
            ]
            names += ["gsm8k_needs_marker"] if self.gsm8k_needs_marker else []
            yield from self.without_effect(names, "while apply_verifiable_reward is off")
        if self.code_shown_tests_earn:
            yield from self.without_effect(["code_keep_shown_rows"], "with code_shown_tests_earn, which keeps them all")
        if self.code_api_url:
            yield from self.without_effect(["code_packages"], "with code_api_url, whose server has its own packages")
        for switch, names in _DEPENDENT_SETTINGS.items():
            if not getattr(self, switch):
                yield from self.without_effect(names, f"without {switch}")
