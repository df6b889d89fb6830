# A small vision model learns to count shapes, in pictures that are drawn for it. It needs no data file and no GPU.
run_name: quickstart_images
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
# One tile of 64 tokens for each picture. The model's default would be 17.
mm_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
dataset_mixer_list: [builtin:shapes, 160]
dataset_mixer_eval_list: [builtin:shapes, 120]

num_training_steps: 20
num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 8
response_length: 8
learning_rate: 2.0e-5

eval_on_step_0: true
local_eval_every: 10
eval_temperature: 0
checkpoint_state_freq: 10
keep_last_n_checkpoints: 1
