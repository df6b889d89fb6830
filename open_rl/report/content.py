"""Gathers what the page shows from runs' folders."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from open_rl.data.settings import DEFAULT_TASK
from open_rl.errors import InputError
from open_rl.files import read_jsonl
from open_rl.report.curves import Rows, choose_charts, curves_of, is_number
from open_rl.stored.config_file import resolved_settings
from open_rl.stored.folder import RunFolder, numbered

T = TypeVar("T")
# Runs that differ in nothing else than these, and their seed, are repeats of one experiment.
_NAMES = ("exp_name", "run_name", "output_dir", "checkpoint_state_dir", "hf_repo_id")
_TIMES = {"trainer_waiting_for_data": "sampling", "weight_sync": "weight sync"}
_MOST_SAMPLE_STEPS = 12
_MOST_GROUPS = 3
_LONGEST_TEXT = 4000


def page_content(folders: list[Path]) -> dict[str, Any]:
    metrics = [_metrics(RunFolder(folder)) for folder in folders]
    settings = [_with_tasks_spread_out(resolved_settings(RunFolder(folder))) for folder in folders]
    charts = choose_charts(metrics)
    names = [folder.resolve().name for folder in folders]
    runs: list[dict[str, Any]] = [
        {
            "name": name if names.count(name) == 1 else str(folder),
            "steps": rows[-1]["step"] if rows else 0,
            "curves": curves_of([rows], charts),
            "seconds": _seconds(rows),
            "samples": _samples(RunFolder(folder)),
            "changes": _changes(RunFolder(folder)),
        }
        for name, folder, rows in zip(names, folders, metrics, strict=True)
    ]
    repeats = [
        {
            "name": f"mean of {', '.join(runs[index]['name'] for index in members)}",
            "members": members,
            "curves": curves_of([metrics[index] for index in members], charts),
        }
        for members in _repeats(settings)
    ]
    every = {name: [str(each.get(name, "")) for each in settings] for run in settings for name in run}
    return {
        "runs": runs,
        "repeats": repeats,
        "charts": [title for title in charts if any(title in run["curves"] for run in runs)],
        "settings": {name: values for name, values in every.items() if len(runs) == 1 or len(set(values)) > 1},
    }


def _with_tasks_spread_out(settings: dict[str, Any]) -> dict[str, Any]:
    tasks = settings.pop("tasks", None) or {}
    return settings | {f"tasks.{task}.{name}": value for task, own in tasks.items() for name, value in own.items()}


def _repeats(settings: list[dict[str, Any]]) -> list[list[int]]:
    """Returns the indices of each set of runs that differ only in their seed."""
    alike = defaultdict(list)
    for index, own in enumerate(settings):
        alike[repr({name: value for name, value in own.items() if name not in (*_NAMES, "seed")})].append(index)
    return [members for members in alike.values() if len({str(settings[each].get("seed")) for each in members}) > 1]


def _metrics(folder: RunFolder) -> Rows:
    if not folder.metrics.is_file():
        raise InputError(f"{folder.path} has no metrics.jsonl. Give the output_dir of a run.")
    return [row for row in read_jsonl(folder.metrics) if isinstance(row, dict) and is_number(row.get("step"))]


def _changes(folder: RunFolder) -> list[dict[str, Any]]:
    record = folder.read_record()
    return [change._asdict() for change in record.changes] if record else []


def _seconds(rows: list[dict[str, Any]]) -> dict[str, float]:
    """For an average step. The tools' time is no part of its own: it passes while the trainer waits for samples."""
    rows = [row for row in rows if is_number(row.get("time/total"))]
    sums = defaultdict[str, float](float)
    for row in rows:
        for name, value in row.items():
            if name.startswith("time/") and not name.startswith("time/tools") and is_number(value):
                sums[_TIMES.get(name[5:], name[5:])] += value / len(rows)
    total = sums.pop("total", 0.0)
    return {**sums, "other": max(0.0, total - sum(sums.values()))}


def _samples(folder: RunFolder) -> list[dict[str, Any]]:
    files = list((numbered(folder.samples) or numbered(folder.traces)).items())
    count = min(len(files), _MOST_SAMPLE_STEPS)
    steps = []
    for step, path in (files[round(n * (len(files) - 1) / max(count - 1, 1))] for n in range(count)):
        groups = defaultdict(list)
        for sample in read_jsonl(path):
            groups[sample.get("group")].append(sample)
        shown = few_of_each(list(groups.values()), lambda samples: samples[0].get("task"))
        steps.append({"step": step, "groups": [_group(samples) for samples in shown]})
    return steps


def few_of_each(groups: list[T], task_of: Callable[[T], object]) -> list[T]:
    """Returns the first few groups of a run's only task, or the first two of each of its tasks."""
    by_task = defaultdict(list)
    for group in groups:
        by_task[task_of(group)].append(group)
    most = _MOST_GROUPS if len(by_task) == 1 else 2
    return [group for own in by_task.values() for group in own[:most]]


def _group(samples: list[dict[str, Any]]) -> dict[str, Any]:
    shown: list[dict[str, Any]] = [
        {
            "text": _shortened(sample.get("completion", "")),
            "reward": sample["reward"] if is_number(sample.get("reward")) else None,
            **({"roles": _role_rewards(sample["roles"])} if sample.get("roles") else {}),
            "cut": sample.get("finish_reason") == "length",
            **({"conversation": _conversation(sample)} if "conversation" in sample else {}),
        }
        for sample in samples
    ]
    shown.sort(key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
    first = samples[0]
    prompt = _shortened(first.get("prompt") or f"Row {first.get('row')}")
    task = {} if first.get("task", DEFAULT_TASK) == DEFAULT_TASK else {"task": str(first["task"])}
    return {**task, "prompt": prompt, "truth": _shortened(first.get("ground_truth") or ""), "samples": shown}


def _role_rewards(roles: dict[str, float | None]) -> str:
    return ", ".join(f"{role} {reward:.3g}" for role, reward in roles.items() if reward is not None)


def _conversation(sample: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns an episode's messages, each with whether it was trained on."""
    opening = [{"role": "opening", "content": sample["opening"]}] if sample.get("opening") else []
    failure = [{"role": "failure", "content": sample["failure"]}] if "failure" in sample else []
    untrained = [role for role, reward in sample.get("roles", {}).items() if reward is None]
    return [
        {
            "role": message["role"] + (f" ({message['seat']})" if "seat" in message else ""),
            "text": _shortened(message.get("sampled", message["content"])),
            "trained": "sampled" in message
            and bool(sample.get("trained_tokens"))
            and message.get("seat") not in untrained,
        }
        for message in [*opening, *sample["conversation"], *failure]
    ]


def _shortened(text: Any) -> str:
    text = str(text)
    half = _LONGEST_TEXT // 2
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    )
