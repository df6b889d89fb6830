"""Gathers what the page shows from runs' folders."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from open_rl.errors import InputError
from open_rl.files import read_jsonl
from open_rl.run_folder import RunFolder, numbered
from open_rl.yaml_files import read_stored_settings

# Each chart shows the first of its metrics that a run has.
CHARTS = {
    "Reward": ["scores"],
    "Eval": ["eval/scores"],
    "Answer length": ["val/sequence_lengths"],
    "Entropy": ["sampler/entropy"],
    "Exact entropy of trained samples": ["policy/entropy_avg"],
    "KL to the reference": ["objective/kl_avg", "loss/kl_avg"],
    "Gradient norm": ["optim/grad_norm"],
    "Sampler-trainer gap": ["sampler/logprob_diff_mean"],
    "Learning rate": ["lr"],
    "Share of answers that stop": ["val/stop_rate"],
    "Critic's explained variance": ["critic/explained_variance"],
}
_ONLY_WITH_UPDATE = ("optim/grad_norm", "loss/kl_avg")  # A step that trains on nothing logs these as 0.
_TIMES = {"trainer_waiting_for_data": "sampling", "weight_sync": "weight sync"}
_MOST_POINTS = 1000
_MOST_SAMPLE_STEPS = 12
_MOST_GROUPS = 3
_LONGEST_TEXT = 4000


def page_content(folders: list[Path]) -> dict[str, Any]:
    runs = [_run(RunFolder(folder)) for folder in folders]
    names = [folder.resolve().name for folder in folders]
    for run, name, folder in zip(runs, names, folders, strict=True):
        run["name"] = name if names.count(name) == 1 else str(folder)
    settings = [run.pop("settings") for run in runs]
    every = {name: [str(each.get(name, "")) for each in settings] for run in settings for name in run}
    shown = {name: values for name, values in every.items() if len(runs) == 1 or len(set(values)) > 1}
    return {
        "runs": runs,
        "charts": [title for title in CHARTS if any(title in run["curves"] for run in runs)],
        "settings": shown,
    }


def _run(folder: RunFolder) -> dict[str, Any]:
    if not folder.metrics.is_file():
        raise InputError(f"{folder.path} has no metrics.jsonl. Give the output_dir of a run.")
    rows = [row for row in read_jsonl(folder.metrics) if isinstance(row, dict) and _is_number(row.get("step"))]
    curves = {
        title: next(filter(None, (_curve(rows, name) for name in names)), None) for title, names in CHARTS.items()
    }
    try:
        settings = read_stored_settings(folder.config) if folder.config.exists() else {}
    except yaml.YAMLError:
        raise InputError(f"{folder.config} is not valid YAML. Mend or remove it.") from None
    return {
        "steps": rows[-1]["step"] if rows else 0,
        "curves": {title: curve for title, curve in curves.items() if curve},
        "seconds": _seconds(rows),
        "samples": _samples(folder),
        "settings": settings if isinstance(settings, dict) else {},
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _curve(rows: list[dict[str, Any]], metric: str) -> dict[str, Any] | None:
    """A long curve is averaged in buckets, with their extremes, so that a spike still shows."""
    rows = [row for row in rows if _is_number(row.get(metric))]
    if metric in _ONLY_WITH_UPDATE:
        rows = [row for row in rows if row.get("batch/trained_tokens") != 0]
    if not rows or ("kl" in metric and not any(row[metric] for row in rows)):  # No reference was loaded.
        return None
    size = math.ceil(len(rows) / _MOST_POINTS)
    buckets = [rows[start : start + size] for start in range(0, len(rows), size)]
    values = [[row[metric] for row in bucket] for bucket in buckets]
    curve = {"metric": metric, "x": [bucket[-1]["step"] for bucket in buckets], "y": list(map(fmean, values))}
    if size > 1:
        return curve | {"low": list(map(min, values)), "high": list(map(max, values))}
    errors = [row.get(f"{metric}_stderr") for row in rows]
    return curve | {"error": [error if _is_number(error) else 0 for error in errors]} if any(errors) else curve


def _seconds(rows: list[dict[str, Any]]) -> dict[str, float]:
    """For an average step."""
    rows = [row for row in rows if _is_number(row.get("time/total"))]
    sums = defaultdict[str, float](float)
    for row in rows:
        for name, value in row.items():
            if name.startswith("time/") and _is_number(value):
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
        steps.append({"step": step, "groups": [_group(samples) for samples in list(groups.values())[:_MOST_GROUPS]]})
    return steps


def _group(samples: list[dict[str, Any]]) -> dict[str, Any]:
    shown: list[dict[str, Any]] = [
        {
            "text": _shortened(sample.get("completion", "")),
            "reward": sample["reward"] if _is_number(sample.get("reward")) else None,
            "cut": sample.get("finish_reason") == "length",
        }
        for sample in samples
    ]
    shown.sort(key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
    first = samples[0]
    prompt = _shortened(first.get("prompt") or f"Row {first.get('row')}")
    return {"prompt": prompt, "truth": _shortened(first.get("ground_truth") or ""), "samples": shown}


def _shortened(text: Any) -> str:
    text = str(text)
    half = _LONGEST_TEXT // 2
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    )
