# A small model on generated sums and differences. It needs no data file and no GPU.
run_name: quickstart
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]

num_training_steps: 20
num_unique_prompts_rollout: 16
num_samples_per_prompt_rollout: 4
response_length: 24
learning_rate: 1.0e-5

eval_on_step_0: true
local_eval_every: 10
eval_temperature: 0
checkpoint_state_freq: 10
keep_last_n_checkpoints: 1
