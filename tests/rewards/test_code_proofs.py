"""Rows whose tests cannot tell right from wrong are found by running them, and are kept out of runs."""

import asyncio
import contextlib
import json
import os
import signal

import pytest

from open_rl import InputError, RunError, Stopped
from open_rl.data.columns import read_example
from open_rl.data.settings import DataSettings
from open_rl.rewards.code import CodeTask, CodeVerifier
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from open_rl.sandbox.client import Sandbox, SandboxError
from open_rl.tasks import screen
from tests import tiny
from tests.support import Hook, as_flags, lean, metrics_of, printed_rows, same_weights, traces_of, without_times

RIGHT = "def triple(n): return 3 * n"
TEST = "assert triple(2) == 6"
NEVER_CALLED = "LIMIT = 5\ndef check(candidate):\n    assert candidate(2) == 6"


@pytest.fixture(scope="module")
def fault_of():
    with contextlib.closing(CodeVerifier(RewardSettings())) as verifier:

        def prove(truth, **columns):
            example = read_example({"prompt": "Write it.", **columns}, "row", DataSettings())
            outcome = verifier.score(CodeTask(truth, is_proof=True), example, "")
            assert outcome.value == (not outcome.detail)
            return outcome.detail

        yield prove


@pytest.mark.parametrize(
    ("truth", "columns", "fault"),
    [
        ("[]", {}, "no tests"),
        (["assert ("], {}, "no Python"),
        ("42", {}, "checks nothing"),
        ([NEVER_CALLED], {}, "checks nothing"),
        (["def test_it(candidate): assert candidate(2) == 6"], {}, "its argument candidate"),
        (["def test_it(): assert 3 * 2 == 6"], {}, "an empty program passes"),
        ([TEST, "try: triple(1)\nexcept Exception: pass"], {}, "an empty program passes"),
        ([{"input": "1", "output": "\n"}], {}, "an empty program passes"),
        (["assert triple(2) is not None"], {}, "just anything"),
        ([f"import no_such_package\n{TEST}"], {}, "`import no_such_package` fails"),
        ([{"input": "[1]", "output": "3", "testtype": "functional"}], {}, "func_name"),
        ([TEST], {"solution": "def triple(n): return n"}, "reference solution fails"),
        ({"inputs": ["2"], "outputs": ["6"]}, {"solutions": json.dumps(["print(1)", "1 / 0"])}, "2 of its solutions"),
    ],
)
def test_a_bad_row_is_found_with_its_cause(fault_of, truth, columns, fault):
    assert fault in fault_of(truth, **columns)


@pytest.mark.parametrize(
    ("truth", "columns"),
    [
        (["import pytest\nfrom sortedcontainers import SortedList\ndef test_it(): assert triple(2) == 6"], {}),
        (["assert is_even(2)", "assert not is_even(3)"], {}),
        ([TEST], {"solution": f"Like so:\n```python\n{RIGHT}\n```"}),
        ([TEST], {"solution": "Multiply it by three.", "code": "def triple(n): return 'to be mended'"}),
        ({"inputs": ["2"], "outputs": ["6"]}, {"solutions": ["print 6", "print(1)", "print(3 * int(input()))"]}),
    ],
)
def test_a_good_row_is_accepted(fault_of, truth, columns):
    assert fault_of(truth, **columns) == ""


def row(number, test=TEST):
    return {"prompt": f"{number} + 1", "dataset": "code", "ground_truth": [test], "completion": RIGHT}


def test_score_refuses_a_bad_row_unless_told_to_leave_it_out(cli, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [row(0), row(1, NEVER_CALLED), row(2)])
    status, output, errors = cli("score", path, "--reward_workers", 0)
    assert status and not output and "line 2: its test" in errors
    rows = printed_rows(cli("score", path, "--reward_workers", 0, "--code_max_bad_row_share", 0.5))
    assert [(each["reward"], each.get("failure")) for each in rows] == [(1, None), (None, "bad_row"), (1, None)]


PARROT = "triple = lambda n: 6"
SHOWN_AND_HIDDEN = [
    {**row(0), "prompt": f"1 {TEST}", "completion": PARROT},
    {**row(1), "prompt": f"2 {TEST}", "ground_truth": [TEST, "assert triple(3) == 9"], "completion": PARROT},
]


def test_score_pays_nothing_for_copying_the_prompts_only_test_unless_told_to(cli, tmp_path):
    command = ["score", tiny.write_rows(tmp_path / "rows.jsonl", SHOWN_AND_HIDDEN), "--reward_workers", 0]
    result = cli(*command)
    assert [(each["reward"], each.get("failure")) for each in printed_rows(result)] == [(None, "bad_row"), (0, None)]
    assert "1 of 2 rows get no reward" in result[2]
    assert [each["reward"] for each in printed_rows(cli(*command, "--code_keep_shown_rows"))] == [1, 0]


def test_an_eval_leaves_out_a_row_that_copying_would_pass_unless_told_to(cli, tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr("open_rl.types.Completion.text", PARROT)
    flags = as_flags({"model_name_or_path": tiny_model(), "reward_workers": 0, "response_length": 2})
    data = tiny.write_rows(tmp_path / "rows.jsonl", SHOWN_AND_HIDDEN)
    _, output, errors = cli("eval", *flags, "--dataset_mixer_eval_list", data)
    assert (json.loads(output)["eval/scores"], json.loads(output)["eval/bad_rows"]) == (0, 1)
    assert "The eval leaves out 1 of 2 rows" in errors
    kept = json.loads(cli("eval", *flags, "--dataset_mixer_eval_list", data, "--code_keep_shown_rows")[1])
    assert kept["eval/scores"] == 0.5 and "eval/bad_rows" not in kept

    only_shown = tiny.write_rows(tmp_path / "shown.jsonl", SHOWN_AND_HIDDEN[:1])
    assert "or set code_keep_shown_rows" in cli("eval", *flags, "--dataset_mixer_eval_list", only_shown)[2]
    assert "without an eval" in cli("check", *flags, "--dataset_mixer_list", data, "--code_keep_shown_rows")[2]


def test_a_pass_is_cached_by_content_and_a_failure_of_the_sandbox_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("OPEN_RL_CACHE", str(tmp_path))
    monkeypatch.setattr("open_rl.rewards.code_prover._PAUSES", [0])
    good, bad = (read_example(each, "row", DataSettings()) for each in (row(0), row(0, "assert 1")))
    settings = RewardSettings(reward_workers=0)
    choice = VerifierChoice(settings)
    choice.check(good, "row")

    def broken(*_):
        raise SandboxError("it is down")

    def prove(scorer, example, is_down=False):
        with monkeypatch.context() as patch:
            if is_down:
                patch.setattr(Sandbox, "run_tests", broken)
            return asyncio.run(scorer.prover.prove(example))

    with contextlib.closing(Scorer(settings, choice, None)) as first:
        assert "it is down" in prove(first, good, is_down=True).failure and not [*tmp_path.rglob("*")]
        assert not any(prove(first, good)) and prove(first, bad).fault and prove(first, bad, is_down=True).fault
    with contextlib.closing(Scorer(settings, choice, None)) as second:
        assert not any(prove(second, good, is_down=True)) and prove(second, bad, is_down=True).failure


@pytest.fixture
def train(whole_fit, monkeypatch):
    monkeypatch.setattr(screen, "_SAMPLE", 4)  # So that the other rows are proved as they are drawn.
    small = {"apply_verifiable_reward": True, "num_samples_per_prompt_rollout": 2, "response_length": 4}
    return lambda **settings: lean(whole_fit)(**small | settings)


def test_bad_rows_are_left_out_and_counted_and_a_run_resumes_exactly_whatever_is_cached(train, monkeypatch, tmp_path):
    rows = [row(number) for number in range(9)]
    rows[1], rows[4] = row(1, NEVER_CALLED), {**row(4), "solution": "triple = abs"}
    rows[7]["prompt"] = TEST
    evals = [row(20), row(21, NEVER_CALLED), {**row(22), "prompt": f"1 {TEST}"}]
    settings = {
        "dataset_mixer_list": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "dataset_mixer_eval_list": tiny.write_rows(tmp_path / "eval.jsonl", evals),
        "num_mini_batches": 2,
        "num_training_steps": 3,
    }
    monkeypatch.setenv("OPEN_RL_CACHE", str(tmp_path / "cache"))
    unbroken = train(**settings)
    by_step = [[sample["row"] for sample in traces_of(unbroken.output_dir, step)][::2] for step in (1, 2, 3)]
    assert sorted(by_step[0] + by_step[1]) == [0, 2, 3, 5, 6, 8] and {*by_step[2]} < {0, 2, 3, 5, 6, 8}
    metrics = metrics_of(unbroken.output_dir)
    left_out = [each["batch/bad_rows"] for each in metrics if "batch/bad_rows" in each]
    assert sum(left_out) == round(metrics[-1]["epoch"] * 9) - 9 >= 3 and metrics[-1]["eval/bad_rows"] == 2

    # It stops between the updates of a step that has left a row out, and goes on with an empty cache.
    stop = Hook("pre_step", lambda _: os.kill(os.getpid(), signal.SIGTERM), at=1 + left_out.index(max(left_out)))
    with pytest.raises(Stopped):
        train(**settings, output_dir=tmp_path / "run", callbacks={"stop": stop})
    monkeypatch.setenv("OPEN_RL_CACHE", str(tmp_path / "another"))
    resumed = train(**settings, output_dir=tmp_path / "run")
    assert same_weights(resumed.model_dir, unbroken.model_dir)
    assert without_times(metrics_of(resumed.output_dir)) == without_times(metrics)


def test_many_bad_rows_are_refused_at_the_start_by_train_eval_and_check(train, cli, tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row(0), row(1, NEVER_CALLED), row(2, "42")])
    with pytest.raises(InputError, match=r"2 of the 3 rows .* are bad.*row 2: .* checks nothing"):
        train(dataset_mixer_list=data)
    flags = as_flags({"model_name_or_path": tiny_model(), "reward_workers": 0, "response_length": 4})
    assert "2 of the 3 rows" in cli("check", *flags, "--dataset_mixer_list", data)[2]
    assert "2 of the 3 rows" in cli("eval", *flags, "--dataset_mixer_eval_list", data)[2]
    with pytest.raises(InputError, match="shows every test"):
        train(dataset_mixer_list=tiny.write_rows(tmp_path / "shown.jsonl", [{**row(0), "prompt": TEST}]))


def test_many_bad_rows_that_the_sample_has_missed_stop_the_run(train, monkeypatch, tmp_path):
    monkeypatch.setattr(screen, "_SEARCHED_FOR_THE_SAMPLE", 0)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row(number, "42" if number else TEST) for number in range(9)])
    with pytest.raises(RunError, match="more than code_max_bad_row_share"):
        train(dataset_mixer_list=data)
