"""`open-rl train`"""

import re
from collections.abc import Iterable

from open_rl import cluster
from open_rl.cli.flags import config_from, describe_setting, describe_settings
from open_rl.cluster import job_files
from open_rl.config import PARTS, SETTINGS
from open_rl.errors import InputError, suggest
from open_rl.files import read_jsonl
from open_rl.processes.launcher import is_first_rank
from open_rl.stored.folder import Result, RunFolder
from open_rl.terminal.output import outlasting_the_terminal

_SHOWN_ANSWERS = 3
_MOST_NEEDED = (
    *("model_name_or_path", "dataset_mixer_list", "dataset_mixer_eval_list", "verifier", "reward_fn", "output_dir"),
    *("num_training_steps", "num_unique_prompts_rollout", "num_samples_per_prompt_rollout", "response_length"),
    *("learning_rate", "use_peft"),
)


def describe_options() -> str:
    usual = "\n".join(line for name in _MOST_NEEDED for line in describe_setting(SETTINGS[name]))
    groups = "\n".join(f"  {name:12}{part.__doc__}" for name, part in PARTS.items())
    return f"What most runs need:\n{usual}\n\n`--help GROUP` shows a group of settings, and `--help all` all:\n{groups}"


def describe_group(name: str) -> str:
    if name not in (*PARTS, "all"):
        raise InputError(f"There is no group {name}.{suggest(name, PARTS)} The groups: {', '.join(PARTS)}.")
    return describe_settings(PARTS.values() if name == "all" else [PARTS[name]])


def run(arguments: list[str]) -> None:
    job_files.unpack()
    config = config_from(arguments)
    result = cluster.start(config)
    if is_first_rank():
        with outlasting_the_terminal():
            has_verifiers = all(task.reward.uses_verifiers for task in config.tasks)
            print(summary(result, has_verifiers, config.run.tasks))


def summary(result: Result, has_verifiers: bool, tasks: Iterable[str] = ()) -> str:
    """Only verifiers say what is right. Without them, this shows rewards."""
    folder = RunFolder(result.output_dir)
    lines = _held_out([row for row in read_jsonl(folder.metrics) if row.get("eval/loss") is not None])
    evals = [row for row in read_jsonl(folder.metrics) if "eval/pass_at_1" in row]
    if evals:
        ends = evals[:1] + evals[1:][-1:]
        labels = ["before" if row["step"] == 0 else "after" if row is evals[-1] else "first eval" for row in ends]
        roles = [match[1] for name in ends[-1] if (match := re.fullmatch("eval/roles/(.+)/scores", name))]
        has_verifiers = has_verifiers and not roles  # A game is neither right nor wrong.
        lines.append("Eval accuracy" if has_verifiers else "Eval reward")
        for label, row in zip(labels, ends, strict=True):
            value = f"{row['eval/pass_at_1']:.1%}" if has_verifiers else _reward(row.get("eval/scores"))
            lines.append(f"  {label} (step {row['step']}): {value}")
        for name in tasks:
            values = [_reward(row.get(f"eval/{name}/scores")) for row in ends if f"eval/{name}/pass_at_1" in row]
            lines += [f"  mean reward of {name}: {', then '.join(values)}"] if values else []
        for role in roles:
            values = [_reward(row.get(f"eval/roles/{role}/scores")) for row in ends]
            lines.append(f"  mean reward of the role {role}: {', then '.join(values)}")
        rounds = [read_jsonl(folder.evals / f"step{row['step']}.jsonl") for row in ends]
        samples = list(zip(*rounds, strict=False))
        for versions in samples[:: max(1, len(samples) // _SHOWN_ANSWERS)][:_SHOWN_ANSWERS]:
            lines.append(f"\n{_brief(versions[0]['messages'][-1]['content'])}")
            for label, sample in zip(labels, versions, strict=True):
                verdict = ("right" if sample["correct"] else "wrong") if has_verifiers else _reward(sample["reward"])
                lines.append(f"  {label} ({verdict}): {_brief(sample['completion'])}")
        lines.append("")
    if folder.report.exists():
        lines.append(f"Curves and samples are in {folder.report}")
    if folder.adapter.is_dir():
        lines.append(f"The adapter is in {folder.adapter}")
    lines.append(f"The model is in {result.model_dir}" if result.model_dir else f"The run is in {folder.path}")
    return "\n".join(lines)


def _held_out(evals: list[dict]) -> list[str]:
    """Returns the first and the last loss of SFT or DPO."""
    lines = []
    for row in evals[:1] + evals[1:][-1:]:
        accuracy = f", and {row['eval/accuracy']:.1%} of the pairs are ranked right" if "eval/accuracy" in row else ""
        lines.append(f"  step {row['step']}: {row['eval/loss']:.4f}{accuracy}")
    return ["Held-out loss", *lines, ""] if lines else []


def _reward(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3f}"


def _brief(text: str) -> str:
    """On one line, and without the control characters that would let a model write to the terminal."""
    text = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return text if len(text) <= 110 else f"{text[:50]} ... {text[-55:]}"
