"""A step's metrics: of all its groups, of each task's under `tasks/NAME/`, and of each source's under that."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean

from open_rl.data.settings import DEFAULT_TASK
from open_rl.data.sources import distinct_short_names
from open_rl.tasks.metrics import batch_metrics
from open_rl.tasks.task_queue import TaskQueue
from open_rl.types import Group


def step_metrics(
    groups: list[Group], queues: Mapping[str, TaskQueue], shares: Mapping[str, float], step: int
) -> dict[str, float]:
    metrics = _of_groups(groups, queues, step)
    if any(queue.task.settings.no_resampling_pass_rate for queue in queues.values()):
        metrics["batch/no_resampled_prompts"] = sum(len(queue.stream.solved) for queue in queues.values())
    # The one task of flat settings would only repeat the run's own metrics.
    has_named_tasks = list(queues) != [DEFAULT_TASK]
    by_task = _split(groups, lambda group: group.prompt.task)
    for name, own in by_task.items():
        if has_named_tasks:
            metrics |= _under(f"tasks/{name}/", _of_groups(own, queues, step))
        short_names = distinct_short_names(queues[name].task.prompts.sources)
        if len(short_names) > 1:
            for source, of_source in _split(own, lambda group: group.prompt.source).items():
                metrics |= _under(f"tasks/{name}/{short_names[source]}/", batch_metrics(of_source))
    if has_named_tasks:
        for name, queue in queues.items():
            metrics[f"tasks/{name}/weight"] = shares.get(name, 0.0)
            metrics[f"tasks/{name}/epoch"] = queue.position / len(queue.task.prompts)
            metrics[f"tasks/{name}/batch/sampled_prompts"] = len(by_task.get(name, ()))
    return metrics


def _of_groups(groups: list[Group], queues: Mapping[str, TaskQueue], step: int) -> dict[str, float]:
    metrics = batch_metrics(groups)
    metrics["num_steps_off_policy"] = max(step - group.began_at(each) for group in groups for each in group.samples)
    solved = []
    is_steered = False
    for group in groups:
        queue = queues[group.prompt.task]
        solved.append(queue.task.share_of_highest_reward(group))
        is_steered |= bool(queue.sampling.held) or group.sampling != queue.task.sampling
    metrics["batch/percent_solved_mean"] = fmean(solved)
    if is_steered:
        metrics["sampler/temperature"] = fmean(group.sampling.temperature for group in groups)
        metrics["sampler/top_p"] = fmean(group.sampling.top_p for group in groups)
        metrics["sampler/response_length"] = fmean(group.sampling.max_tokens for group in groups)
    return metrics


def _split(groups: list[Group], key: Callable[[Group], str]) -> dict[str, list[Group]]:
    parts = defaultdict(list)
    for group in groups:
        parts[key(group)].append(group)
    return dict(parts)


def _under(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in metrics.items()}
