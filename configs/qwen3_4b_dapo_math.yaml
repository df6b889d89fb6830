# DAPO on Qwen3-4B-Base, on one node of 8 GPUs. The settings are open-instruct's, but for the split of 2 learners and
# 6 engines, which `open-rl check --gpus 8` proposes for answers of about 4,000 tokens.
exp_name: qwen3_4b_base_dapo
seed: 1
total_episodes: 128000

model_name_or_path: Qwen/Qwen3-4B-Base
chat_template_name: qwen_instruct_user_boxed_math
dataset_mixer_list: [hamishivi/DAPO-Math-17k-Processed_filtered, 1.0]
dataset_mixer_list_splits: [train]
dataset_mixer_eval_list: [allenai/aime_2025_openinstruct, 1.0, allenai/brumo_2025_openinstruct, 1.0]
dataset_mixer_eval_list_splits: [train]
max_prompt_token_length: 2048

response_length: 8192
num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 16
async_steps: 4
active_sampling: true
clip_higher: 0.272
learning_rate: 1.0e-6

pack_length: 10240
gradient_checkpointing: true
num_learners_per_node: 2
vllm_num_engines: 6

local_eval_every: 100
eval_pass_at_k: 32
eval_top_p: 0.95
save_freq: 100
checkpoint_state_freq: 100
keep_last_n_checkpoints: -1
with_tracking: true
send_slack_alerts: true
