"""Trains beside TRL's GRPOTrainer, with the same flags and prompts, and draws both sides' rewards.

python -m benchmarks.learning_curves curves.svg

The task is that of Hugging Face's LLM course, made small: an answer should have 50 characters.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import workloads

SEEDS = (1, 2, 3)
WINDOW = 4
"""Steps whose mean is compared, since one step's reward is mostly noise."""
FLAGS = {
    "num_generations": 8,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 32,
    "temperature": 0.9,
    "beta": 0.04,
    "learning_rate": 3e-4,
    "lr_scheduler_type": "constant",
    "bf16": False,
    "gradient_checkpointing": False,
}
_MODEL = "HuggingFaceTB/SmolLM-135M-Instruct"
_FORMS = ("Tell me about {}.", "Describe {}.", "What do you know about {}?", "Say something about {}.")
_TOPICS = "rivers bees trains clocks bread glass owls maps salt wind bridges paper tea comets wool drums"
PROMPTS = [[{"role": "user", "content": form.format(topic)}] for form in _FORMS for topic in _TOPICS.split()]


def length_reward(completions, **_):
    return [-abs(50 - len(messages[0]["content"])) for messages in completions]


def train_open_rl(seed, steps):
    import datasets

    rows = workloads.train(
        like="trl",
        model_name_or_path=_MODEL,
        dataset_mixer_list=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        reward_fn=f"{__file__}:length_reward",
        use_peft=True,
        lora_r=16,
        lora_alpha=32,
        lora_target_modules=["all-linear"],
        lora_dropout=0,
        max_steps=steps,
        seed=seed,
        **FLAGS,
    )
    return [row["scores"] for row in rows]


def train_trl(seed, steps):
    import datasets
    import peft
    import torch
    from trl import GRPOConfig, GRPOTrainer

    from open_rl.tasks.stream import PromptStream

    stream = PromptStream(PROMPTS, seed)
    per_step = FLAGS["per_device_train_batch_size"] * FLAGS["gradient_accumulation_steps"] // FLAGS["num_generations"]
    data = datasets.Dataset.from_dict({"prompt": [stream[position][1] for position in range(per_step * steps)]})
    with tempfile.TemporaryDirectory() as folder:
        plain = {"save_strategy": "no", "report_to": "none", "use_cpu": not torch.cuda.is_available()}
        plain |= {"model_init_kwargs": {"dtype": "float32"}, "shuffle_dataset": False, "logging_steps": 1}
        config = GRPOConfig(folder, max_steps=steps, seed=seed, **plain, **FLAGS)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        trainer = GRPOTrainer(_MODEL, length_reward, config, data, peft_config=lora)
        trainer.train()
    return [row["reward"] for row in trainer.state.log_history if "reward" in row]


SIDES = {"TRL": train_trl, "open_rl": train_open_rl}


def report(rewards):
    """`rewards` is by side: (seeds, steps)."""
    windows = {side: own.reshape(len(own), -1, WINDOW).mean(-1) for side, own in rewards.items()}
    print(f"{'steps':>8}{'open_rl':>10}   {'its seeds':24}TRL's seeds")
    for number, (ours, theirs) in enumerate(zip(windows["open_rl"].T, windows["TRL"].T, strict=True)):
        seeds = ("".join(f"{value:7.1f}" for value in own) for own in (ours, theirs))
        place = "within" if theirs.min() <= ours.mean() <= theirs.max() else "outside"
        print(f"{number * WINDOW + 1:5}-{(number + 1) * WINDOW:<2}{ours.mean():10.1f}  {'   '.join(seeds)}  {place}")


def drawing(rewards):
    """Returns an SVG: each side's mean as a line, over the range of its seeds."""
    steps = rewards["TRL"].shape[1]
    lowest = 20 * int(min(own.min() for own in rewards.values()) // 20)

    def x(step):
        return 60 + 560 * (step - 1) / (steps - 1)

    def y(reward):
        return 20 + 250 * reward / lowest

    def points(values):
        return [f"{x(step):.0f},{y(value):.0f}" for step, value in enumerate(values, 1)]

    parts = ['<rect width="640" height="320" fill="white"/>', '<text x="340" y="310">Step</text>']
    parts.append('<text transform="translate(16 145) rotate(-90)">Reward</text>')
    for reward in range(lowest, 1, 20):
        parts.append(f'<path d="M60 {y(reward):.0f}H620" stroke="#ddd"/>')
        parts.append(f'<text x="40" y="{y(reward) + 4:.0f}">{reward}</text>')
    parts += [f'<text x="{x(step):.0f}" y="290">{step}</text>' for step in range(WINDOW, steps + 1, WINDOW)]
    for number, ((side, own), colour) in enumerate(zip(rewards.items(), ("#c60", "#06c"), strict=True)):
        outline = " ".join(points(own.max(0)) + points(own.min(0))[::-1])
        parts.append(f'<polygon points="{outline}" fill="{colour}" opacity="0.15"/>')
        parts.append(
            f'<polyline points="{" ".join(points(own.mean(0)))}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts.append(f'<text x="570" y="{230 + 20 * number}" fill="{colour}">{side}</text>')
    style = 'font-family="sans-serif" font-size="13" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 320" {style}>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=24, help=f"A multiple of {WINDOW}.")
    parser.add_argument("--only", nargs=2, metavar=("SIDE", "SEED"), help="Train once, and print JSON.")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(SIDES[options.only[0]](int(options.only[1]), options.steps)))
        return

    def run(side, seed):
        return workloads.in_new_process("benchmarks.learning_curves", "--steps", options.steps, "--only", side, seed)

    os.environ["OMP_NUM_THREADS"] = "1"  # Runs side by side use the cores better than one run does.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {side: [pool.submit(run, side, seed) for seed in SEEDS] for side in SIDES}
    rewards = {side: np.array([each.result() for each in own]) for side, own in runs.items()}
    report(rewards)
    if options.picture:
        options.picture.write_text(drawing(rewards))


if __name__ == "__main__":
    main()
