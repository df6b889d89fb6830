"""The presets of `like`: ordinary settings that give another trainer's defaults, and its reading of data."""

from typing import Any

_BOTH: dict[str, Any] = {
    "prefer_prompt_column": True,
    "raw_reward_arguments": True,
    "response_length": 512,
    "clip_higher": 0.2,
    "advantage_normalization_type": "standard",
    "filter_zero_std_samples": False,
}
PRESETS: dict[str, dict[str, Any]] = {
    "open-instruct": {
        "total_episodes": 100_000,
        "vllm_num_engines": 1,
        "async_steps": 8,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "linear",
        "beta": 0.05,
        "load_ref_policy": True,
        "verification_reward": 10.0,
        "no_resampling_by_reward": True,
        "string_matcher_needs_tags": True,
        "loose_format_check": True,
        "llm_judge_temperature": 1.0,
        "llm_judge_max_tokens": 2048,
        "llm_judge_max_context_length": 8192,
        "max_steps": 5,
        "tool_parser_type": "legacy",
        "reward_aggregator": "last",
        "wandb_project": "open_instruct_internal",
    },
    "trl": {
        **_BOTH,
        "apply_chat_template": "messages",
        "last_assistant_turn": "continue",
        "max_prompt_token_length": 1_000_000,  # It has no limit.
        "num_samples_per_prompt_rollout": 8,
        "lr_scheduler_type": "linear",
    },
    "verl": {
        **_BOTH,
        "last_assistant_turn": "keep",
        "gsm8k_needs_marker": True,
        "max_prompt_token_length": 512,
        "weight_decay": 0.01,
    },
}
