"""Gathers what the page shows from runs' folders."""

import time
from pathlib import Path
from typing import Any

from open_rl.report.charts import choose_charts, has_verdicts, is_meaningful
from open_rl.report.curves import Metrics, curve_of, is_long, numbers_of, read_metrics
from open_rl.report.pictures import small_copies
from open_rl.report.samples import training_groups
from open_rl.report.settings_table import experiments, labels, read_settings, settings_table
from open_rl.report.state import State, state_of, warnings_of
from open_rl.report.summary import summary_of
from open_rl.stored.folder import RunFolder

_TIME_LABELS = {"trainer_waiting_for_data": "sampling", "weight_sync": "weight sync"}
_MOST_CHARACTERS = 3_000_000
"""The most text of training samples on one page. Eval samples may have as much again."""


def page_content(paths: list[Path], state: State | None = None) -> dict[str, Any]:
    folders = [RunFolder(path) for path in paths]
    metrics = [read_metrics(folder) for folder in folders]
    settings = [read_settings(folder) for folder in folders]
    sections = choose_charts(metrics)
    drawn = {chart.metric for charts in sections.values() for chart in charts}
    logged_steps = [step for own in metrics for step in own.get("step", ())] or [0]
    steps = range(min(logged_steps), max(logged_steps) + 1)

    names = [path.resolve().name for path in paths]
    runs = []
    for index, label in enumerate(labels(settings)):
        own = metrics[index]
        run = _run_content(folders[index], own, settings[index], state, _MOST_CHARACTERS // len(paths))
        run["name"] = names[index] if names.count(names[index]) == 1 else str(paths[index])
        run["label"] = label
        shown = [name for name in own if name in drawn and is_meaningful(name, own)]
        run["curves"] = {name: curve_of(own, name, steps, is_long(metrics, name)) for name in shown}
        runs.append(run)
    return {
        "written": time.time(),
        "runs": runs,
        "pictures": small_copies(folders, str([[run["groups"], run["summary"]] for run in runs])),
        "experiments": experiments(settings),
        "charts": {heading: [chart._asdict() for chart in charts] for heading, charts in sections.items()},
        "settings": settings_table(settings, folders[0].read_record()),
    }


def _run_content(
    folder: RunFolder, metrics: Metrics, settings: dict[str, Any], state: State | None, most_characters: int
) -> dict[str, Any]:
    record = folder.read_record()
    groups = training_groups(folder, settings, most_characters)
    names = list(metrics)
    for group in groups:
        own_prefix = f"tasks/{group['task']}/"
        group["judged"] = has_verdicts(names, own_prefix if f"{own_prefix}scores" in metrics else "")
    return {
        "seed": str(settings.get("seed")),
        "state": state or state_of(folder, record),
        "steps": max(metrics.get("step", ()), default=0),
        "planned_steps": record.planned_steps if record else None,
        "longest_step": max(numbers_of(metrics.get("time/total", {})).values(), default=0),
        "warnings": warnings_of(folder, record),
        "summary": summary_of(folder, metrics, settings, record, most_characters),
        "seconds": _seconds(metrics),
        "groups": groups,
        "changes": [change._asdict() for change in record.changes] if record else [],
    }


def _seconds(metrics: Metrics) -> dict[str, float]:
    """Returns the seconds of an average step, by part. The tools' time is within that of sampling, and is left out."""
    totals = numbers_of(metrics.get("time/total", {}))
    if not totals:
        return {}
    seconds = {}
    for name, series in metrics.items():
        if name.startswith("time/") and not name.startswith("time/tools") and name != "time/total":
            part = name.removeprefix("time/")
            seconds[_TIME_LABELS.get(part, part)] = sum(series.get(step) or 0.0 for step in totals) / len(totals)
    return {**seconds, "other": max(0.0, sum(totals.values()) / len(totals) - sum(seconds.values()))}
