# CISPO (MiniMax, 2025): the ratio is a capped weight, so no token loses its gradient.
# It trains the quickstart's task; give your own model and data as flags.
run_name: cispo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

loss_fn: cispo
advantage_normalization_type: standard
clip_higher: 4.0
num_mini_batches: 2
