"""Long episodes: what a turn costs, and prompts that are made in another process."""

import asyncio
import itertools
import json

import numpy as np
import pytest

from open_rl import RunError
from open_rl.environments import renderers, transcript
from open_rl.environments.endpoint.request import RequestReader
from tests import toy_kinds
from tests.environments.test_conversations import ECHO, hermes


def prompts_of(sample):
    return [turn.prompt.tolist() for turn in sample.turns]


def test_prompts_are_the_same_when_an_episode_moves_to_a_renderer_and_its_death_is_no_hang(stage, monkeypatch):
    """Qwen3's template drops the thinking before each new question, so every turn forks."""
    script = [*["<think>\nso\n</think>\n\nno"] * 5, "a"]
    own = stage("qwen3", environment_kind=toy_kinds.Nagging)
    expected = own.play(*script)
    assert "<think>" not in own.tokenizer.decode(expected.turns[-1].prompt)
    pool = own.environment._renderers

    async def wait_for_the_renderer(turn):
        while turn == 2 and not (pool.processes[0].is_up or pool.processes[0].failure):
            await asyncio.sleep(0.01)

    async def play():
        moved = await own.episode(script)
        assert prompts_of(moved) == prompts_of(await own.episode(script)) == prompts_of(expected)
        pool.processes[0].child.process.kill()
        with pytest.raises(RunError, match="renders episodes' prompts ended with status -9"):
            await own.episode(script)

    monkeypatch.setattr(renderers, "_SECONDS_BEFORE_RENDERERS", 0)
    own.before_turn = wait_for_the_renderer
    asyncio.run(play())


def test_a_turn_looks_only_at_what_is_new_and_all_prompts_share_one_array(stage, monkeypatch):
    looks = itertools.count()
    end_of = transcript.Transcript._end_of
    monkeypatch.setattr(transcript.Transcript, "_end_of", lambda *given: (next(looks), end_of(*given))[1])
    sample = stage(**ECHO, response_length=9000).play(*[hermes("echo", text="x")] * 30, "done")
    assert len(sample.turns) == 31 and next(looks) == 30
    assert all(np.shares_memory(turn.prompt, sample.turns[-1].prompt) for turn in sample.turns)


def test_an_agents_request_is_read_whole_whether_it_goes_on_from_the_last_or_not():
    def read(*texts):
        messages = [{"role": "user", "content": json.loads(text)} for text in texts]
        return [each["content"] for each in reader.read({"messages": messages})[1]]

    reader = RequestReader({})
    assert [read(*texts) for texts in (['"a"'], ['"a"', '"b"'], ['"a"', '"b"'], ['"c"', '"b"', '"d"'])] == [
        ["a"],
        ["a", "b"],
        ["a", "b"],
        ["c", "b", "d"],
    ]
    with pytest.raises(ValueError, match=r"messages\.3\.content"):
        read('"c"', '"b"', '"d"', "5")


def test_results_that_an_agent_sends_in_another_order_are_paired_with_their_calls_by_id():
    calls = [{"id": f"call_{name}", "function": {"name": name}} for name in ("slow", "fast")]
    results = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()} for name in ("fast", "slow")]
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "tool_calls": calls}, *results]
    _, read = RequestReader({}).read({"messages": messages})
    assert [(each["name"], each["content"]) for each in read[2:]] == [("slow", "SLOW"), ("fast", "FAST")]


def test_sampling_values_are_refused_only_if_they_would_change_the_samples():
    def read(**fields):
        return RequestReader({}).read({"messages": [{"role": "user", "content": "Why?"}], **fields})

    assert read(top_k=-1, repetition_penalty=1.0, presence_penalty=0)[1] == [{"role": "user", "content": "Why?"}]
    for fields in ({"top_k": 5}, {"repetition_penalty": 1.1}, {"stop_token_ids": [3]}):
        with pytest.raises(ValueError, match="is not supported"):
            read(**fields)
