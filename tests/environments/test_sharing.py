"""Async episodes share workers, and each ends as it would alone."""

import asyncio
import random

import numpy as np
import pytest

from open_rl.processes import sharing
from tests.environments.conftest import GROUP_SEED
from tests.environments.test_conversations import results_of
from tests.support import ROOT, same_weights, traces_of
from tests.talker import COMMON

NEIGHBOURS = ROOT / "tests" / "toy_neighbours.py"


@pytest.fixture(autouse=True)
def one_shared_worker(monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_CORES", 1)


def together(*episodes):
    async def play():
        return await asyncio.gather(*episodes)

    return asyncio.run(play())


def throws(count):
    """What `Dice` shows with generators of its own."""
    python, numpy = random.Random(GROUP_SEED), np.random.RandomState(GROUP_SEED)
    return [f"{python.randrange(1000)} {python.randrange(1000)} {numpy.randint(1000)}" for _ in range(count)]


def processes_in(log, what):
    return [line.split()[1] for line in log.read_text().splitlines() if line.startswith(what)]


def test_episodes_share_a_worker_but_no_generator_and_no_time_out(stage, tmp_path):
    own = stage(environment_factory=f"{NEIGHBOURS}:Dice")
    scripts = [["go", "hurry", "end"]] * 3 + [["go", "block briefly", "end"]]
    samples = together(*(own.episode(script, log=str(tmp_path / "log")) for script in scripts))
    assert [results_of(sample) for sample in samples] == [throws(3)] * 4
    opened = processes_in(tmp_path / "log", "opened")
    assert opened == processes_in(tmp_path / "log", "closed") == [opened[0]] * 4


@pytest.mark.parametrize(
    ("how", "failure"),
    [
        ("exit", "crash"),
        ("block", "timeout"),
        ("hang", "timeout"),
        ("raise", "exception"),
        pytest.param("spin", "timeout", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_after_first_case
def test_a_bad_neighbour_costs_only_its_own_episode(stage, tmp_path, how, failure):
    own = stage(environment_factory=f"{NEIGHBOURS}:Dice", tool_timeout=0.6)
    # A script has each turn once, so a replay that asked the engine again would go wrong.
    scripts = [["go", how, "end"]] + [["go", "go", "go", "end"]] * 3
    guilty, *innocent = together(*(own.episode(script, log=str(tmp_path / "log")) for script in scripts))
    assert guilty.interaction.failure == failure
    for sample in innocent:
        assert (results_of(sample), sample.interaction.reward, sample.interaction.failure) == (throws(4), 4, None)
    own.close()
    if how not in ("exit", "spin"):
        assert sorted(processes_in(tmp_path / "log", "opened")) == sorted(processes_in(tmp_path / "log", "closed"))


def test_a_blocking_call_does_not_keep_its_neighbours_until_the_time_limit(stage, tmp_path):
    async def play():
        guilty = asyncio.create_task(own.episode(["block"], log=str(tmp_path / "log")))
        try:
            return await asyncio.wait_for(own.episode(["go", "go", "end"], log=str(tmp_path / "log")), 100)
        finally:
            guilty.cancel()

    own = stage(environment_factory=f"{NEIGHBOURS}:Dice", tool_timeout=1000)
    assert results_of(asyncio.run(play())) == throws(3)


def test_code_that_changes_its_whole_process_stops_sharing(stage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sharing, "_MOST_EXCESS_FAILURES", 2)
    own = stage(environment_factory=f"{NEIGHBOURS}:Dice")
    folders = [str(tmp_path), str(tmp_path.parent)]
    for log in (tmp_path / "first", tmp_path / "second"):
        samples = together(*(own.episode(["where", "end"], log=str(log), folder=folder) for folder in folders))
        assert [results_of(sample)[0] for sample in samples] == folders
    assert len(processes_in(tmp_path / "second", "opened")) == 2 and "a process of its own" in caplog.text


@pytest.mark.parametrize(("how", "first"), [("exit", (None, "crash")), ("global key", (2, None))])
def test_agents_keep_their_own_turns_beside_a_crash_or_a_shared_key(stage, how, first):
    own = stage(agent_fn=f"{NEIGHBOURS}:agent")
    samples = together(own.episode(["a", "a"], how=how), *(own.episode(["b" * n] * 2, how="") for n in (2, 3)))
    assert [(each.interaction.reward, each.interaction.failure) for each in samples] == [first, (4, None), (6, None)]


@pytest.mark.parametrize(("name", "shown"), [("Echo", ["a", "b"]), ("Stack", ["start a", "start b"])])
def test_an_episode_does_not_see_what_another_keeps_outside_itself(stage, name, shown):
    own = stage(environment_factory=f"{NEIGHBOURS}:{name}")
    samples = together(own.episode(["a"]), own.episode(["b"]))
    assert [results_of(sample)[0] for sample in samples] == shown


def test_agents_do_not_wait_on_one_semaphore_and_the_run_says_once_why_they_do_not_share(stage, caplog):
    async def wait_for_the_other(number):  # As the embedded engine does.
        await asyncio.wait_for(both.wait(), 20)

    both = asyncio.Barrier(2)
    caplog.set_level("INFO")
    own = stage(agent_fn=f"{NEIGHBOURS}:limited")
    own.before_turn = wait_for_the_other
    samples = together(*(own.episode([text] * 2, how="") for text in ("a", "bb")))
    assert [sample.interaction.reward for sample in samples] == [2, 4]
    assert caplog.text.count("the one Semaphore in ONE_AT_A_TIME") == 1


def test_a_run_with_crashes_in_shared_workers_has_the_bits_of_one_without_sharing(fit, talker_model):
    settings = {**COMMON, "model_name_or_path": talker_model, "reward_fn": [], "max_reward_failure_share": 1}
    alone, shared = (
        fit(**settings, environment_factory=f"{NEIGHBOURS}:{name}") for name in ("Brittle", "AsyncBrittle")
    )
    samples = traces_of(shared.output_dir, 1)
    assert 0 < sum("failure" in sample for sample in samples) < len(samples)
    assert samples == traces_of(alone.output_dir, 1) and same_weights(alone.model_dir, shared.model_dir)
