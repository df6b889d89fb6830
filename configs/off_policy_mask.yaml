# DeepSeek-V3.2 (arXiv 2512.02556): the nucleus is replayed, and a wrong sample far off policy is dropped.
# It trains the quickstart's task; give your own model and data as flags.
run_name: off_policy_mask
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

vllm_top_p: 0.95
off_policy_mask_threshold: 0.5
num_mini_batches: 2
