"""What it means for a run when one of its inputs changes between two starts."""

import enum


class Effect(enum.IntEnum):
    """From the mildest to the strongest. Every change from `NOTED` up is recorded, and marked in the report."""

    NONE = enum.auto()
    """Names, places, speed and memory."""
    NOTED = enum.auto()
    """Not a choice of another experiment, though numbers may differ: another machine, a later release, more steps."""
    RESULT = enum.auto()
    """The same is learned, but the run's metrics or its upload differ. From here up, a finished run refuses it."""
    REPAIR = enum.auto()
    """It may change what is learned, but it is also how a run that has failed gets mended."""
    LEARNING = enum.auto()
    """Another experiment. Without `output_dir`, it gets a folder of its own."""
    FIXED = enum.auto()
    """A run's folder never goes on with it."""


MODEL = "model_name_or_path"
LORA = "use_peft"
DATA = "dataset_mixer_list"
EVAL_DATA = "dataset_mixer_eval_list"
SEED = "seed"
OBJECTIVE = "objective"
BATCH_SIZES = ("train_batch_size", "train_batch_tokens")
REFERENCE = "ref_model_name_or_path"
TEMPLATE = "chat_template_name"
TOKENIZER = "tokenizer_name_or_path"
SYSTEM_PROMPT = "system_prompt_override_file"
STOP_IDS = "stop ids"
VARIABLES_OF = "variables of "
"""With a setting's name, this names what the setting has read with `${env:NAME}`."""

OF_CONTENTS = {
    **dict.fromkeys([MODEL, LORA, DATA, SEED, TEMPLATE, TOKENIZER, SYSTEM_PROMPT, STOP_IDS], Effect.FIXED),
    EVAL_DATA: Effect.RESULT,
}
"""The effect of another content. For an unlisted input, it is `REPAIR` under the same name, else `LEARNING`."""

READING = (
    *("sft_messages_key", "ground_truths_key", "verifier_key", "prefer_prompt_column", "last_assistant_turn"),
    *("apply_chat_template", "add_bos", "max_prompt_token_length", "holdout_share", "hold_out_eval"),
    *("filter_eval_rows", "template_columns", "show_choices", "show_passage"),
    *("max_seq_length", "truncate_long_rows", "completion_key", "assistant_only_loss", "min_reward"),
)
"""The settings that decide which prompts are made of the raw rows."""

# Whatever these change shows in a content.
_SEEN_IN_CONTENTS = (
    *(*OF_CONTENTS.keys() - {STOP_IDS}, *READING, "model_revision", "tokenizer_revision"),
    *("dataset_mixer_list_splits", "dataset_mixer_eval_list_splits", "lora_r", "lora_alpha", "lora_target_modules"),
)
_NAMES_AND_FILES = (
    *("exp_name", "run_name", "output_dir", "save_traces", "rollouts_save_path", "save_freq", "checkpoint_state_freq"),
    *("checkpoint_state_dir", "keep_last_n_checkpoints", "resume_from_checkpoint", "with_tracking", "wandb_project"),
    *("wandb_entity", "wandb_group_name", "with_tensorboard", "send_slack_alerts", "try_auto_save_to_beaker"),
    *("hub_private_repo", "hf_repo_overwrite", "llm_judge_key_variable", "remote_checkpoint_dir"),
)
_SPEED_AND_MEMORY = (
    *("pack_length", "per_device_train_batch_size", "gradient_checkpointing", "activation_memory_budget"),
    *("compile_model", "num_learners_per_node", "num_nodes", "fsdp_shard_degree", "fsdp_num_replicas"),
    *("tensor_parallel_degree", "sequence_parallel_size", "kv_cache_gib", "cuda_graphs", "vllm_num_engines"),
    *("vllm_server_urls", "vllm_tensor_parallel_size", "vllm_gpu_memory_utilization", "vllm_enable_prefix_caching"),
    *("vllm_enforce_eager", "single_gpu_mode", "pool_size", "reward_workers", "reward_model_device"),
    "llm_judge_concurrency",
    "code_api_concurrency",
    "expert_parallel_degree",
)
OF_REPEATS = {SEED, "hf_repo_id", *_NAMES_AND_FILES, *_SPEED_AND_MEMORY} - {"resume_from_checkpoint"}
"""Runs that differ in nothing else are repeats of one experiment."""
# These only decide whether a run may start or go on.
_GUARDS = (
    *(
        "trust_remote_code",
        "ignore_config_fields",
        "try_untested_family",
        "ignore_images",
        "code_max_bad_row_share",
        "sole_environment_is_default",
        "vllm_timeout",
        "vllm_startup_timeout",
    ),
    *("vllm_max_restarts", "max_logprob_gap", "max_reward_failure_share", "max_skipped_updates"),
)
_MEASURING = (
    *("local_eval_every", "eval_on_step_0", "eval_pass_at_k", "eval_temperature", "eval_top_p", "eval_response_length"),
    *("record_entropy", "push_to_hub", "hf_repo_id", "hf_repo_revision", "code_keep_shown_rows"),
)
_MACHINERY = (
    *("reward_timeout", "tool_timeout", "llm_judge_url", "llm_judge_timeout", "llm_judge_retries", "code_api_url"),
    *("code_api_timeout", "code_api_retries", "max_position_embeddings", "environment_python"),
)
OF_SETTINGS = {
    **dict.fromkeys([*_SEEN_IN_CONTENTS, *_NAMES_AND_FILES, *_SPEED_AND_MEMORY, *_GUARDS], Effect.NONE),
    **dict.fromkeys(["num_training_steps", "total_episodes", "num_train_epochs", "last_step_updates"], Effect.NOTED),
    **dict.fromkeys(["engine", "vllm_extra_args"], Effect.NOTED),
    **dict.fromkeys(_MEASURING, Effect.RESULT),
    **dict.fromkeys(_MACHINERY, Effect.REPAIR),
    **dict.fromkeys(["chat_template_kwargs", "optim", "train_vision_tower", OBJECTIVE, *BATCH_SIZES], Effect.FIXED),
}

_WATCHING_CALLBACKS = (
    *("gap_guard", "beaker_result", "traces", "checkpointer", "wandb", "tensorboard", "slack", "beaker", "report"),
    *("progress", "health", "timing", "remote_copy"),
)
OF_CALLBACKS = {
    **dict.fromkeys(_WATCHING_CALLBACKS, Effect.NONE),
    **dict.fromkeys(["eval", "hf_export", "metrics"], Effect.RESULT),
}
"""For a built-in callback that is reconfigured or switched off."""

WATCHERS = ("on_export.py:OnExport", "keep_best.py:KeepBest")
"""The shipped callbacks that leave training alone."""


def of_setting(name: str) -> Effect:
    """Returns the effect of changing a setting. For unlisted ones, and the user's callbacks, it is `LEARNING`."""
    if name.startswith("callbacks."):
        return OF_CALLBACKS.get(name.split(".")[1], Effect.LEARNING)
    return OF_SETTINGS.get(own_name(name), Effect.LEARNING)


def own_name(name: str) -> str:
    """Returns SETTING for `tasks.NAME.SETTING`, and any other name as it is."""
    return name.rpartition(".")[2] if name.startswith("tasks.") else name
