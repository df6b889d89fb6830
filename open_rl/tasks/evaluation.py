"""Samples the eval prompts and sums them up, for the eval callback and for `open-rl eval`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from open_rl.data.cells import column_key, is_blank
from open_rl.data.examples import digest_of
from open_rl.data.prompts import Prompt
from open_rl.data.settings import DEFAULT_TASK
from open_rl.data.sources import distinct_short_names
from open_rl.environments.trace import episode_fields
from open_rl.errors import RunError
from open_rl.processes.stopwatch import Stopwatch
from open_rl.tasks.metrics import named_roles, outcomes_of, role_metrics, role_rewards, sample_metrics, tool_time
from open_rl.tasks.pass_rates import PASS_RATE, PASS_RATE_TASK
from open_rl.tasks.producer import Producer
from open_rl.tasks.sample_fields import picture_fields, verdict_fields, with_processors_tokens
from open_rl.tasks.sampler import Sampler
from open_rl.tasks.task import Task
from open_rl.types import Group, Sampling, Score

# No training epoch has this number, and every round uses it, so rounds differ by their weights alone.
_EVAL_EPOCH = -1
# Not the stop ids: those are the model's own, and two models may be compared.
_STORED_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "stop_strings")


def evaluate(
    sampler: Sampler, tasks: Collection[Task], size: int, sampling_of: Callable[[Sampling], Sampling], step: int
) -> list[Group]:
    """Returns the scored groups on the first rank. Every rank must call this.

    `sampling_of` turns a task's way of sampling into its eval's.
    """

    async def job(producer: Producer) -> list[Group]:
        usable = [await _usable_prompts(task, producer) for task in tasks]
        if not any(usable):
            raise RunError(
                "Every row of the eval is left out: its tests fail their proof, or its prompt shows them all. "
                "Mend the tests, or for the second set code_keep_shown_rows."
            )
        pending = []
        for task, own in zip(tasks, usable, strict=True):
            prompts = [(_EVAL_EPOCH, prompt) for prompt in own]
            pending += producer.start(prompts, size, sampling_of(task.sampling), step, is_eval=True)
        groups = await producer.collect(pending, Stopwatch(), is_eval=True)
        scores: defaultdict[str, list[Score]] = defaultdict(list)
        for group in groups:
            scores[group.prompt.task] += [sample.score for sample in group.samples]
        producer.refuse_failures(groups, scores)
        return groups

    return sampler.run(job, "Evaluating", sum(len(task.eval_prompts) for task in tasks) * size)


async def _usable_prompts(task: Task, producer: Producer) -> list[Prompt]:
    prompts = list(task.eval_prompts)
    screen = producer.screen_of(task.name, is_eval=True)
    return list(itertools.compress(prompts, await screen.usable(prompts))) if screen else prompts


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Returns the unbiased estimate of the chance that one of k samples is correct."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def eval_metrics(groups: list[Group], prompts: int = 0) -> dict[str, float]:
    """Returns an eval's metrics: pooled under `eval/`, and below that by task, by set and by data source.

    `prompts` counts the eval's rows, with those that were left out.
    """
    sources = defaultdict(set)
    for group in groups:
        sources[group.prompt.task].add(group.prompt.source)
    short_names = {task: distinct_short_names(own) for task, own in sources.items()}
    by_prefix = defaultdict(list)
    for group in groups:
        task = group.prompt.task
        # The task of flat settings goes by its sets' names, and a named task's only set by the task's.
        path = [] if sources.keys() == {DEFAULT_TASK} else [task]
        if not path or len(sources[task]) > 1:
            path.append(short_names[task][group.prompt.source])
        if data_source := _data_source(group):
            path.append(data_source)
        for depth in range(len(path) + 1):
            by_prefix["/".join(["eval", *path[:depth], ""])].append(group)
    metrics: dict[str, float] = {}
    for prefix, own in by_prefix.items():
        metrics |= _summarise(own, prefix)
    if prompts > len(groups):
        metrics["eval/bad_rows"] = prompts - len(groups)
    return metrics | tool_time([sample for group in groups for sample in group.samples], "time/tools_in_eval")


def _data_source(group: Group) -> str | None:
    cells = (value for name, value in group.prompt.example.columns.items() if column_key(name) == "data_source")
    return next((str(value).strip() for value in cells if not is_blank(value)), None)


def _summarise(groups: list[Group], prefix: str) -> dict[str, float]:
    metrics = sample_metrics([sample for group in groups for sample in group.samples], prefix, prefix)
    size = len(groups[0].samples)
    outcomes = [outcomes_of(group) for group in groups]
    powers_of_two = [2**power for power in range(size.bit_length())]
    for k in sorted({*powers_of_two, size}):
        # A prompt that has fewer than k scored samples counts with those that it has.
        if chances := [pass_at_k(len(own), sum(own), min(k, len(own))) for own in outcomes if own]:
            metrics[f"{prefix}pass_at_{k}"] = fmean(chances)
    scored = ([sample.score.reward for sample in group.samples if sample.score.reward is not None] for group in groups)
    metrics |= _standard_error(scored, f"{prefix}scores")
    metrics |= _standard_error(outcomes, f"{prefix}pass_at_1")
    metrics |= role_metrics(groups, prefix)
    for role in named_roles(groups):
        metrics |= _standard_error([role_rewards(group, role) for group in groups], f"{prefix}roles/{role}/scores")
    return metrics


def _standard_error(values_by_prompt: Iterable[Sequence[float]], name: str) -> dict[str, float]:
    """Returns the metric's standard error over prompts, since one prompt's samples are not independent."""
    means = [fmean(values) for values in values_by_prompt if values]
    return {f"{name}_stderr": stdev(means) / math.sqrt(len(means))} if len(means) > 1 else {}


def eval_rows(groups: list[Group]) -> Iterator[dict[str, Any]]:
    """Yields a line for each sample. `analysis/stored_samples.py` reads them."""
    for group in groups:
        example = group.prompt.example
        data_source = _data_source(group)
        sampling = {name: getattr(group.sampling, name) for name in _STORED_SAMPLING}
        for sample in (with_processors_tokens(each, group.prompt) for each in group.samples):
            yield {
                "task": group.prompt.task,
                "dataset": group.prompt.source,
                **({"data_source": data_source} if data_source else {}),
                "row": group.prompt.row,
                **({"columns_digest": _columns_digest(example.columns)} if sample.interaction else {}),
                "messages": example.messages,
                **picture_fields(group.prompt),
                "ground_truth": example.given_truth,
                "prompt_tokens": sample.turns[0].prompt,
                "completion_tokens": sample.token_array,
                "completion": sample.text,
                "reward": sample.score.reward,
                "rewards": sample.score.shares,
                **({"extras": sample.score.extras} if sample.score.extras else {}),
                **verdict_fields(sample, example.opens_thinking),
                "finish_reason": sample.finish_reason,
                "sampling": sampling,
                **episode_fields(sample),
            }


def _columns_digest(columns: dict[str, Any]) -> str:
    """Tells apart the episodes whose rows differ only in what their environment reads."""
    own = {name: cell for name, cell in columns.items() if name not in (PASS_RATE, PASS_RATE_TASK)}
    return f"{digest_of(own):016x}"
