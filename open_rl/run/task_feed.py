"""The `Feed` of RL: the prompts of its tasks."""

from dataclasses import dataclass

import numpy as np

from open_rl.data.cache import READER
from open_rl.data.chat import PromptEncoder
from open_rl.data.prompts import MixedPrompts, PromptSet
from open_rl.data.settings import DEFAULT_TASK
from open_rl.run.feed import BUSY_ROW, DataFacts
from open_rl.run.task_plan import TaskPlan
from open_rl.types import shared_length

_SHORT_PROMPT = 512


@dataclass(frozen=True)
class TaskFeed:
    tasks: list[TaskPlan]
    prompts_per_step: int

    @property
    def reader(self) -> str:
        return READER

    @property
    def encoder(self) -> PromptEncoder:
        templated = (task for task in self.tasks if task.settings.data.apply_chat_template != "never")
        return next(templated, self.tasks[0]).encoder

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted({token for task in self.tasks for token in task.sampling.stop_ids}))

    @property
    def system_prompts(self) -> list[str | None]:
        return [task.encoder.system_prompt for task in self.tasks]

    @property
    def trained(self) -> DataFacts:
        return facts_of(MixedPrompts(task.prompts for task in self.tasks))

    @property
    def evaluated(self) -> DataFacts:
        return facts_of(MixedPrompts(task.eval_prompts for task in self.tasks))

    @property
    def batches_per_pass(self) -> float:
        return sum(len(task.prompts) for task in self.tasks) / self.prompts_per_step

    @property
    def longest(self) -> int:
        trained = [task for task in self.tasks if len(task.prompts)]
        return max(
            (task.prompts.longest + task.header_tokens + task.sampling.max_tokens for task in trained), default=0
        )

    def row_length(self, on_gpu: bool) -> int:
        return max(_row_length(task, on_gpu) for task in self.tasks)


def facts_of(prompts: MixedPrompts) -> DataFacts:
    description = f"{len(prompts)} tokenised prompts of {', '.join(prompts.sources) or 'no source'}"
    if (tasks := [each.task for each in prompts.sets]) not in ([], [DEFAULT_TASK]):
        description += f" in the tasks {', '.join(tasks)}"
    return DataFacts(prompts.fingerprint, description, prompts.parts)


def _row_length(task: TaskPlan, on_gpu: bool) -> int:
    prompts = task.prompts
    # A few very long prompts get rows of their own, and must not make every row need their memory.
    usual = int(np.quantile(prompts.lengths, 0.9)) if len(prompts) else 0
    longest_prompt = min(prompts.longest, max(usual, _SHORT_PROMPT)) + task.header_tokens
    # Each row computes its prompt anew. This keeps that to a quarter of the row.
    room = 3 * longest_prompt
    if not on_gpu:  # There shorter rows cost little. Rows only attend to a header that all share, so it counts half.
        room -= 3 * (_shared_tokens(prompts) + task.header_tokens) // 2
    return longest_prompt + max(task.sampling.max_tokens, room, BUSY_ROW["cuda" if on_gpu else "cpu"])


def _shared_tokens(prompts: PromptSet) -> int:
    """Returns the length of the start that evenly spaced prompts have in common."""
    tried = [prompts[index].token_array for index in range(0, len(prompts), len(prompts) // 16 + 1)]
    return min((shared_length(tried[0], each) for each in tried[1:]), default=0)
