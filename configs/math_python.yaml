# Maths with the Python tool, for a model whose template has tools. It needs a GPU.
run_name: math_python
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_mixer_list: ["openai/gsm8k:main"]
holdout_share: 0.03

tools: [python]
tool_configs: [{timeout: 5}]
tool_max_result_length: 1000
max_steps: 5

num_training_steps: 200
num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 8
max_prompt_token_length: 512
response_length: 2048
learning_rate: 1.0e-6

eval_on_step_0: true
local_eval_every: 25
eval_temperature: 0
