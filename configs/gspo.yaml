# GSPO (Zheng et al., 2025): one ratio for each sample, clipped tightly.
# It trains the quickstart's task; give your own model and data as flags.
run_name: gspo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

loss_fn: gspo
advantage_normalization_type: standard
loss_denominator: sequence
clip_lower: 3.0e-4
clip_higher: 4.0e-4
num_mini_batches: 2
