# Python functions that must pass tests, run in the local sandbox. Give MBPP, or any rows for the verifier code:
#   open-rl train code --dataset_mixer_list mbpp.jsonl
run_name: code
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
holdout_share: 0.05

num_training_steps: 20
num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 4
response_length: 160
temperature: 0.7
learning_rate: 5.0e-6

eval_on_step_0: true
eval_temperature: 0
