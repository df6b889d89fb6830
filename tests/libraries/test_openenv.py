"""OpenEnv's own environments train, with the rewards that its own client gets for the same actions."""

import contextlib
import json
import os
import socket
import subprocess
from unittest import mock

import pytest

from tests.environments.conftest import stage  # noqa: F401
from tests.environments.test_conversations import hermes
from tests.libraries.support import LIBRARIES, has_learned, python_of, run_alone, turns_in
from tests.support import traces_of, wait_until

pytestmark = pytest.mark.libraries
OWN_DATA = {"dataset_mixer_list": [], "reward_fn": [], "num_training_steps": 1, "response_length": 3000}


@contextlib.contextmanager
def serving(name, *options):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python_of("openenv"), "-m", "uvicorn", f"{name}.server.app:app", "--log-level", "warning"]
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port), *options],
        cwd=LIBRARIES / "openenv" / "repository" / "envs",
        env=os.environ | quiet,
    ) as server:
        try:
            wait_until(is_up, server)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("grid_world_env", {"DOWN": {"action": "DOWN"}, '{"action": "RIGHT"}': {"action": "RIGHT"}}),
        ("connect4_env", {f'{{"column": {column}}}': {"column": column} for column in range(3)}),
    ],
)
def test_a_game_trains_with_the_librarys_rewards(whole_fit, speaker, name, actions):
    model = speaker(list(actions), ends_turns=False)
    with serving(name) as url:  # It takes one session at a time.
        result = whole_fit(
            **OWN_DATA,
            model_name_or_path=model,
            environment_factory=f"openenv:{url}",
            per_turn_max_tokens=1,
            max_steps=14,
        )
        samples = traces_of(result.output_dir, 1)
        said = [[turn["content"] for turn in turns_in(sample)] for sample in samples]
        valid = [[actions[text] for text in texts if text in actions] for texts in said]
        alone = run_alone("openenv", {"url": url, "episodes": valid})
    for sample, texts, steps in zip(samples, said, alone, strict=True):
        if texts[-1] not in actions:
            assert sample["blame"] == "model"
            continue
        assert "failure" not in sample and (steps[-1]["done"] or len(steps) == 14)
        assert [turn["reward"] for turn in sample["turns"]] == [step["reward"] for step in steps]
        assert sample["reward"] == pytest.approx(sum(step["reward"] for step in steps))
    assert len({sample["reward"] for sample in samples if "failure" not in sample}) > 1
    assert has_learned(result, model)


def test_a_servers_tools_give_what_the_librarys_client_gets(whole_fit, speaker):
    words = [hermes("echo_with_length", message="hi"), hermes("echo_message", wrong="hi")]
    with serving("echo_env") as url:
        result = whole_fit(
            **OWN_DATA | {"reward_fn": lambda completions, **_: [len(str(each)) / 100 for each in completions]},
            model_name_or_path=speaker(words),
            environment_factory=f"openenv:{url}",
            per_turn_max_tokens=1,
            max_steps=3,
        )
        call = {"type": "call_tool", "tool_name": "echo_with_length", "arguments": {"message": "hi"}}
        ((step,),) = run_alone("openenv", {"url": url, "episodes": [[call]]})
    samples = traces_of(result.output_dir, 1)
    assert not any("failure" in sample for sample in samples)
    results = {(each["name"], each["content"]) for s in samples for each in s["conversation"] if each["role"] == "tool"}
    (good, text), (bad, error) = sorted(results, reverse=True)
    assert (good, json.loads(text)) == ("echo_with_length", step["result"]["data"])
    assert bad == "echo_message" and error.startswith("Error: ") and "wrong" in error


def test_a_session_outlasts_a_turn_that_takes_longer_than_the_servers_pings_allow(stage):  # noqa: F811
    """As in huggingface/OpenEnv#362."""
    with serving("grid_world_env", "--ws-ping-interval", "1", "--ws-ping-timeout", "1") as url:
        own = stage(environment_factory=f"openenv:{url}", max_steps=2)
        own.delay = 4
        loop = own.environment._environment
        loop.play = mock.AsyncMock(wraps=loop.play)  # A lost session would be made up for by a second play.
        sample = own.play("DOWN", "RIGHT")
    assert (sample.interaction.reward, loop.play.call_count) == (-0.2, 1)
