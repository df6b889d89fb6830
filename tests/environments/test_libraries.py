"""Our side of `openenv:URL` and `verifiers:ID`. tests/libraries has the libraries themselves."""

import asyncio
import sys

import pytest

from open_rl import InputError
from open_rl.config import load_config
from open_rl.config.notices import tell_of_left_out
from open_rl.environments.openenv_text import instruction_for, read_action, show_observation
from open_rl.processes import retrying
from tests.environments.conftest import GROUP_SEED
from tests.environments.test_conversations import hermes, results_of
from tests.environments.test_environments import together
from tests.support import ROOT, traces_of
from tests.toy_openenv import MOVE, walk_server

CODE = {"properties": {"metadata": {}, "code": {"type": "string", "description": "A program."}}, "required": ["code"]}
POINT = {"properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["x", "y"]}
DIRECTION = {"properties": {"to": {"$ref": "#/$defs/To"}}, "required": ["to"], "$defs": {"To": {"enum": ["UP"]}}}


@pytest.fixture(autouse=True)
def short_pauses():
    usual = list(retrying.PAUSES)
    retrying.PAUSES[:] = [0.05] * len(usual)
    yield
    retrying.PAUSES[:] = usual


@pytest.mark.parametrize(
    ("schema", "text", "action"),
    [
        (MOVE, " 2\n", {"steps": 2}),
        (MOVE, 'Not {"steps": 1} {but}\n```json\n{"steps": 2}\n```', {"steps": 2}),
        (POINT, '{"x": {"y": 1}, "y": 2} it is', {"x": {"y": 1}, "y": 2}),
        (DIRECTION, "UP", {"to": "UP"}),
        (CODE, "42", {"code": "42"}),
        (CODE, 'print({"code": 1})', {"code": 'print({"code": 1})'}),
        (CODE, '{"code": "pass"}', {"code": "pass"}),
    ],
)
def test_how_a_turn_becomes_an_action(schema, text, action):
    assert read_action(text, schema) == action


def test_what_the_model_is_shown_of_a_server():
    assert show_observation({"board": [1], "hint": None, "metadata": {"answer": 4}}) == '{"board": [1]}'
    assert show_observation({"question": "Why?", "score": None}) == "Why?"
    assert show_observation({"question": None, "metadata": {"answer": 4}}) == ""
    assert instruction_for(CODE) == "Your whole reply is sent as `code`. A program."
    assert '"enum": ["UP"]' in instruction_for(DIRECTION) and "metadata" not in instruction_for(MOVE)


def test_openenv_episodes_their_places_and_whose_failure_it_is(stage):
    with walk_server(capacity=1, heartbeat=1) as first, walk_server(capacity=3) as second:
        own = stage(environment_factory=f"openenv:{first.url},{second.url}/", environment_kwargs={"size": 5})
        assert own.most_episodes == 2
        won, refused = together(own, ['<think>{"steps": 3}?</think>1', '{"steps": 2}'], ["1", "far"], level="easy")
        assert (results_of(won), won.interaction.reward) == (['{"at": 1}', '{"at": 3}'], 0.75)
        assert won.interaction.opening.startswith('{"at": 0}\n\nReply with one action')
        assert (refused.interaction.reward, refused.interaction.is_models_failure) == (-0.25, True)
        for server in (first, second):
            assert server.resets == [{"size": 5, "level": "easy", "seed": GROUP_SEED, **own.row}]

        first.drops = second.drops = 1
        assert [sample.interaction.reward for sample in together(own, ["3"], ["3"])] == [1, 1]
        # A server hangs up on a client that answers no ping while the model is sampling.
        first.resets.clear(), second.resets.clear()
        own.delay = 2
        assert [sample.interaction.reward for sample in together(own, ["3"], ["3"], seed=4)] == [1, 1]
        assert [reset["seed"] for reset in first.resets + second.resets] == [4, 4]
        assert first.sessions == second.sessions == 0
    own.delay = 0
    lost = own.play("3")
    assert (lost.interaction.failure, lost.interaction.is_models_failure) == ("service", False)
    with pytest.raises(InputError, match="No OpenEnv server answers"):
        stage(environment_factory=f"openenv:{first.url}")


def test_an_openenv_servers_tools(stage):
    with walk_server(has_tools=True) as server:
        own = stage(environment_factory=f"openenv:{server.url}")
        sample = own.play(hermes("walk", steps="x"), hermes("walk", steps="1"), hermes("walk", steps=2), "unused")
    assert results_of(sample) == ["Error: steps is a number", "at 1", "at 3"]
    assert (sample.interaction.opening, sample.interaction.reward) == ("Walk.", 0.75)
    prompt = own.tokenizer.decode(sample.turns[0].prompt)
    assert "Walks on." in prompt and "Why?\n\nWalk.<|im_end|>" in prompt


@pytest.fixture
def toy_python(tmp_path):
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{ROOT}/tests/toy_verifiers.py" "$@"\n')
    path.chmod(0o755)
    return {"environment_factory": "verifiers:toy", "environment_python": str(path)}


def test_a_taskset_brings_the_rows_of_training_and_eval(fit, toy_python, talker_model):
    result = fit(
        **toy_python,
        model_name_or_path=talker_model,
        environment_kwargs='{"count": 4}',
        dataset_mixer_list=[],
        dataset_mixer_eval_list=["builtin:environment", 1],
        reward_fn=[],
        num_training_steps=1,
    )
    trained = set()
    for sample in traces_of(result.output_dir, 1):
        task = int(sample["prompt"].partition("Task ")[2][0])
        assert task <= sample["reward"] < task + 1
        trained.add(task)
    assert sorted([*trained, int(result.metrics["eval/scores"])]) == [0, 1, 2, 3]
    assert result.metrics["objective/environment_reward_task"] == pytest.approx(sum(trained) / 3)


def test_whose_failure_it_is_in_verifiers(stage, toy_python, tmp_path):
    async def play():
        return [(await own.episode([text])).interaction for text in ("die once", "ProviderError", "SandboxError")]

    own = stage(**toy_python, environment_kwargs={"mark": str(tmp_path / "died")}, row={"task_index": 2})
    ended = [(each.reward, each.is_models_failure) for each in asyncio.run(play())]
    assert ended == [(2.008, False), (None, True), (None, False)] and (tmp_path / "died").exists()


def test_what_is_refused_at_the_start(fit, toy_python):
    with pytest.raises(InputError, match=r"names no task of verifiers:toy\. Use the source builtin:environment"):
        fit(**toy_python)
    with pytest.raises(InputError, match=r"needs verifiers 0\.4, and .* has none"):
        fit(environment_factory="verifiers:toy")
    with pytest.raises(InputError, match="environment_python /nowhere cannot be run"):
        fit(environment_factory="verifiers:toy", environment_python="/nowhere")
    with pytest.raises(InputError, match="builtin:environment needs an environment_factory"):
        fit(dataset_mixer_list=["builtin:environment"])
    with pytest.raises(InputError, match="environment_python has no effect"):
        load_config(None, {"environment_factory": "counter", "environment_python": sys.executable})


def test_openenv_says_that_it_needs_no_interpreter(caplog):
    settings = {"environment_factory": "openenv:http://127.0.0.1:9", "environment_python": sys.executable}
    tell_of_left_out(load_config(None, settings))
    assert "environment_python is not needed" in caplog.text
