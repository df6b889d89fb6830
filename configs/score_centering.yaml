# Score centering (arXiv 2609.20807): takes the drift of a stale or coarse sampler out of the gradient.
# It trains the quickstart's task; give your own model and data as flags.
run_name: score_centering
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

score_centering: 8
rho_clamp_upper_bound: 0
rho_mask_lower_bound: 0.5
rho_mask_upper_bound: 5
num_mini_batches: 2
