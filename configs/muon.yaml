# Muon updates the blocks' matrices, and AdamW the other weights.
# It trains the quickstart's task; give your own model and data as flags.
run_name: muon
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

optim: muon
