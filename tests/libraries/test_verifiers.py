"""verifiers' own examples train, with the rewards that the library gives alone for the same turns."""

import json
import os

import psutil
import pytest
from aiohttp import web

from open_rl import InputError
from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.verifiers_env import Bridge
from open_rl.processes.event_loop import EventLoop
from tests import tiny
from tests.environments.test_conversations import hermes
from tests.libraries.support import LIBRARIES, has_learned, python_of, run_alone, turns_in
from tests.support import traces_of

pytestmark = pytest.mark.libraries
EXAMPLES = LIBRARIES / "verifiers" / "repository" / "environments"


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, EXAMPLES.iterdir())), prepend=os.pathsep)


def rewards_alone(taskset, seats, task, samples):
    """Serves each sample's turns again, and then refuses as a server does whose context is full."""
    remaining = [turns_in(sample) for sample in samples]

    async def complete(request):
        turns = remaining[int(request.match_info["number"])]
        if not turns:
            return web.json_response({"error": {"code": "context_length_exceeded"}}, status=400)
        turn = turns.pop(0)
        delta = {"role": "assistant", "content": turn["content"]}
        for index, call in enumerate(turn.get("tool_calls", [])):
            function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
            delta.setdefault("tool_calls", []).append({**call, "index": index, "id": f"c{index}", "function": function})
        chunk = {"id": "a", "object": "chat.completion.chunk", "created": 0, "model": "policy"}
        chunk["choices"] = [{"index": 0, "delta": delta, "finish_reason": "stop"}]
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    application = web.Application()
    application.add_routes([web.post("/{number}/v1/chat/completions", complete)])
    runner = web.AppRunner(application, handle_signals=False)
    loop = EventLoop("replay")
    try:
        loop.run(runner.setup()).result()
        loop.run(web.TCPSite(runner, "127.0.0.1", 0).start()).result()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        rewards = run_alone(
            "verifiers", {"taskset": taskset, "seats": seats, "tasks": [task] * len(samples), "url": url}
        )
    finally:
        loop.close(runner.cleanup())
    assert not any(remaining)
    return rewards


@pytest.fixture
def train(whole_fit, tmp_path):
    def run(taskset, task, model, **settings):
        result = whole_fit(
            model_name_or_path=model,
            environment_factory=f"verifiers:{taskset}",
            environment_python=python_of("verifiers"),
            dataset_mixer_list=[tiny.write_rows(tmp_path / "tasks.jsonl", [{"task_index": task}])],
            reward_fn=[],
            num_training_steps=1,
            num_unique_prompts_rollout=1,
            num_samples_per_prompt_rollout=6,
            response_length=2000,
            **settings,
        )
        assert has_learned(result, model)
        running = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        assert not [command for command in running if command.startswith(python_of("verifiers"))]
        return traces_of(result.output_dir, 1)

    return run


@pytest.mark.parametrize("taskset", ["scratchpad", "glossary"])
def test_a_taskset_with_a_tool_trains_with_the_librarys_rewards(train, speaker, taskset):
    if taskset == "glossary":
        entity, answer = list(json.loads((EXAMPLES / "glossary/glossary/servers/facts.json").read_text()).items())[1]
        call = f"<tool_call>\n{json.dumps({'name': 'facts_lookup', 'arguments': {'name': entity}})}\n</tool_call>"
    else:
        answer, call = "bravo", hermes("scratchpad_roundtrip", word="bravo")
    samples = train(taskset, 1, speaker([call, answer], ends_turns=False), per_turn_max_tokens=1, max_steps=2)
    assert [{"agent": sample["reward"]} for sample in samples] == rewards_alone(taskset, ["agent"], 1, samples)
    assert {sample["reward"] for sample in samples} == {0, 1}
    results = [each["content"] for sample in samples for each in sample["conversation"] if each["role"] == "tool"]
    assert results and all(answer in result for result in results)


def test_both_seats_of_poker_train_with_the_librarys_rewards(train, speaker):
    model = speaker(["[check] or [fold]", "[bet] or [call]", "pass"], ends_turns=False)
    samples = train("kuhn_poker", 5, model, per_turn_max_tokens=1)
    assert [sample["roles"] for sample in samples] == rewards_alone("kuhn_poker", ["player0", "player1"], 5, samples)
    assert {turn["role"] for sample in samples for turn in sample["turns"]} == {"player0", "player1"}
    assert len({sample["roles"]["player0"] for sample in samples}) > 1


def load(taskset, config):
    settings = EpisodeSettings(
        environment_factory=f"verifiers:{taskset}", environment_python=python_of("verifiers"), environment_kwargs=config
    )
    bridge = Bridge(settings)  # It only reads the tasks, and plays nothing.
    bridge.close()
    return bridge.tasks


@pytest.mark.parametrize(
    ("taskset", "config", "message"),
    [
        ("glossary", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, r"judges\.0 would call a hosted model"),
        ("kuhn_poker", {"player1": {"model": "other"}}, "player1 is played by the model other"),
        ("kuhn_poker", {"player1": {"client": {"type": "eval"}}}, r"player1\.client would call a hosted model"),
        ("glossary", {"agent": {"runtime": {"type": "modal"}}}, "through a hosted tunnel"),
        ("glossary", {"agent": {"harness": {"id": "bash"}}}, "runs programs for its seat agent"),
        ("code_golf", {}, "runs programs for its seat golfer"),
        ("glossary", {"colour": "red"}, "colour"),
        ("no_such_thing", {}, "must already be installed"),
    ],
)
def test_no_hosted_service_and_no_unconfined_program_is_a_default(taskset, config, message):
    with pytest.raises(InputError, match=message):
        load(taskset, config)


BUILDS_CLIENTS = """
import json, pathlib
import openai, prime_sandboxes.core.config as sandboxes, verifiers.v1 as vf
from verifiers.v1.judges.decision import DecisionJudgeConfig
from glossary import *

__all__ = ["GlossaryTaskset"]
clients = [vf.JudgeConfig(), DecisionJudgeConfig(), openai.OpenAI(api_key="none"), sandboxes.Config()]
pathlib.Path("addresses.json").write_text(json.dumps([str(client.base_url) for client in clients]))
"""


def test_clients_that_an_environment_builds_itself_have_no_address(tmp_path, monkeypatch):
    for name in ("PRIME_INFERENCE_URL", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "builds_clients.py").write_text(BUILDS_CLIENTS)
    load("builds_clients", {})
    addresses = json.loads((tmp_path / "addresses.json").read_text())
    assert [address.partition(":")[0] for address in addresses] == ["unset"] * 4


def test_what_the_user_has_named_is_accepted():
    assert len(load("code_golf", {"golfer": {"runtime": {"type": "subprocess"}}})) == 3
    opponent = {"model": "other", "client": {"type": "eval", "base_url": "http://127.0.0.1:1", "api_key_var": "NO_KEY"}}
    assert len(set(load("kuhn_poker", {"player1": opponent}))) == 10_000
