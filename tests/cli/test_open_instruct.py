"""open-instruct's users bring their flags."""

import pytest

from open_rl.cli.flags import config_from
from open_rl.config import SETTINGS, load_config
from tests.support import real_data

THEIR_SETTINGS = """
exp_name run_name output_dir seed total_episodes model_name_or_path model_revision tokenizer_name_or_path
chat_template_name system_prompt_override_file add_bos trust_remote_code model_dtype dataset_mixer_list
dataset_mixer_list_splits dataset_mixer_eval_list dataset_mixer_eval_list_splits max_prompt_token_length
sft_messages_key ground_truths_key num_unique_prompts_rollout num_samples_per_prompt_rollout response_length temperature
vllm_top_p stop_strings async_steps inflight_updates filter_zero_std_samples active_sampling no_resampling_pass_rate
apply_verifiable_reward verification_reward remap_verifier non_stop_penalty non_stop_penalty_value
mask_truncated_completions apply_r1_style_format_reward r1_style_format_reward additive_format_reward llm_judge_model
llm_judge_timeout loss_fn clip_lower clip_higher loss_denominator advantage_normalization_type num_mini_batches
num_epochs record_entropy beta kl_estimator load_ref_policy ref_policy_update_freq alpha use_rho_correction
rho_clamp_lower_bound rho_clamp_upper_bound rho_mask_lower_bound rho_mask_upper_bound rho_mask_sequence_level
use_vllm_logprobs learning_rate lr_scheduler_type warmup_ratio weight_decay max_grad_norm pack_length
per_device_train_batch_size gradient_checkpointing activation_memory_budget compile_model num_learners_per_node
num_nodes fsdp_shard_degree fsdp_num_replicas vllm_num_engines vllm_tensor_parallel_size vllm_gpu_memory_utilization
vllm_enable_prefix_caching vllm_enforce_eager single_gpu_mode local_eval_every eval_on_step_0 eval_pass_at_k eval_top_p
eval_response_length checkpoint_state_freq checkpoint_state_dir keep_last_n_checkpoints save_freq resume_from_checkpoint
save_traces push_to_hub hf_repo_id with_tracking wandb_project wandb_entity send_slack_alerts
"""


def test_their_settings_have_the_same_names_here():
    assert set(THEIR_SETTINGS.split()) <= SETTINGS.keys()


def test_the_reference_flags_are_accepted_as_they_stand_and_are_our_recipe():
    theirs = config_from(real_data("../notes/qwen3_4b_dapo_math_flags.txt").read_text().split())
    ours = load_config("qwen3_4b_dapo_math")
    theirs.check_training()
    differing = {name for name, value in theirs.values().items() if value != ours.values()[name]}
    spelled_out = {"apply_verifiable_reward", "load_ref_policy", "run_name"}
    assert differing == {"fsdp_shard_degree", "fsdp_num_replicas", "activation_memory_budget", *spelled_out}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--deepspeed_stage", 3], "fsdp_shard_degree"),
        (["--tools", "code"], "Tool use is not supported yet"),
        (["--max_steps", 5], "num_training_steps"),
        (["--code_api_url", "x"], "reward_fn"),
        (["--no_try_launch_beaker_eval_jobs_on_weka"], "hf_steps"),
    ],
)
def test_a_flag_without_meaning_here_says_what_to_use(cli, flags, advice):
    status, _, errors = cli("check", "quickstart", *flags)
    assert status == 2 and advice in errors
