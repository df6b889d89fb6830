# GDPO (arXiv 2601.05242): each term of the reward is standardised on its own. Here they are accuracy and brevity.
# It trains the quickstart's task; give your own model and data as flags.
run_name: gdpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

advantage_estimator: gdpo
overlong_buffer_length: 8
