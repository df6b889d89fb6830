"""Chooses a run's charts, and turns its metrics into their curves."""

import math
import re
from collections import defaultdict
from statistics import fmean
from typing import Any

Rows = list[dict[str, Any]]

# Each chart shows the first of its metrics that a run has.
CHARTS = {
    "Reward": ["scores"],
    "Eval": ["eval/scores"],
    "Share of samples that fail through the model": ["val/model_failure_rate"],
    "Share of samples lost to the machinery": ["val/machinery_failure_rate"],
    "Share of the eval that fails through the model": ["eval/model_failure_rate"],
    "Share of the eval lost to the machinery": ["eval/machinery_failure_rate"],
    "Answer length": ["val/sequence_lengths"],
    "Turns": ["val/turns"],
    "Tool calls in an episode": ["val/tool_calls"],
    "Share of calls that fail": ["val/tool_failure_rate"],
    "Seconds in tools": ["time/tools"],
    "Entropy": ["sampler/entropy"],
    "Exact entropy of trained samples": ["policy/entropy_avg"],
    "KL to the reference": ["objective/kl_avg", "loss/kl_avg"],
    "KL weight": ["beta"],
    "KL to the teacher": ["objective/teacher_kl"],
    "Gradient norm": ["optim/grad_norm"],
    "Sampler-trainer gap": ["sampler/logprob_diff_mean"],
    "Learning rate": ["lr"],
    "Temperature": ["sampler/temperature"],
    "Length limit": ["sampler/response_length"],
    "Share of answers that stop": ["val/stop_rate"],
    "Critic's explained variance": ["critic/explained_variance"],
}
_OF_EACH_TASK = {"scores": "Reward", "val/sequence_lengths": "Answer length", "weight": "Share of the prompts"}
# Our other metrics, which are left to metrics.jsonl. Whatever else a run logs is the user's own.
_NOT_SHOWN = re.compile(
    r"tasks/.+|step|episode|num_steps_off_policy|stale_results_dropped|learner_(mfu|tokens_per_second_step)"
    r"|epoch|training_step|unsolved_batch_size_ratio|objective/verifiable_reward|batch/percent_solved_mean"
    r"|val/(total_reward_groups|format_scores|advantages_(mean|min|max)|sequence_lengths_(un)?solved)"
    r"|time/(total|trainer_waiting_for_data|rewards|training|weight_sync|eval|saving|tools_in_eval)"
    r"|batch/(filtered_prompts(_zero|_solved|_nonzero|_pct)?|(no_re)?sampled_prompts|(sampled|trained|packed)_tokens)"
    r"|loss/(policy|total|value)_avg|optim/skipped_updates|policy/clipfrac_avg|sampler/(logprob_diff_max|top_p)"
    r"|critic/(lr|grad_norm|(values|returns|clipfrac)_avg)|val/(ratio|rho_(weight|clipfrac|drop_frac))"
    r"|(val|eval|eval/.+)/(sequence_lengths(_min|_max)?|stop_rate|unscored_rate|reward_failures_\w+)"
    r"|(val|eval|eval/.+)/(turns|max_steps_rate|(model|machinery)_failure_rate|tool_(calls|failure_rate|failures_\w+|results_cut))"
    r"|(eval/(.+/)?)?roles/.+/(turns|sequence_lengths|equal_rewards_rate)"
    r"|eval/(.+/)?(pass_at_\d+|scores_stderr|objective/.+)|objective/.+_correct_rate"
)
_ONLY_WITH_UPDATE = ("optim/grad_norm", "loss/kl_avg")  # A step that trains on nothing logs these as 0.
_ONLY_IF_EVER_ABOVE_ZERO = (
    *CHARTS["KL to the reference"],
    *("val/model_failure_rate", "val/machinery_failure_rate", "eval/model_failure_rate", "eval/machinery_failure_rate"),
)
_MOST_POINTS = 1000


def choose_charts(runs: list[Rows]) -> dict[str, list[str]]:
    """Returns each chart's metrics by its title: the usual ones, each eval set, each reward, and the user's own."""
    usual = {name for names in CHARTS.values() for name in names}
    logged = {name for rows in runs for row in rows for name in row}
    evals = {}
    rewards = {}
    tasks = {}
    own = {}
    for name in sorted(logged - usual):
        if match := re.fullmatch(r"eval/(.+)/scores", name):
            evals[f"Eval: {match[1]}"] = [name]
        elif match := re.fullmatch(r"roles/(.+)/scores", name):
            tasks[f"Reward of the role {match[1]}"] = [name]
        elif match := re.fullmatch(r"objective/(?!verifiable_)(.+)_reward", name):
            rewards[f"Reward: {match[1]}"] = [name]
        elif match := re.fullmatch(rf"tasks/(.+?)/({'|'.join(_OF_EACH_TASK)})", name):
            tasks[f"{_OF_EACH_TASK[match[2]]} of {match[1].removeprefix('default/')}"] = [name]
        elif not _NOT_SHOWN.fullmatch(name):
            own[f"{name} " if name in CHARTS else name] = [name]
    first = {title: CHARTS[title] for title in ("Reward", "Eval")}
    # A lone eval set or reward would only repeat the pooled curve.
    parts = [charts for charts in (rewards, evals) if len(charts) > 1]
    first |= {title: names for title, names in tasks.items() if title.startswith("Reward")}
    return first | {title: names for charts in parts for title, names in charts.items()} | CHARTS | tasks | own


def curves_of(runs: list[Rows], charts: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    """Returns the curves of one run, or the mean and range of several, at the steps that they all have."""
    curves = {
        title: next(filter(None, (_curve(runs, name) for name in names)), None) for title, names in charts.items()
    }
    return {title: curve for title, curve in curves.items() if curve}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _curve(runs: list[Rows], metric: str) -> dict[str, Any] | None:
    """A long curve is averaged in buckets, with their extremes, so that a spike still shows."""
    by_step = defaultdict(list)
    for rows in runs:
        for row in rows:
            if is_number(row.get(metric)) and not (
                metric in _ONLY_WITH_UPDATE and row.get("batch/trained_tokens") == 0
            ):
                by_step[row["step"]].append(row)
    steps = [step for step, rows in by_step.items() if len(rows) >= len(runs)]
    is_always_zero = not any(row[metric] for step in steps for row in by_step[step])
    if not steps or (is_always_zero and metric in _ONLY_IF_EVER_ABOVE_ZERO):
        return None
    size = math.ceil(len(steps) / _MOST_POINTS)
    buckets = [steps[start : start + size] for start in range(0, len(steps), size)]
    values = [[row[metric] for step in bucket for row in by_step[step]] for bucket in buckets]
    curve = {"metric": metric, "x": [bucket[-1] for bucket in buckets], "y": list(map(fmean, values))}
    if size > 1 or len(runs) > 1:
        return curve | {"low": list(map(min, values)), "high": list(map(max, values))}
    errors = [by_step[step][0].get(f"{metric}_stderr") for step in steps]
    return curve | {"error": [error if is_number(error) else 0 for error in errors]} if any(errors) else curve
