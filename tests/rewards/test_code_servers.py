"""Servers that run code in place of the sandbox give the rewards that it would."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from open_rl import InputError
from open_rl.data.columns import read_example
from open_rl.data.settings import DataSettings
from open_rl.environments.python_tool import PythonSettings, PythonTool
from open_rl.rewards.code import CodeTask, CodeVerifier
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from open_rl.sandbox.client import SandboxError
from open_rl.sandbox.limits import Limits
from open_rl.sandbox.remote import CodeServer
from tests.code_servers import open_instructs_executor, open_instructs_judge, sandbox_fusion
from tests.servers import json_server

EXAMPLE = read_example({"prompt": "Write it."}, "row", DataSettings())
ADD = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
RIGHT = "def add(a, b): return a + b"
SUMS = [{"input": "1 2\n", "output": "3\n"}, {"input": "1.5 1", "output": " 2.50"}]
SERVERS = {"test_program": open_instructs_judge, "run_code": sandbox_fusion}
SUITES = [
    "from solution import add\ndef test_add(): assert add(1, 2) == 3",
    "class TestAdd(object):\n    def setup_method(self): self.n = 2\n    def test(self): assert add(1, self.n) == 3",
    "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()",
]


def judge_at(url, **settings):
    verifier = CodeVerifier(RewardSettings(code_api_url=url, **settings))
    return lambda text, tests, is_proof=False: verifier.score(CodeTask(tests, is_proof), EXAMPLE, text)


@pytest.mark.parametrize("route", SERVERS)
def test_a_code_server_is_used_with_retries_and_its_failure_leaves_the_sample_unscored(route):
    failures = [True]
    with SERVERS[route](failures) as url:
        outcome = judge_at(f"{url}/{route}", code_api_retries=1)
        summer = "print(reduce(add, map(float, input().split())))"
        cases = [(RIGHT, ADD), ("add = lambda a, b: 3", ADD), (summer, SUMS), ("print(3)", SUMS), ("exit(0)", ADD)]
        assert [outcome(*case).value for case in cases] == [1, 0.5, 1, 0.5, 0]
        failures += [True, True]
        assert (failed := outcome(RIGHT, ADD)).value is None and failed.failure == "sandbox"
    with pytest.raises(InputError, match="ends in /test_program"):
        RewardSettings(code_api_url=url)


@pytest.mark.parametrize("route", SERVERS)
def test_every_form_of_test_is_run_there_or_its_row_is_bad(route):
    with SERVERS[route]() as url:
        outcome = judge_at(f"{url}/{route}")
        assert outcome(f"{RIGHT}\ndef test_of_its_own(): 1 / 0", SUITES).value == 1
        assert outcome("add = max", SUITES).value == 0
        assert outcome(RIGHT, {"fn_name": "add", "inputs": [[1, 2], [1, 1]], "outputs": [3, 0]}).value == 0.5
        assert "local sandbox" in outcome("", ["def test_it(capsys): add(1, 2)"], is_proof=True).detail


def test_a_word_that_open_instruct_refuses_costs_nothing_unless_the_program_uses_it():
    with open_instructs_judge() as url:
        outcome = judge_at(f"{url}/test_program")
        assert outcome(f'"""No threading."""\nimport os, sys  # nor threading\n{RIGHT}', ADD).value == 1
        refused = outcome(f"import os\nos.getpid()\n{RIGHT}", ADD)
        assert refused.value == 0 and refused.extras == {"refused_by_server": 1}


def test_waiting_behind_our_own_requests_is_no_time_out():
    with open_instructs_judge(delay=0.4) as url, ThreadPoolExecutor(4) as threads:
        outcome = judge_at(f"{url}/test_program", code_api_timeout=0.1, code_api_retries=0)
        assert [each.value for each in threads.map(outcome, [RIGHT] * 4, [ADD[:1]] * 4)] == [1] * 4


@pytest.mark.parametrize("concurrency", [1, 3])
def test_code_api_concurrency_is_how_many_requests_the_server_has_at_once(concurrency):
    # Requests are answered only once so many are there, so fewer would break the barrier.
    all_there = threading.Barrier(concurrency, timeout=30)
    waiting, counts = [], []

    def answer(request):
        waiting.append(request)
        counts.append(len(waiting))
        all_there.wait()
        time.sleep(0.1)  # Time for a request too many to arrive.
        waiting.remove(request)
        return 200, {"results": [1, 1], "runtimes": [0.1, 0.1]}

    example = read_example({"prompt": "Write it.", "dataset": "code", "ground_truth": ADD}, "row", DataSettings())
    with json_server(answer) as url:
        settings = RewardSettings(code_api_url=f"{url}/test_program", code_api_concurrency=concurrency)
        choice = VerifierChoice(settings)
        choice.check(example, "row")
        with closing(Scorer(settings, choice, None)) as scorer:
            scores = asyncio.run(scorer.score_texts(example, [RIGHT] * 6))
    assert [score.reward for score in scores] == [1] * 6 and max(counts) == concurrency


def test_sandbox_fusion_counts_only_the_programs_own_time_and_gives_all_its_output(monkeypatch):
    with sandbox_fusion(seconds_to_start=1) as url:
        server = CodeServer(f"{url}/run_code", 30, 0)
        assert server.run_script("print(input())", Limits(0.2), "3").stdout == "3\n"
        ending = server.run_script("import time\nwhile time.process_time() < 1: pass", Limits(0.2)).ending
        assert ending.exceeded == "time"
    monkeypatch.setattr("open_rl.sandbox.remote._SECONDS_TO_START", 1)
    with sandbox_fusion() as url:
        output = CodeServer(f"{url}/run_code", 30, 0).run_script("print('x' * 10**6)", Limits(0.3))
        assert output.ending.is_clean and len(output.stdout) == 10**6 + 1


def test_the_python_tool_on_open_instructs_executor():
    crashed = "Worker pool crashed and was restarted. Please retry."
    troubles = [crashed, "Execution timed out after 2 seconds (outer)"]
    with open_instructs_executor(troubles) as url:
        tool = PythonTool(PythonSettings(timeout=1.5, api_endpoint=f"{url}/execute"), None)
        tool.start()

        def call(code):
            return asyncio.run(tool.call("python", {"code": code}))

        result = call(
            "import sys\nif __name__ == '__main__':\n    print(4); print('careful', file=sys.stderr); sys.exit()"
        )
        assert (result.text, result.failure) == ("4\ncareful", None)
        assert call("1 / 0").failure == "exception" and call("import os; os._exit(3)").failure == "crash"
        troubles.append("execution timed out\nTraceback")
        assert call("pass").failure == "timeout"
        tool.close()
        troubles += [crashed] * 2
        with pytest.raises(SandboxError, match="pool crashed"):
            CodeServer(f"{url}/execute", 30, 0).run_script("print(1)", Limits())
