"""Chooses the charts, from the metrics that the runs have logged."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from open_rl.report.curves import UNSOLVED, Metrics


class Chart(NamedTuple):
    title: str
    metric: str
    is_share: bool = False
    is_hidden_at_zero: bool = False
    """Whether the chart is left out if all its values are 0, as they are in most runs."""


def _share(title: str, metric: str) -> Chart:
    return Chart(title, metric, is_share=True)


def _failure_rate(title: str, metric: str) -> Chart:
    return Chart(title, metric, is_share=True, is_hidden_at_zero=True)


_USUAL = {
    "Answers": [
        Chart("Answer length, in tokens", "val/sequence_lengths"),
        _share("Answers that are not cut off", "val/stop_rate"),
        Chart("Entropy", "sampler/entropy"),
        Chart("Exact entropy of trained samples", "policy/entropy_avg"),
        _share("Answers in good form", "val/format_scores"),
        Chart("Turns", "val/turns"),
        Chart("Tool calls in an episode", "val/tool_calls", is_hidden_at_zero=True),
        _failure_rate("Calls that fail", "val/tool_failure_rate"),
        _failure_rate("Episodes that max_steps ends", "val/max_steps_rate"),
        Chart("Seconds in tools", "time/tools"),
        Chart("Temperature", "sampler/temperature"),
        Chart("Length limit", "sampler/response_length"),
    ],
    "What is filtered, lost or failing": [
        _share("Groups filtered for equal rewards", "batch/filtered_prompts_pct"),
        _failure_rate("Unscored samples", "val/unscored_rate"),
        Chart("Updates skipped so far", "optim/skipped_updates", is_hidden_at_zero=True),
        _failure_rate("Samples that fail through the model", "val/model_failure_rate"),
        _failure_rate("Samples lost to the machinery", "val/machinery_failure_rate"),
        Chart("Rows left out for their tests", "batch/bad_rows", is_hidden_at_zero=True),
        _failure_rate("Unscored eval samples", "eval/unscored_rate"),
        _failure_rate("Eval samples that fail through the model", "eval/model_failure_rate"),
        _failure_rate("Eval samples lost to the machinery", "eval/machinery_failure_rate"),
    ],
    "Optimisation": [
        Chart("Gradient norm", "optim/grad_norm"),
        Chart("Learning rate", "lr"),
        Chart("Sampler-trainer gap", "sampler/logprob_diff_mean"),
        Chart("KL to the reference", "objective/kl_avg", is_hidden_at_zero=True),
        Chart("KL term of the loss", "loss/kl_avg", is_hidden_at_zero=True),
        Chart("KL weight", "beta"),
        Chart("KL to the teacher", "objective/teacher_kl"),
        Chart("Critic's loss", "loss/value_avg"),
        Chart("Critic's explained variance", "critic/explained_variance"),
    ],
}
# Our other metrics, which are left to metrics.jsonl. Whatever else a run logs is the user's own.
_NOT_SHOWN = re.compile(
    r"tasks/.+|step|episode|num_steps_off_policy|stale_results_dropped|learner_(mfu|tokens_per_second_step)"
    rf"|epoch|training_step|{UNSOLVED}|batch/percent_solved_mean|(eval/(.+/)?)?objective/.+"
    r"|val/(total_reward_groups|advantages_(mean|min|max)|sequence_lengths_(un)?solved)"
    r"|time/(total|trainer_waiting_for_data|rewards|training|weight_sync|eval|saving|tools_in_eval)"
    r"|batch/(filtered_prompts(_zero|_solved|_nonzero)?|(no_re)?sampled_prompts|(sampled|trained|packed)_tokens)"
    r"|loss/(policy|teacher|total)_avg|policy/(clipfrac|off_policy_drop)_avg|sampler/(logprob_diff_max|top_p)"
    r"|critic/(lr|grad_norm|(values|returns|clipfrac)_avg)|val/(ratio|rho_(weight|clipfrac|drop_frac))"
    r"|(val|eval|eval/.+)/(sequence_lengths(_min|_max)?|stop_rate|unscored_rate|reward_failures_\w+)"
    r"|(val|eval|eval/.+)/(turns|max_steps_rate|(model|machinery)_failure_rate)"
    r"|(val|eval|eval/.+)/tool_(calls|failure_rate|failures_\w+|results_cut)"
    r"|(eval/(.+/)?)?roles/.+/(turns|sequence_lengths|equal_rewards_rate)"
    r"|eval/(.+/)?(pass_at_\d+|scores)(_stderr)?|eval/.+/(loss|accuracy|margin|chosen|rejected)|batch/(rows|tokens)"
)
_USUAL_METRICS = {chart.metric for charts in _USUAL.values() for chart in charts}


def choose_charts(runs: list[Metrics]) -> dict[str, list[Chart]]:
    """Returns the charts under their headings. Correctness always stands beside the reward."""
    logged = sorted({name for metrics in runs for name in metrics})
    sections = {"Eval": list(_eval_charts(runs, logged, "eval/")), "Training": list(_training_charts(runs, logged, ""))}
    for prefix in _part_prefixes(runs, logged, root="eval/", whole="eval/"):
        sections[f"Eval: {_name_of(prefix)}"] = list(_eval_charts(runs, logged, prefix))
    for prefix in _part_prefixes(runs, logged, root="tasks/", whole=""):
        sections[f"Training: {_name_of(prefix)}"] = list(_training_charts(runs, logged, prefix))
    sections |= _USUAL
    chosen = {chart.metric for charts in sections.values() for chart in charts}
    own = [name for name in logged if name not in chosen and not _NOT_SHOWN.fullmatch(name)]
    sections["Further metrics"] = [Chart(name, name) for name in own]

    shown = {heading: [chart for chart in charts if _has_points(runs, chart)] for heading, charts in sections.items()}
    return {heading: charts for heading, charts in shown.items() if charts}


def has_verdicts(names: list[str], prefix: str) -> bool:
    """Whether a verifier or a function has called samples right or wrong. If not, correct only means a reward of 1."""
    verdicts = ("_correct_rate", "_correct", "_acc")
    return any(name.startswith(f"{prefix}objective/") and name.endswith(verdicts) for name in names)


def is_meaningful(name: str, metrics: Metrics) -> bool:
    """Whether a run's metric is worth drawing. Correctness is not, in a run without verdicts."""
    match = re.fullmatch(rf"(.*)(pass_at_\d+|{UNSOLVED})", name)
    return match is None or has_verdicts(list(metrics), match[1])


def _eval_charts(runs: list[Metrics], logged: list[str], prefix: str) -> Iterator[Chart]:
    if has_verdicts(logged, prefix):
        yield _share("Correct", f"{prefix}pass_at_1")
    yield Chart("Reward", f"{prefix}scores")
    if has_verdicts(logged, prefix):
        for k in sorted({largest_k(metrics, prefix) for metrics in runs} - {1}):
            yield _share(f"Correct at least once in {k} (pass@{k})", f"{prefix}pass_at_{k}")
    yield Chart("Loss", f"{prefix}loss")
    yield _share("Pairs ranked rightly", f"{prefix}accuracy")
    yield from _reward_charts(runs, logged, prefix)


def largest_k(metrics: Metrics, prefix: str) -> int:
    endings = [name.removeprefix(f"{prefix}pass_at_") for name in metrics if name.startswith(f"{prefix}pass_at_")]
    return max((int(ending) for ending in endings if ending.isdecimal()), default=1)


def _training_charts(runs: list[Metrics], logged: list[str], prefix: str) -> Iterator[Chart]:
    if has_verdicts(logged, prefix):
        yield _share("Correct", prefix + UNSOLVED)
    yield Chart("Reward", f"{prefix}scores")
    if prefix:
        yield Chart("Answer length, in tokens", f"{prefix}val/sequence_lengths")
        yield _share("Share of the prompts", f"{prefix}weight")
    elif "sampler/entropy" not in logged:  # Such a run samples nothing, and its loss says how it goes.
        yield Chart("Loss", "loss/total_avg")
        yield _share("Pairs ranked rightly", "rewards/accuracy")
    yield from _reward_charts(runs, logged, prefix)


def _reward_charts(runs: list[Metrics], logged: list[str], prefix: str) -> Iterator[Chart]:
    """Yields the charts of each role, each term of the reward, and each number that a function has returned."""
    for name in logged:
        if not name.startswith(prefix) or name in _USUAL_METRICS:
            continue
        rest = name.removeprefix(prefix)
        if match := re.fullmatch(r"roles/(.+)/scores", rest):
            yield Chart(f"Reward of the role {match[1]}", name)
        elif match := re.fullmatch(r"objective/(?!verifiable_)(.+)_reward", rest):
            if not _are_same(runs, name, f"{prefix}scores"):
                yield Chart(f"Reward term: {match[1]}", name)
        elif match := re.fullmatch(r"objective/(?!verifiable_)(.+)(?<!_correct_rate)", rest):
            yield Chart(match[1], name)


def _part_prefixes(runs: list[Metrics], logged: list[str], root: str, whole: str) -> list[str]:
    """Returns the prefix of each task, set and source under `root`, but for those that only repeat a larger one.

    `whole` is the prefix of the metrics over all parts.
    """
    parts: list[str] = []
    prefixes = {match[1] for name in logged if (match := re.fullmatch(rf"({root}.+/)(scores|loss)", name))}
    for prefix in sorted(prefixes):
        if re.search(r"/roles/[^/]+/$", prefix):
            continue
        larger = [whole, *(part for part in parts if prefix.startswith(part))]
        if not any(_repeats(runs, prefix, other) for other in larger):
            parts.append(prefix)
    return parts


def _repeats(runs: list[Metrics], prefix: str, other: str) -> bool:
    names = ("scores", "pass_at_1", "scores_stderr", "sequence_lengths", "val/sequence_lengths", "loss")
    return all(_are_same(runs, prefix + name, other + name) for name in names)


def _are_same(runs: list[Metrics], name: str, other: str) -> bool:
    return all(metrics[name] == metrics.get(other) for metrics in runs if name in metrics)


def _name_of(prefix: str) -> str:
    return prefix.partition("/")[2].removeprefix("default/").removesuffix("/") or "default"


def _has_points(runs: list[Metrics], chart: Chart) -> bool:
    values = (value for metrics in runs for value in metrics.get(chart.metric, {}).values())
    return any(values) if chart.is_hidden_at_zero else any(value is not None for value in values)
