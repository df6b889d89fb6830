"""Which groups a step takes, of which tasks, when some are slow or are filtered."""

import asyncio
import contextlib
import copy
import itertools
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_rl.errors import RunError
from open_rl.processes.stopwatch import Stopwatch
from open_rl.tasks.mix import Mix
from open_rl.tasks.producer import Producer
from open_rl.tasks.queue import GroupQueue
from open_rl.tasks.settings import RolloutSettings
from open_rl.tasks.stream import PromptStream
from open_rl.types import Completion
from tests.made_up_tasks import made_up_task, running
from tests.support import wait_until

STEPS = 8
SLOW = PromptStream(made_up_task(RolloutSettings(), range(2 * STEPS)).prompts, 0)[1][1].row


class Engine:
    """A slow row's samples end only when the queue has chosen to wait for them. An equal row's all score the same."""

    def __init__(self, slow=(), equal=()):
        self.slow, self.equal = slow, equal
        self.awaited = {row: asyncio.Event() for row in slow}
        self.begun = []

    async def sample(self, tokens, sampling, *, seed, episode_id, pictures):
        row = tokens[0]
        if episode_id.sample == 0:
            self.begun.append(row)
        if row in self.slow:
            await self.awaited[row].wait()
        return Completion.of([0], [0.0], "0" if row in self.equal else str(episode_id.sample), "stop")


class WatchingProducer(Producer):
    async def collect(self, pending, stopwatch):
        for row in {group.prompt.row for group in pending} & self.engine.awaited.keys():
            self.engine.awaited[row].set()
        return await super().collect(pending, stopwatch)


def reward(solution_str):
    return int(solution_str)


class Run:
    """Takes steps as the loader does."""

    def __init__(self, stack, engine, weights, prompts=2, rows=2 * STEPS, steps=STEPS, screen=None, **settings):
        settings = RolloutSettings(prompts, 2, 1, **settings)
        tasks = [
            made_up_task(settings, range(number * rows, (number + 1) * rows), name, weight)
            for number, (name, weight) in enumerate(weights.items())
        ]
        scoring = running(stack, reward)._replace(screen=screen)
        self.producer = WatchingProducer(engine, dict.fromkeys(weights, scoring), seed=0)
        stack.callback(self.producer.close)
        self.queue = GroupQueue(tasks, 0, steps, Stopwatch())
        self.metrics = []

    def take(self, edit=lambda groups: None):
        groups = []
        while counts := self.queue.missing(groups):
            groups += self.producer.run(self.queue.take(counts, self.producer)).result(20)
            edit(groups)
        return groups

    def steps(self, count, **options):
        taken = []
        for _ in range(count):
            taken.append(self.take(**options))
            self.metrics.append(self.queue.finish_step(taken[-1]))
            assert self.metrics[-1]["num_steps_off_policy"] <= self.queue.settings.most_steps_stale
        return taken


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda engine, weights=None, **settings: Run(stack, engine, weights or {"default": 1}, **settings)


def rows_of(steps):
    return [[group.prompt.row for group in groups] for groups in steps]


def counts_of(groups):
    return Counter(group.prompt.task for group in groups)


@pytest.mark.parametrize(("most_stale", "step"), [(1, 0), (None, 4), (3, 3), (100, STEPS - 1)])
def test_a_slow_group_is_overtaken_until_it_is_due_and_never_dropped(start, most_stale, step):
    rows = rows_of(start(Engine([SLOW]), async_steps=1, max_off_policy_steps=most_stale).steps(STEPS))
    assert SLOW in rows[step]
    assert sorted(row for taken in rows for row in taken) == list(range(2 * STEPS))


@pytest.mark.parametrize("between_updates", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resume_samples_an_overtaken_group_again(start, steps, between_updates):
    first, resumed = (start(Engine([SLOW]), async_steps=1, max_off_policy_steps=6) for _ in range(2))
    rows = rows_of(first.steps(steps))
    resumed.queue.load_state_dict(copy.deepcopy(first.queue.state_dict()))
    if between_updates:
        resumed.queue.replay(first.queue.samples_form(first.take()))
    rows += rows_of(resumed.steps(STEPS - steps))
    assert sorted(row for taken in rows for row in taken) == list(range(2 * STEPS))


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=4), st.integers(1, 9))
def test_no_task_is_ever_more_than_a_prompt_or_so_from_its_share(weights, prompts):
    weights = dict(zip("abcd", weights, strict=False))
    mix, owed, given_so_far = Mix(weights, prompts), {}, Counter()
    for step in range(1, 60):
        counts, _, owed = mix.next_quota(owed, weights)
        given_so_far.update(counts)
        assert given_so_far.total() == step * prompts
        for name, weight in weights.items():
            assert abs(given_so_far[name] - Fraction(weight * step * prompts, sum(weights.values()))) < 1.1


@pytest.mark.parametrize("async_steps", [0, 2])
def test_active_sampling_replaces_a_group_by_one_of_its_own_task(start, async_steps):
    hard = [row for row in range(100, 200) if row % 2]
    run = start(
        Engine(equal=hard), {"a": 1, "b": 2}, prompts=3, rows=100, active_sampling=True, async_steps=async_steps
    )
    steps = run.steps(STEPS)
    assert all(counts_of(each for each in groups if not each.is_filtered) == {"a": 1, "b": 2} for groups in steps)
    assert counts_of(itertools.chain(*steps))["b"] > 3 * STEPS
    assert sum(row["stale_results_dropped"] for row in run.metrics) == 0


@pytest.mark.parametrize("most_stale", [2, None])
def test_a_slow_task_keeps_its_share(start, most_stale):
    """Every group of the second task is unfinished until a step waits for it."""
    engine = Engine(slow=range(100, 200))

    # A step that may choose waits for whichever ends first, so here they end in their order, a little later.
    async def finish_soon(*arguments, sample=engine.sample, **options):
        row = arguments[0][0]
        if row in engine.awaited:
            asyncio.get_running_loop().call_later(0.02, engine.awaited[row].set)
        return await sample(*arguments, **options)

    engine.sample = finish_soon
    run = start(engine, {"fast": 3, "slow": 1}, rows=100, async_steps=2, max_off_policy_steps=most_stale)
    steps = run.steps(STEPS)
    assert [counts_of(steps[step] + steps[step + 1]) for step in range(0, STEPS, 2)] == [{"fast": 3, "slow": 1}] * 4


def test_new_weights_hold_from_the_first_step_whose_groups_have_not_begun(start):
    run = start(Engine(), {"a": 1, "b": 1}, rows=100, async_steps=2, max_off_policy_steps=2)
    run.steps(1)
    run.queue.mix.set_weights({"b": 0})
    assert [counts_of(groups) for groups in run.steps(4)] == [{"a": 1, "b": 1}] * 2 + [{"a": 2}] * 2
    assert [row["tasks/b/weight"] for row in run.metrics] == [0.5, 0.5, 0.5, 0, 0]


def test_the_other_tasks_go_on_when_one_has_no_row_left(start):
    run = start(Engine(), {"a": 1, "b": 1}, rows=100, async_steps=1)
    run.steps(1)
    run.queue.set_prompt_weights(dict.fromkeys(range(100), 0))
    assert [counts_of(groups) for groups in run.steps(2)] == [{"b": 1}, {"b": 2}]
    run.queue.set_prompt_weights(dict.fromkeys(range(100, 200), 0))
    assert run.take() == []


def test_the_queue_fills_before_a_step_asks(start):
    engine = Engine()
    run = start(engine, async_steps=1)
    run.steps(1)
    assert len(engine.begun) == 4
    run.producer.run(run.queue.sample_ahead(run.producer)).result()
    wait_until(lambda: len(engine.begun) == 6, seconds=20)
    run.steps(1)
    assert len(engine.begun) == 6


def test_an_equal_group_is_replaced_before_its_step_asks(start):
    stream = PromptStream(made_up_task(RolloutSettings(), range(2 * STEPS)).prompts, 0)
    engine = Engine(equal=[stream[2][1].row])
    run = start(engine, async_steps=1, active_sampling=True)
    run.steps(1)
    wait_until(lambda: len(engine.begun) == 5, seconds=20)
    assert rows_of(run.steps(1)) == [[stream[position][1].row for position in (2, 3, 4)]]


def test_a_replacement_that_was_not_needed_is_sampled_again_before_it_is_too_stale(start):
    def break_the_ties(groups):
        for group in groups:
            group.samples[0].score.reward = 5

    settings = {"async_steps": 1, "max_off_policy_steps": 1, "active_sampling": True, "active_sampling_cap": 2}
    run = start(Engine(equal=range(100)), rows=100, **settings)
    rows = []
    for _ in range(STEPS):
        rows += rows_of(run.steps(1, edit=break_the_ties))[0]
        wait_until(lambda: not run.producer._live_episodes())
    state = run.queue.state_dict()["tasks"]["default"]
    stream = run.queue.by_task["default"].stream
    assert sorted(rows) == sorted(stream[n][1].row for n in range(state["position"]) if n not in state["passed_over"])
    assert sum(row["stale_results_dropped"] for row in run.metrics) > 0


class SlowScreen:
    """Leaves these rows out, and takes its time over it."""

    def __init__(self, bad):
        self.bad = bad

    async def usable(self, prompts):
        await asyncio.sleep(0.002)
        return [prompt.row not in self.bad for prompt in prompts]

    async def prepare(self, prompts):
        pass


@pytest.mark.parametrize("settings", [{}, {"async_steps": 1}, {"async_steps": 2, "active_sampling": True}])
def test_a_row_that_is_left_out_is_never_sampled_and_the_next_takes_its_place(start, settings):
    engine = Engine(equal=range(1, 64, 5))
    run = start(engine, {"a": 1, "b": 1}, rows=32, screen=SlowScreen(range(0, 64, 3)), **settings)
    steps = run.steps(STEPS)
    assert all(row % 3 for row in engine.begun) and all(len(counts_of(groups)) == 2 for groups in steps)
    for name, queue in run.queue.by_task.items():
        drawn = [queue.stream[position][1].row for position in range(queue.position)]
        taken = [group.prompt.row for groups in steps for group in groups if group.prompt.task == name]
        assert sorted(taken) == sorted(row for row in drawn if row % 3)


def test_a_task_whose_rows_are_all_left_out_stops_the_run(start):
    with pytest.raises(RunError, match="Every row"):
        start(Engine(), screen=SlowScreen(range(64))).take()
