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
    """Returns what is printed after a run. Only verifiers say what is right, so without them it shows rewards."""
    folder = RunFolder(result.output_dir)
    metrics = read_jsonl(folder.metrics)
    lines = _held_out_lines([row for row in metrics if row.get("eval/loss") is not None])
    if evals := [row for row in metrics if "eval/pass_at_1" in row]:
        lines += _eval_lines(_first_and_last(evals), folder, has_verifiers, tasks)
    if folder.report.exists():
        lines.append(f"Curves and samples are in {folder.report}")
    if folder.adapter.is_dir():
        lines.append(f"The adapter is in {folder.adapter}")
    lines.append(f"The model is in {result.model_dir}" if result.model_dir else f"The run is in {folder.path}")
    return "\n".join(lines)


def _first_and_last(rows: list[dict]) -> list[dict]:
    return [rows[0], rows[-1]] if len(rows) > 1 else rows


def _eval_lines(evals: list[dict], folder: RunFolder, has_verifiers: bool, tasks: Iterable[str]) -> list[str]:
    """Returns the results of these rows of metrics side by side, and a few of their answers."""
    labels = []
    for row in evals:
        if row["step"] == 0:
            labels.append("before")
        else:
            labels.append("after" if row is evals[-1] else "first eval")
    roles = [match[1] for name in evals[-1] if (match := re.fullmatch("eval/roles/(.+)/scores", name))]
    shows_accuracy = has_verifiers and not roles  # A game is neither right nor wrong.

    lines = ["Eval accuracy" if shows_accuracy else "Eval reward"]
    for label, row in zip(labels, evals, strict=True):
        value = f"{row['eval/pass_at_1']:.1%}" if shows_accuracy else _reward(row.get("eval/scores"))
        lines.append(f"  {label} (step {row['step']}): {value}")
    for name in tasks:
        if values := [_reward(row.get(f"eval/{name}/scores")) for row in evals if f"eval/{name}/pass_at_1" in row]:
            lines.append(f"  mean reward of {name}: {', then '.join(values)}")
    for role in roles:
        values = [_reward(row.get(f"eval/roles/{role}/scores")) for row in evals]
        lines.append(f"  mean reward of the role {role}: {', then '.join(values)}")
    samples_by_eval = [read_jsonl(folder.evals / f"step{row['step']}.jsonl") for row in evals]
    return [*lines, *_answer_lines(samples_by_eval, labels, shows_accuracy), ""]


def _answer_lines(samples_by_eval: list[list[dict]], labels: list[str], shows_accuracy: bool) -> list[str]:
    """Returns a few evenly spaced prompts, each with its answer in every eval."""
    samples_by_prompt = list(zip(*samples_by_eval, strict=False))
    stride = max(1, len(samples_by_prompt) // _SHOWN_ANSWERS)
    lines = []
    for samples in samples_by_prompt[::stride][:_SHOWN_ANSWERS]:
        messages = samples[0]["messages"]  # A row has none if an environment or an agent writes its prompt.
        lines.append("")
        lines.append(_brief(messages[-1]["content"]) if messages else f"Row {samples[0]['row']}")
        for label, sample in zip(labels, samples, strict=True):
            correctness = "right" if sample["correct"] else "wrong"
            verdict = correctness if shows_accuracy else _reward(sample["reward"])
            lines.append(f"  {label} ({verdict}): {_brief(sample['completion'])}")
    return lines


def _held_out_lines(evals: list[dict]) -> list[str]:
    """Returns the first and the last loss of SFT or DPO."""
    lines = []
    for row in _first_and_last(evals):
        accuracy = f", and {row['eval/accuracy']:.1%} of the pairs are ranked right" if "eval/accuracy" in row else ""
        lines.append(f"  step {row['step']}: {row['eval/loss']:.4f}{accuracy}")
    return ["Held-out loss", *lines, ""] if lines else []


def _reward(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3f}"


def _brief(text: str) -> str:
    """Shortens a text to one line, without the control characters that would let a model write to the terminal."""
    text = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return text if len(text) <= 110 else f"{text[:50]} ... {text[-55:]}"
