"""Turns a run's metrics into curves."""

import itertools
import math
from collections import defaultdict
from statistics import fmean, median
from typing import Any

from open_rl.errors import InputError
from open_rl.files import read_jsonl
from open_rl.stored.folder import RunFolder

Series = dict[int, float | None]
"""One metric's values by step. None stands for a number that was not finite."""
Metrics = dict[str, Series]

UNSOLVED = "unsolved_batch_size_ratio"
_ONLY_WITH_UPDATE = ("optim/grad_norm", "loss/kl_avg", "loss/total_avg")  # A step without an update logs these as 0.
_MOST_POINTS = 1000
_SPANS = 500


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def read_metrics(folder: RunFolder) -> Metrics:
    if not folder.metrics.is_file():
        raise InputError(f"{folder.path} has no metrics.jsonl. Give the output_dir of a run.")
    rows = [row for row in read_jsonl(folder.metrics) if isinstance(row, dict) and is_number(row.get("step"))]
    metrics: Metrics = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["step"]):
        step = int(row["step"])
        for name, value in row.items():
            metrics[name][step] = value if is_number(value) else None
        if row.get("batch/trained_tokens") == 0:
            for name in row.keys() & _ONLY_WITH_UPDATE:
                metrics[name][step] = None
    return dict(metrics)


def numbers_of(series: Series) -> dict[int, float]:
    return {step: value for step, value in series.items() if value is not None}


def curve_of(metrics: Metrics, name: str, steps: range, is_long: bool) -> dict[str, Any]:
    """Returns the points to draw. A `y` of None is a gap.

    A long curve is averaged in spans of steps, with their extremes, so that a spike still shows. `steps` covers all
    runs on the page, so their spans are the same.
    """
    series = metrics[name]
    source = name
    if name.endswith(UNSOLVED):
        series = {step: None if value is None else 1 - value for step, value in series.items()}
        source = f"1 - {name}"
    if not name.startswith("eval/"):
        series = _with_gaps(series)
    if is_long:
        return {"metric": source, **_in_spans(series, steps)}
    curve: dict[str, Any] = {"metric": source, "x": list(series), "y": list(series.values())}
    if errors := _standard_errors(metrics, name):
        curve["error"] = [errors.get(step) for step in series]
    return curve


def is_long(runs: list[Metrics], name: str) -> bool:
    return any(len(metrics.get(name, ())) > _MOST_POINTS for metrics in runs)


def _with_gaps(series: Series) -> Series:
    """Marks missing steps with None, in a metric that usually comes at every step. Others are left as they are."""
    neighbours = list(itertools.pairwise(series))
    if not neighbours or median(later - earlier for earlier, later in neighbours) > 1:
        return series
    gaps: Series = {earlier + 1: None for earlier, later in neighbours if later > earlier + 1}
    return dict(sorted((series | gaps).items())) if gaps else series


def _in_spans(series: Series, steps: range) -> dict[str, list]:
    """Returns the mean and the extremes of each span of steps."""
    size = math.ceil((steps[-1] - steps[0]) / _SPANS)
    points: dict[str, list] = defaultdict(list)
    for number, own in itertools.groupby(series, key=lambda step: math.ceil(step / size)):
        in_span = list(own)
        values = [value for value in map(series.get, in_span) if value is not None]
        points["x"].append(min(number * size, steps[-1]))
        points["span"].append([in_span[0], in_span[-1]])
        points["missing"].append(len(in_span) - len(values))
        points["y"].append(fmean(values) if values else None)
        points["low"].append(min(values, default=None))
        points["high"].append(max(values, default=None))
    return points


def _standard_errors(metrics: Metrics, name: str) -> Series:
    if errors := metrics.get(f"{name}_stderr"):
        return errors
    # Where the reward is the share that is correct, the two have one error.
    reward = name.removesuffix("pass_at_1") + "scores"
    return metrics.get(f"{reward}_stderr", {}) if metrics.get(reward) == metrics[name] else {}
