# Self-distillation (arXiv 2601.19897): the model learns from itself, as it answers when it is shown the answer.
# It trains the quickstart's task; give your own model and data as flags.
run_name: self_distillation
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

teacher_context_key: answer
teacher_prompt_template: "{prompt}\nThe answer is {privileged_context}. Reply with that number alone."
distillation_topk: 20
