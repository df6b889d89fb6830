# DPPO (arXiv 2602.04879): a token's probability may move only so far from the sampler's.
# It trains the quickstart's task; give your own model and data as flags.
run_name: dppo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

loss_fn: dppo
use_vllm_logprobs: true
num_mini_batches: 2
