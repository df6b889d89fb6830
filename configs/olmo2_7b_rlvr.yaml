# GRPO on OLMo 2 7B with maths prompts, on two nodes: 6 learners and 10 engines.
# By `open-rl check --gpus 8`, that is near the best split for answers of 400 to 1,000 tokens. The rest is not tuned.
exp_name: olmo2_7b_rlvr
total_episodes: 512000

model_name_or_path: allenai/OLMo-2-1124-7B-DPO
dataset_mixer_list: [allenai/RLVR-GSM, 1.0, allenai/RLVR-MATH, 1.0]
max_prompt_token_length: 2048

response_length: 2048
num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 16
async_steps: 2
learning_rate: 5.0e-7

pack_length: 8192
num_nodes: 2
num_learners_per_node: 6
vllm_num_engines: 10

checkpoint_state_freq: 50
with_tracking: true
