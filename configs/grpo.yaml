# GRPO (Shao et al., 2024): standardised advantages, a mean within each sample, and KL to the starting model.
# It trains the quickstart's task; give your own model and data as flags.
run_name: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

advantage_normalization_type: standard
loss_denominator: sequence
clip_higher: 0.2
beta: 0.04
filter_zero_std_samples: false
num_mini_batches: 2
