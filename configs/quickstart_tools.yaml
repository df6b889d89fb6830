# A small model learns to chain two calculator calls. It needs no data file and no GPU.
run_name: quickstart_tools
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:calculator]
dataset_mixer_eval_list: [builtin:calculator, 64]

tools: [calculator]
tool_call_names: [calc]
tool_parser_type: legacy
pass_tools_to_chat_template: false  # Each prompt has a worked example instead.
max_steps: 4

num_training_steps: 10
num_unique_prompts_rollout: 4
num_samples_per_prompt_rollout: 8
response_length: 96
learning_rate: 1.0e-5

eval_on_step_0: true
checkpoint_state_freq: 5
keep_last_n_checkpoints: 1
