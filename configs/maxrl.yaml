# MaxRL (arXiv 2602.02710): advantages over the group's mean, so that hard prompts count for more.
# It trains the quickstart's task; give your own model and data as flags.
run_name: maxrl
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

advantage_estimator: maxrl
num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 8
