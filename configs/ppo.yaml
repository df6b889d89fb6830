# PPO (Schulman et al., 2017), with a critic that starts from the policy, and one sample of each prompt.
# It trains the quickstart's task; give your own model and data as flags.
run_name: ppo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer_list: [builtin:arithmetic]
dataset_mixer_eval_list: [builtin:arithmetic, 200]
eval_temperature: 0
eval_on_step_0: true
num_training_steps: 20
response_length: 24
learning_rate: 1.0e-5

advantage_estimator: gae
num_unique_prompts_rollout: 64
num_samples_per_prompt_rollout: 1
gae_lambda: 1.0
critic_learning_rate: 3.0e-5
clip_higher: 0.2
num_mini_batches: 2
