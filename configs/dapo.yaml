# DAPO (Yu et al., 2025): a higher upper clip, a mean over tokens, refilled groups, and a soft length penalty.
# It trains the quickstart's task; give your own model and data as flags.
run_name: dapo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

advantage_normalization_type: standard
clip_higher: 0.28
active_sampling: true
overlong_buffer_length: 4  # The paper uses a fifth of response_length.
num_mini_batches: 2
