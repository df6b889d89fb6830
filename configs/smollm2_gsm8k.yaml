# GRPO on GSM8K with a small model, for one GPU. A starting point: these values have not been tuned.
exp_name: smollm2_gsm8k
num_training_steps: 400

model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_mixer_list: ["openai/gsm8k:main"]
dataset_mixer_eval_list: ["openai/gsm8k:main", 256]
max_prompt_token_length: 512

response_length: 384
num_unique_prompts_rollout: 16
num_samples_per_prompt_rollout: 8
learning_rate: 3.0e-6
pack_length: 8192

eval_on_step_0: true
local_eval_every: 50
eval_temperature: 0
checkpoint_state_freq: 50
