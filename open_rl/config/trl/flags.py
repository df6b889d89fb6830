"""The flags of TRL 1.20's `trl grpo`, sorted by what `like trl` makes of them. A few are from older releases."""

from typing import Any

from open_rl.config.translation import Fixed

_SAME_HERE = """
model_name_or_path model_revision trust_remote_code output_dir run_name seed resume_from_checkpoint learning_rate
weight_decay adam_beta1 adam_beta2 adam_epsilon temperature chat_template_kwargs beta delta sapo_temperature_pos
sapo_temperature_neg entropy_coef reward_weights mask_truncated_completions use_bias_correction_kl
gradient_checkpointing vllm_gpu_memory_utilization vllm_tensor_parallel_size use_peft lora_r lora_alpha
lora_target_modules push_to_hub hub_private_repo wandb_project wandb_entity router_aux_loss_coef
off_policy_mask_threshold
"""
SAME_HERE = _SAME_HERE.split()
"""These are settings of ours, with the same meaning."""

RENAMED: dict[str, tuple[str, Any]] = {
    "model": ("model_name_or_path", str),
    "num_generations": ("num_samples_per_prompt_rollout", int),
    "num_generations_eval": ("eval_pass_at_k", int),
    "max_completion_length": ("response_length", int),
    "max_tool_calling_iterations": ("max_steps", int),
    "top_p": ("vllm_top_p", float),
    "top_k": ("top_k", int),
    "num_iterations": ("num_epochs", int),
    "eval_on_start": ("eval_on_step_0", bool),
    "activation_checkpointing": ("gradient_checkpointing", bool),
    "save_total_limit": ("keep_last_n_checkpoints", int),
    "log_completions": ("save_traces", bool),
    "hub_model_id": ("hf_repo_id", str),
    "hub_revision": ("hf_repo_revision", str),
    "reward_model_name_or_path": ("reward_model_path", str),
    "test_split_size": ("holdout_share", float),
}
"""For each, our setting and its type."""

_TRANSLATED = """
dataset_name dataset_config dataset_train_split dataset_test_split dataset_prompt_column datasets train_dataset
eval_dataset reward_funcs dtype torch_dtype bf16 model_init_kwargs per_device_train_batch_size
gradient_accumulation_steps generation_batch_size steps_per_generation num_processes accelerate_config max_steps
num_train_epochs loss_type importance_sampling_level epsilon epsilon_high scale_rewards sync_ref_model
ref_model_sync_steps ref_model_mixup_alpha lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio max_grad_norm
optim use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_importance_sampling_correction
vllm_importance_sampling_mode vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max
vllm_importance_sampling_cap lora_dropout disable_dropout eval_strategy eval_steps save_strategy save_steps report_to
multi_objective_aggregation
"""

# None of these can change what is learned. The last two lines belong to features whose switches are refused.
_WITHOUT_EFFECT = """
accelerator_config activation_checkpointing_kwargs attn_implementation average_tokens_across_devices batch_eval_metrics
bf16_full_eval cache_implementation data_seed dataloader_drop_last dataloader_in_order
dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
dataloader_prefetch_factor dataset_streaming ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
ddp_find_unused_parameters ddp_static_graph ddp_timeout debug deepspeed disable_tqdm do_eval do_predict do_train
ds3_gather_for_generation enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches
eval_use_gather_object fp16_full_eval fsdp fsdp_config full_determinism gradient_checkpointing_kwargs greater_is_better
hub_always_push hub_strategy ignore_bias_buffers ignore_data_skip include_for_metrics include_num_input_tokens_seen
label_names label_smoothing_factor length_column_name liger_kernel_config local_rank log_completions_hub_repo log_level
log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_dir logging_first_step
logging_nan_inf_filter logging_steps logging_strategy metric_for_best_model num_completions_to_print
overwrite_output_dir pad_to_multiple_of parallelism_config per_device_eval_batch_size prediction_loss_only project
restore_callback_states_from_checkpoint save_on_each_node save_only_model skip_memory_metrics streaming tf32
torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id
trackio_static_space_id train_sampling_strategy transformers_continuous_batching_config use_cache use_cpu
use_liger_kernel use_transformers_continuous_batching use_transformers_paged vllm_device vllm_enable_sleep_mode
vllm_group_port vllm_max_model_length vllm_model_impl vllm_server_timeout
bnb_4bit_quant_storage bnb_4bit_quant_type use_bnb_nested_quant entropy_coef_delta entropy_coef_max entropy_coef_min
entropy_target vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
"""
WITHOUT_EFFECT = _WITHOUT_EFFECT.split()


_SAMPLING = "Sampling has temperature, top_p, top_k and stop_strings. Remove it."
FIXED = {
    "fp16": Fixed(False, "Use bf16."),
    "load_in_8bit": Fixed(False, "Weights are never quantised. Remove it."),
    "load_in_4bit": Fixed(False, "Weights are never quantised. Remove it."),
    "cast_lm_head_to_fp32": Fixed(False, "The head computes in model_dtype. Remove it, or set bf16 false."),
    "min_p": Fixed(0.0, _SAMPLING),
    "repetition_penalty": Fixed(1.0, _SAMPLING),
    "generation_kwargs": Fixed(None, _SAMPLING),
    "vllm_structured_outputs_regex": Fixed(None, _SAMPLING),
    "shuffle_dataset": Fixed(True, "Prompts come in a new random order each epoch. Remove it."),
    "remove_unused_columns": Fixed(False, "Reward functions get every column. Remove it."),
    "max_prompt_length": Fixed(None, "No prompt is ever cut. max_prompt_token_length drops longer ones."),
    "system_prompt": Fixed(None, "Save it in a file, and give that as system_prompt_override_file."),
    "top_entropy_quantile": Fixed(1.0, "Every sampled token is trained on. Remove it."),
    "use_adaptive_entropy": Fixed(False, "entropy_coef is constant. Remove it."),
    "neftune_noise_alpha": Fixed(None, "No noise is added to the embeddings. Remove it."),
    "optim_args": Fixed(None, "AdamW has adam_beta1, adam_beta2 and adam_epsilon."),
    "optim_target_modules": Fixed(None, "AdamW trains every weight, or with use_peft an adapter. Remove it."),
    "auto_find_batch_size": Fixed(False, "Memory follows pack_length, whatever the batch's size. Remove it."),
    "load_best_model_at_end": Fixed(False, "The callback keep_best.py:KeepBest keeps the best model."),
    "env": Fixed(None, "Set these variables in your shell, and remove it."),
}
FIXED_WITH_LORA = {
    "use_rslora": Fixed(False, "Multiply lora_alpha by the square root of lora_r instead, which is the same."),
    "use_dora": Fixed(False, "There is only plain LoRA. Remove it."),
    "lora_target_parameters": Fixed(None, "Only linear layers are adapted. Use lora_target_modules."),
    "lora_modules_to_save": Fixed(None, "LoRA trains adapters alone. lora_target_modules can name lm_head."),
    "lora_task_type": Fixed("CAUSAL_LM", "Remove it."),
}

FLAGS = frozenset([*RENAMED, *_TRANSLATED.split(), *WITHOUT_EFFECT, *FIXED, *FIXED_WITH_LORA, "hub_token"])
