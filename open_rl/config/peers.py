"""TRL's and verl's settings, each with what to use here. docs/trl-and-verl.md shows the same."""

from typing import NamedTuple


class Counterpart(NamedTuple):
    ours: str
    trl: str
    """Its names, separated by spaces."""
    verl: str
    """The last parts of its dotted names."""
    note: str = ""


COUNTERPARTS = [
    Counterpart("model_name_or_path", "model", "model.path"),
    Counterpart("model_dtype", "bf16 dtype", "rollout.dtype"),
    Counterpart("dataset_mixer_list", "train_dataset dataset_name", "train_files"),
    Counterpart("dataset_mixer_eval_list", "eval_dataset", "val_files"),
    Counterpart("sft_messages_key", "", "prompt_key"),
    Counterpart("verifier_key", "", "reward_fn_key"),
    Counterpart("chat_template_kwargs", "", "apply_chat_template_kwargs"),
    Counterpart(
        "max_prompt_token_length", "", "max_prompt_length filter_overlong_prompts", "Longer prompts are dropped."
    ),
    Counterpart(
        "reward_fn", "reward_funcs", "custom_reward_function custom_reward_function.path custom_reward_function.name"
    ),
    Counterpart("reward_kwargs", "", "custom_reward_function.reward_kwargs"),
    Counterpart("num_samples_per_prompt_rollout", "num_generations", "rollout.n"),
    Counterpart(
        "num_unique_prompts_rollout",
        "generation_batch_size gradient_accumulation_steps",
        "train_batch_size",
        "It counts a step's prompts, over all learners.",
    ),
    Counterpart("response_length", "max_completion_length", "max_response_length"),
    Counterpart("tools", "", "function_tool_path tool_config_path", "Name each function, as file.py:function."),
    Counterpart(
        "max_steps",
        "max_tool_calling_iterations",
        "max_assistant_turns",
        "It counts calls. TRL's max_steps is num_training_steps.",
    ),
    Counterpart("tool_max_result_length", "", "max_tool_response_length"),
    Counterpart("agent_fn", "rollout_func", "agent_loop_config_path"),
    Counterpart("temperature", "", "rollout.temperature"),
    Counterpart("vllm_top_p", "top_p", "rollout.top_p", "It is for either engine."),
    Counterpart("top_k", "", "rollout.top_k"),
    Counterpart(
        "num_mini_batches", "steps_per_generation", "ppo_mini_batch_size", "It counts the updates, not their size."
    ),
    Counterpart("num_epochs", "num_iterations", "ppo_epochs"),
    Counterpart("clip_lower", "epsilon", "clip_ratio clip_ratio_low"),
    Counterpart("clip_higher", "epsilon_high", "clip_ratio_high"),
    Counterpart("delta", "", "clip_ratio_c"),
    Counterpart("loss_fn", "loss_type importance_sampling_level", "loss_mode", "See also loss_denominator."),
    Counterpart("dppo_divergence", "", "dppo_tv dppo_kl", "These are values of loss_mode. Set loss_fn dppo too."),
    Counterpart("score_centering", "num_sampler_logprobs", "", "It is the number of tokens, and 0 is off."),
    Counterpart("teacher_context_key", "privileged_context", "", "It names the column."),
    Counterpart("loss_denominator", "", "loss_agg_mode"),
    Counterpart("advantage_estimator", "multi_objective_aggregation", "adv_estimator", "normalize_then_sum is gdpo."),
    Counterpart("advantage_normalization_type", "scale_rewards", "norm_adv_by_std_in_grpo"),
    Counterpart("beta", "", "use_kl_loss kl_loss_coef"),
    Counterpart("kl_estimator", "", "kl_loss_type"),
    Counterpart("ref_policy_update_freq", "sync_ref_model ref_model_sync_steps", ""),
    Counterpart("alpha", "ref_model_mixup_alpha", ""),
    Counterpart("entropy_coef", "", "entropy_coeff"),
    Counterpart("use_rho_correction", "vllm_importance_sampling_correction", ""),
    Counterpart("rho_mask_upper_bound", "vllm_importance_sampling_clip_max vllm_importance_sampling_cap", ""),
    Counterpart("optim", "", "optim.optimizer"),
    Counterpart("adam_beta1", "", "optim.betas", "See also adam_beta2."),
    Counterpart("learning_rate", "", "lr"),
    Counterpart("weight_decay", "", "optim.weight_decay"),
    Counterpart("warmup_ratio", "", "lr_warmup_steps_ratio"),
    Counterpart("warmup_steps", "", "lr_warmup_steps"),
    Counterpart("min_lr_rate", "lr_scheduler_kwargs", "min_lr_ratio"),
    Counterpart("max_grad_norm", "", "grad_clip clip_grad"),
    Counterpart("num_training_steps", "", "total_training_steps"),
    Counterpart("num_train_epochs", "", "total_epochs"),
    Counterpart("pack_length", "", "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu use_dynamic_bsz"),
    Counterpart("gradient_checkpointing", "", "enable_gradient_checkpointing"),
    Counterpart("num_learners_per_node", "", "n_gpus_per_node", "Engines get the other GPUs."),
    Counterpart("num_nodes", "", "nnodes"),
    Counterpart("vllm_num_engines", "use_vllm vllm_mode", "rollout.name"),
    Counterpart("vllm_server_urls", "vllm_server_base_url vllm_server_host vllm_server_port", ""),
    Counterpart("vllm_tensor_parallel_size", "", "tensor_model_parallel_size"),
    Counterpart("vllm_gpu_memory_utilization", "", "gpu_memory_utilization"),
    Counterpart("local_eval_every", "eval_steps eval_strategy", "test_freq"),
    Counterpart("eval_on_step_0", "eval_on_start", "val_before_train"),
    Counterpart("eval_pass_at_k", "num_generations_eval", "val_kwargs.n"),
    Counterpart("checkpoint_state_freq", "save_steps save_strategy", "trainer.save_freq"),
    Counterpart("keep_last_n_checkpoints", "save_total_limit", "max_actor_ckpt_to_keep"),
    Counterpart("output_dir", "", "default_local_dir"),
    Counterpart("save_traces", "log_completions", "rollout_data_dir"),
    Counterpart("with_tracking", "report_to", "logger", "It is W&B; see also with_tensorboard."),
    Counterpart("hf_repo_id", "hub_model_id", ""),
    Counterpart("wandb_project", "", "project_name"),
    Counterpart("run_name", "", "experiment_name"),
]
_VERL_SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "data", "reward", "reward_model", "trainer")


def advice_for_peer(name: str) -> str | None:
    """Returns what to use in place of one of their settings. verl's may have hydra's `+` and any of their sections."""
    name = name.lstrip("+")
    if name.startswith("critic.") and name.endswith(".lr"):
        return "It is verl's. Use critic_learning_rate."
    for each in COUNTERPARTS:
        is_trls = name in each.trl.split()
        if is_trls or any(f".{name}".endswith(f".{theirs}") for theirs in each.verl.split()):
            return f"It is {'TRL' if is_trls else 'verl'}'s. Use {each.ours}. {each.note}".strip()
    if name.partition(".")[0] in _VERL_SECTIONS:
        return "It is verl's. Settings are flat here, and docs/trl-and-verl.md has ours beside theirs."
    return None
