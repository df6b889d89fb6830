"""Environments, games, MCP servers and agents: their rewards, their failures and their end."""

import asyncio
import contextlib
import itertools
import json
import socket
import subprocess
import sys

import psutil
import pytest

from open_rl import InputError
from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.toolbox import check_services
from open_rl.secrecy import hidden
from tests import tiny
from tests.environments.conftest import GROUP_SEED
from tests.environments.test_conversations import hermes, results_of
from tests.servers import json_server
from tests.support import ROOT, are_gone, traces_of, wait_until
from tests.talker import AGENTS, TOOLS


def test_an_environment_written_for_trl_gives_its_observation_tools_and_reward(stage):
    own = stage(environment_factory=f"{TOOLS}:ScoredIncrement", row={"prompt": "Count.", "target": 5})
    sample = own.play(hermes("increment", step=2), hermes("increment", step=3), "done")
    assert "Count. Reach 5.<|im_end|>" in own.tokenizer.decode(sample.turns[0].prompt)
    assert (results_of(sample), sample.interaction.reward) == (["2", "5"], 0.5)
    assert own.play("done").interaction.reward == 0


def test_trls_reward_functions_get_each_episodes_environment(fit, talker_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import sys\nsys.path.append({str(TOOLS.parent)!r})\nfrom toy_tools import Increment, counter_reward\n"
        "class Mine(Increment):\n    def dawdle(self, text: str):\n        self.counter += 1\n"
    )
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "target": 3}]
    result = fit(
        model_name_or_path=talker_model,
        dataset_mixer_list=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        environment_factory=f"{tmp_path}/mine.py:Mine",
        reward_fn=f"{tmp_path}/mine.py:counter_reward",
        **{"tool_parser_type": "vllm_hermes", "pass_tools_to_chat_template": False, "per_turn_max_tokens": 4},
        **{"response_length": 100, "num_training_steps": 1},
    )
    samples = traces_of(result.output_dir, 1)
    calls = [sum(message["role"] == "tool" for message in sample["conversation"]) for sample in samples]
    assert [sample["reward"] for sample in samples] == calls and max(calls) > 1


@pytest.mark.parametrize(("aggregator", "expected"), [(None, [0.5, 0.25, 0]), ("last", [0, 0.25, 0])])
def test_rewards_from_tools_count(stage, aggregator, expected):
    own = stage(tools=f"{TOOLS}:paying", reward_aggregator=aggregator)
    record = own.play(hermes("paying", amount=0.5), hermes("paying", amount=0.25), "done").interaction
    assert (record.turn_rewards, record.reward) == (expected, sum(expected))


def test_the_env_config_column_alone_starts_the_built_in_games(stage):
    row = {"prompt": "Count to 1.", "env_config": {"env_configs": [{"env_name": "counter", "target": "1"}]}}
    counter = stage(row=row)
    moves = [hermes("increment"), hermes("increment") + hermes("decrement"), hermes("submit") + hermes("increment")]
    assert (counter.play(*moves).interaction.reward, counter.play(hermes("submit")).interaction.reward) == (1, -0.5)
    guessing = stage(row={"prompt": "Guess.", "env_config": {"env_name": "guess_number", "number": 34}}, max_steps=2)
    assert guessing.play(hermes("guess", number=50), hermes("guess", number="34")).interaction.reward == 1
    missed = guessing.play(hermes("guess", number=50), hermes("guess", number=1))
    assert missed.interaction.reward == pytest.approx(1 - 33 / 99) and "higher" in results_of(missed)[1]


def test_a_row_chooses_among_several_environments(stage):
    own = stage(environment_factory=f"{TOOLS}:SEVERAL", row={"prompt": "Go.", "environment": "count", "target": 1})
    assert own.play("done").interaction.opening == " Reach 1."
    assert "Riddle" in own.play(*"abc", environment="riddle").interaction.opening


def test_a_row_that_names_no_environment_does_not_play_a_mappings_only_one_unasked(stage):
    with pytest.raises(InputError, match=r"1 rows choose none.*sole_environment_is_default"):
        stage(environment_factory=f"{TOOLS}:ONE")
    named = stage(environment_factory=f"{TOOLS}:ONE", row={"prompt": "Go.", "environment": "riddle"})
    asked = stage(environment_factory=f"{TOOLS}:ONE", sole_environment_is_default=True)
    assert all("Riddle" in own.play(*"abc").interaction.opening for own in (named, asked))


def test_a_textarena_game_is_won_by_halving_and_does_not_repeat_itself(stage):
    own = stage(environment_factory="textarena:GuessTheNumber-v0", row={"prompt": "Play. ", "seed": 3})
    low, high, guesses = 1, 20, []
    for _ in range(5):
        guesses.append((low + high) // 2)
        sample = own.play(*(f"[{guess}]" for guess in guesses), "nothing", "nothing")
        if len(sample.turns) == len(guesses):
            break
        hint = results_of(sample)[len(guesses) - 1]
        assert hint in ("[GAME] The target number is lower.", "[GAME] The target number is higher.")
        low, high = (low, guesses[-1] - 1) if "lower" in hint else (guesses[-1] + 1, high)
    assert sample.interaction.reward == 1 and len(guesses) > 1 and "between 1 and 20" in sample.interaction.opening


@pytest.mark.parametrize("game", ["GuessTheNumber-v0-train", "TowerOfHanoi-v0-train", "FrozenLake-v0-raw"])
@pytest.mark.slow_after_first_case
def test_textarena_answers_a_bad_move_and_does_not_repeat_its_rules(stage, game):
    sample = stage(environment_factory=f"textarena:{game}", row={"prompt": "Play. ", "seed": 3}).play("What?", "What?")
    answer, rules = results_of(sample)[0], sample.interaction.opening.splitlines()[0]
    assert "You attempted an invalid move" in answer and rules not in answer and "What?" not in answer


def test_a_reset_that_names_a_seed_gets_the_groups_and_one_that_ignores_it_is_noticed(stage, caplog):
    own = stage(environment_factory=f"{TOOLS}:Seeded")
    assert [own.play("a").interaction.opening for _ in range(2)] == [str(GROUP_SEED)] * 2
    assert "different texts" not in caplog.text
    own.play("a", own_way=True)
    assert "different texts" in caplog.text
    assert own.play("a", seed=5).interaction.opening == "5"


def together(own, *scripts, **columns):
    async def play():
        return await asyncio.gather(*(own.episode(script, **columns) for script in scripts))

    return asyncio.run(play())


def test_a_tool_that_hangs_or_dies_costs_only_its_call(stage):
    own = stage(tools=[f"{TOOLS}:misbehave", f"{TOOLS}:echo"], tool_timeout=2)
    scripts = [[hermes("misbehave", how=how), hermes("echo", text="ok"), "done"] for how in ("exit", "sleep", "raise")]
    assert [results_of(sample) for sample in together(own, *scripts)] == [
        ["Error: its process died", "ok"],
        ["Error: no result within 2 s (tool_timeout)", "ok"],
        ["Error: KeyError: 'raise'", "ok"],
    ]


@pytest.mark.slow
def test_a_tool_that_holds_the_interpreters_lock_is_killed(stage):
    own = stage(tools=f"{TOOLS}:misbehave", tool_timeout=1)
    assert "no result" in results_of(own.play(hermes("misbehave", how="spin"), "done"))[0]
    (host,) = [each for each in psutil.Process().children() if "open_rl.processes.host" in each.cmdline()]
    (second_host,) = host.children()
    wait_until(lambda: not second_host.children(), seconds=60)


def test_a_slow_tool_holds_up_no_other_episode(stage, tmp_path):
    async def play():
        slow = asyncio.create_task(own.episode([hermes("misbehave", how=f"wait for {tmp_path}/done"), "done"]))
        await own.episode([hermes("echo", text="a")] * 5 + ["done"])
        (tmp_path / "done").touch()
        return await slow

    own = stage(tools=[f"{TOOLS}:misbehave", f"{TOOLS}:echo"])
    assert results_of(asyncio.run(play())) == ["waited"]


def processes_in(folder):
    numbers = [int(number) for path in folder.glob("opened*") for number in path.name.split()[1:]]
    return [psutil.Process(number) for number in numbers if psutil.pid_exists(number)]


def test_a_failing_environment_costs_only_its_episode_and_every_one_is_closed(stage, tmp_path):
    own = stage(environment_factory=f"{TOOLS}:Logged", tool_timeout=2)
    samples = together(own, *(["go on", how] for how in ("end", "raise", "sleep", "exit")), folder=str(tmp_path))
    assert [sample.interaction.failure for sample in samples] == [None, "exception", "timeout", "crash"]
    assert [sample.interaction.is_models_failure for sample in samples] == [False, True, True, True]
    assert samples[0].interaction.reward == 0.5 and "KeyError" in samples[1].interaction.detail
    left = processes_in(tmp_path)
    own.close()
    opened, closed, died = (
        {path.name.removeprefix(what) for path in tmp_path.glob(f"{what}*")} for what in ("opened", "closed", "died")
    )
    assert len(closed) >= 3 and closed == opened - died
    wait_until(lambda: are_gone(left), seconds=20)


def test_environments_are_closed_when_the_trainer_is_killed(tmp_path):
    program = f"""
import asyncio
from open_rl.environments.user_code import EpisodeRecipe
from open_rl.environments.workers import EpisodeWorkers

async def play(text):
    async with workers.lend() as worker:
        await worker.ask("reset", "", {{"folder": {str(tmp_path)!r}}}, {{}}, 0, seconds=99)
        await worker.ask("step", text, seconds=999)
        await asyncio.sleep(999)

async def main():
    await asyncio.gather(play("go on"), play("sleep"))

workers = EpisodeWorkers(EpisodeRecipe(factory="{TOOLS}:Logged", result_length=9))
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as trainer:
        wait_until(lambda: len(list(tmp_path.glob("opened*"))) == 2, trainer)
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    wait_until(lambda: are_gone(descendants), seconds=30)
    assert len(list(tmp_path.glob("closed*"))) == 2


SERVER = [sys.executable, str(ROOT / "tests" / "toy_mcp.py")]


@pytest.mark.slow
def test_a_call_that_ends_an_mcp_server_is_the_models_error_and_costs_no_other_call(stage):
    config = {"command": SERVER[0], "args": SERVER[1:], "max_retries": 0}
    own = stage(tools="generic_mcp", tool_configs=[config])
    first = own.play(hermes("add", a=2, b="3") + hermes("add", a="x"), "done")
    assert results_of(first)[0] == "5" and results_of(first)[1].startswith("Error")
    assert "Adds two numbers." in own.tokenizer.decode(first.turns[0].prompt)
    guilty, innocent = together(own, [hermes("add", a=13, b=0), "done"], [hermes("add", a=1, b=1), "done"])
    assert "server is gone" in results_of(guilty)[0] and results_of(innocent) == ["2"]


def test_an_mcp_server_over_http_may_forget_its_session_and_its_death_never_reaches_the_model(stage):
    sessions, calls = [], []

    def answer(request):
        message = json.loads(request.body or "{}")
        reply = {"jsonrpc": "2.0", "id": message.get("id")}
        if message.get("method") == "initialize":
            sessions.append(f"session{len(calls)}")
            request.reply_headers = {"Mcp-Session-Id": sessions[-1]}
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "toy", "version": "1"}}
            return 200, {**reply, "result": {"protocolVersion": "2025-06-18", **about}}
        if request.headers.get("Mcp-Session-Id") not in sessions:
            return (404 if "Mcp-Session-Id" in request.headers else 400), {}
        if message.get("method") == "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("count", "other")]
            return 200, {**reply, "result": {"tools": tools}}
        if message.get("method") == "tools/call":
            calls.append(message["params"]["name"])
            if len(calls) == 3:
                return 503, {}
            return 200, {**reply, "result": {"content": [{"type": "text", "text": str(len(calls))}]}}
        return (202 if message else 405), {}

    with json_server(answer) as url:
        config = {"server_url": f"{url}/mcp", "tool_name": "count", "retry_backoff": 0}
        own = stage(tools="generic_mcp", tool_configs=[config], tool_call_names="tally")
        assert results_of(own.play(hermes("tally"), "done")) == ["1"]
        sessions.clear()
        assert results_of(own.play(hermes("tally") + hermes("tally"), "done")) == ["2", "4"]
    lost = own.play(hermes("tally"), "done")
    assert (results_of(lost), lost.interaction.failure, lost.interaction.is_models_failure) == ([], "service", False)


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
@pytest.mark.slow_after_first_case
def test_an_mcp_server_over_http_gets_the_headers_and_may_be_started_again(stage, transport, path):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    @contextlib.contextmanager
    def serving():
        with subprocess.Popen([*SERVER, transport, str(port)]) as server:
            try:
                wait_until(is_up, server)
                yield
            finally:
                server.kill()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = {"server_url": f"http://127.0.0.1:{port}/{path}", "tool_name": "header", "headers": {"X-Team": "blue"}}
    config["transport"] = transport.removeprefix("streamable-")
    with serving():
        own = stage(tools="generic_mcp", tool_configs=json.dumps(config), tool_call_names="show")
        first, second = results_of(own.play(hermes("show", key="x-team") + hermes("die"), "done"))
        assert first == "blue" and "there is no tool" in second
    with serving():
        assert results_of(own.play(hermes("show", key="x-team"), "done")) == ["blue"]


@pytest.mark.slow
def test_a_call_that_blocks_an_mcp_server_costs_no_other_call(stage):
    async def before_turn(number):
        await asyncio.sleep(next(delays, 0))

    own = stage(tools="generic_mcp", tool_configs=[{"command": SERVER[0], "args": SERVER[1:], "timeout": 1.5}])
    assert results_of(own.play(hermes("nap", seconds=0), "done")) == ["awake"]
    own.before_turn, delays = before_turn, iter([0, 0.3])
    guilty, behind_it = together(own, [hermes("nap", seconds=1000), "done"], [hermes("add", a=1, b=1), "done"])
    assert (results_of(guilty), results_of(behind_it)) == (["Error: no result within 1.5 s"], ["2"])
    assert results_of(own.play(hermes("add", a=2, b=2), "done")) == ["4"]
    own.close()
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert not [child for child in children if SERVER[1] in child.cmdline()]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"command": "python", "headers": {"X-Team": "blue"}}, "only to a server_url"),
        ({"server_url": "http://127.0.0.1:1", "headers": {"X-Team": "blue\n"}}, "cannot send the header 'X-Team'"),
        ({"server_url": "http://127.0.0.1:1", "headers": "X-Team: blue"}, "headers as a mapping"),
        ({"server_url": "http://127.0.0.1:1", "headers": {"X-Team": 7}}, "headers as a mapping"),
        ('{"headers": {"X-Team": "blue"}', "no JSON"),
    ],
)
def test_headers_that_cannot_be_sent_are_refused(config, message):
    with pytest.raises(InputError, match=message) as refusal:
        check_services(EpisodeSettings(tools=["generic_mcp"], tool_configs=[config]))
    assert "blue" not in str(refusal.value)


def test_a_header_of_any_name_is_a_secret():
    config = {"headers": {"X-Team": "blue-team", "Accept": "text/plain", "X-Key": "${env:KEY}"}}
    shown = {"headers": {"X-Team": "<secret>", "Accept": "text/plain", "X-Key": "${env:KEY}"}}
    assert hidden([config, json.dumps(config)]) == [shown, json.dumps(shown)]


@pytest.mark.slow
def test_an_agent_that_retries_errs_or_never_stops_is_held_to_what_was_sampled(stage):
    async def play():
        samples = {}
        for how in ("bad requests", "endless", "stubborn", "silent", "hang", "impatient"):
            own.delay = 0.6 * (how == "impatient")
            samples[how] = await own.episode(itertools.repeat("so"), how=how)
        return samples

    own = stage(agent_fn=f"{AGENTS}:wayward", max_steps=3, tool_timeout=4)
    found = {how: (s.interaction.reward, s.interaction.failure, s.length) for how, s in asyncio.run(play()).items()}
    assert found == {
        "bad requests": (401 + 400 + 400 + 1, None, 3),
        "endless": (None, "budget", 9),
        "stubborn": (None, "budget", 9),
        "silent": (1, "no_turn", 0),
        "hang": (None, "timeout", 0),
        "impatient": (1, None, 3),
    }


def test_the_python_tool_answers_with_what_a_script_prints_or_with_its_error(stage, tmp_path):
    scripts = ["x = 6\nprint(x * 7)", "print('so')\nprint(x)", "while True: pass", f"open('{tmp_path}/new', 'w')"]
    own = stage(tools="python", tool_call_names="code", tool_configs='{"timeout": 0.3}')
    sample = own.play(*(hermes("code", code=script) for script in scripts), "done")
    printed, raised, endless, denied = results_of(sample)
    assert printed == "42" and endless == "Error: the script ran for more than 0.3 s." and "PermissionError" in denied
    assert (
        raised.startswith('so\nTraceback (most recent call last):\n  File "program.py", line 2')
        and "NameError" in raised
    )
    assert +sample.interaction.counts == {"calls": 4, "failures_exception": 2, "failures_timeout": 1}


def test_the_python_tools_server_failing_is_not_blamed_on_the_model(stage):
    replies = [(400, {}), (200, {"output": "42\n", "error": None})]
    with json_server(lambda request: replies.pop()) as url:
        own = stage(tools="python", tool_configs={"api_endpoint": f"{url}/execute"})
        sample = own.play(*[hermes("python", code="print(42)")] * 2)
    assert results_of(sample) == ["42"] and sample.interaction.failure == "sandbox"
