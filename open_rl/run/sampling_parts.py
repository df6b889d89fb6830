"""Builds the tasks, the producer and the queue from the plan. What is started, `stack` ends."""

from contextlib import ExitStack, closing

from open_rl.engines.interface import Engine
from open_rl.environments.start import start_environment
from open_rl.errors import naming
from open_rl.processes.halt import Halt
from open_rl.processes.stopwatch import Stopwatch
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.verifiers import RUN_CODE
from open_rl.run.plan import Plan
from open_rl.tasks.producer import Producer
from open_rl.tasks.queue import GroupQueue
from open_rl.tasks.sampler import Sampler
from open_rl.tasks.task import RunningTask, Task


def build_tasks(plan: Plan) -> list[Task]:
    tasks = []
    for task in plan.tasks:
        settings = task.settings
        longest_response = plan.largest_context - task.prompts.longest - task.header_tokens
        tasks.append(
            Task(
                name=task.name,
                prompts=task.prompts,
                eval_prompts=task.eval_prompts,
                weight=float(plan.share_of(task)) if settings.weight is None else settings.weight,
                sampling=task.sampling,
                settings=settings.rollout,
                filters=settings.rollout.filters(plan.config.algorithm),
                highest_reward=settings.reward.highest_reward,
                response_lengths=range(max(1, settings.reward.overlong_buffer_length), longest_response + 1),
                has_tests=not task.verifiers.used.isdisjoint(RUN_CODE),
            )
        )
    return tasks


def build_sampler(plan: Plan, engine: Engine, scorers: dict[str, Scorer], halt: Halt, stack: ExitStack) -> Sampler:
    """Builds every rank's sampler, and on the rank that has the scorers the environments and the producer."""
    if not scorers:
        return Sampler(engine, halt, None)
    rollout = plan.config.rollout
    context = min(plan.largest_context, engine.context)
    samples_in_rounds = not plan.config.engine.uses_vllm
    running = {}
    for task in plan.tasks:
        # A callback may give the task every prompt.
        under_way = rollout.num_unique_prompts_rollout * task.group_size * (rollout.async_steps + 1)
        has_reward_fn = bool(task.settings.reward.reward_fn)
        with naming(task.settings.label):
            environment = start_environment(task.episodes, context, under_way, has_reward_fn, stack, samples_in_rounds)
        running[task.name] = RunningTask(environment, scorers[task.name], *task.screens(scorers[task.name]))
    producer = Producer(engine, running, plan.config.run.seed, max(1, plan.steps))
    return Sampler(engine, halt, stack.enter_context(closing(producer)))


def build_queue(plan: Plan, stopwatch: Stopwatch) -> GroupQueue:
    return GroupQueue(build_tasks(plan), plan.config.run.seed, plan.steps, stopwatch)
