"""How long learners and engines idle when a few answers are very long. Part of `benchmarks.scale`.

The queue, producer and scorer are the real ones. Sampling and training are waits, in proportion to the tokens.
"""

import asyncio
import contextlib
import time

import numpy as np

from open_rl.processes.stopwatch import Stopwatch
from open_rl.tasks.producer import Producer
from open_rl.tasks.queue import GroupQueue
from open_rl.tasks.settings import RolloutSettings
from open_rl.types import Completion
from tests.made_up_tasks import made_up_task, running

PROMPTS, GROUP, STEPS, EDGE_STEPS = 16, 8, 90, 16
MEDIAN, LONGEST = 2000, 32_768
PLACES = PROMPTS * GROUP  # Samples that the engines decode at once.
# A step then takes about a second. In a much shorter one, our own milliseconds for each group would count as the tail.
TOKEN_SECONDS = 3e-4


class WaitingEngine:
    """Lengths are log-normal: partly by prompt, and partly by sample. Requests get a place in their order."""

    def __init__(self):
        self.places = asyncio.Semaphore(PLACES)
        self.spans = []

    async def sample(self, tokens, sampling, *, seed, episode_id, pictures):
        spread = 0.8 * np.random.default_rng(tokens).normal() + 0.5 * np.random.default_rng(seed).normal()
        length = int(np.clip(MEDIAN * np.exp(spread), 1, LONGEST))
        async with self.places:
            started = time.perf_counter()
            self.spans.append((started, started + length * TOKEN_SECONDS))
            await asyncio.sleep(length * TOKEN_SECONDS)
        return Completion.of(np.zeros(length, np.int32), np.zeros(length, np.float32), "", "stop")


def reward(solution_str):
    return 0


def run(learners_share, max_off_policy_steps):
    """`learners_share` is the learners' work over the engines'. Steps that fill or drain the queue are left out."""
    settings = RolloutSettings(PROMPTS, GROUP, LONGEST, async_steps=4, max_off_policy_steps=max_off_policy_steps)
    task = made_up_task(settings, range(PROMPTS * STEPS))
    queue = GroupQueue([task], 0, STEPS, Stopwatch())
    engine = WaitingEngine()
    ends, training, lags, rows = [], [], [], []
    with contextlib.ExitStack() as stack:
        producer = stack.enter_context(contextlib.closing(Producer(engine, {task.name: running(stack, reward)}, 0)))
        for step in range(STEPS):
            groups = producer.run(queue.take(queue.missing([]), producer)).result()
            queue.finish_step(groups)
            tokens = sum(sample.length for group in groups for sample in group.samples)
            training.append(learners_share * tokens * TOKEN_SECONDS / PLACES)
            time.sleep(training[-1])
            ends.append(time.perf_counter())
            lags += [step - group.policy_step for group in groups]
            rows += [group.prompt.row for group in groups]
    assert sorted(rows) == list(range(len(task.prompts))), "a group was dropped, or trained on twice"
    start, end = ends[EDGE_STEPS - 1], ends[-EDGE_STEPS - 1]
    learners = sum(training[EDGE_STEPS:-EDGE_STEPS]) / (end - start)
    engines = np.diff(np.clip(engine.spans, start, end)).sum() / PLACES / (end - start)
    print(
        f"Learners' work {learners_share:g} of the engines', max_off_policy_steps {settings.most_steps_stale}: "
        f"learners idle {1 - learners:.0%}, engines {1 - engines:.0%}; a step is {1 / max(learners, engines):.2f} "
        f"times the busier side's work; staleness {np.mean(lags):.1f} on average, and at most {max(lags)}",
        flush=True,
    )


def tail():
    for learners_share in (0.5, 1, 2):
        for max_off_policy_steps in (4, None):  # In order, and by default.
            run(learners_share, max_off_policy_steps)
