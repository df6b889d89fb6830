"""What counts as correct where no verifier and no `correct` value says so."""

import pytest

from open_rl.rewards.checkers import likeliest_checkers, possible_checkers
from tests import tiny
from tests.support import as_flags, rows_of

FUNCTIONS = """
def check(completions, answer, **kwargs):
    return [float(truth == "yes") for truth in answer]

def accuracy(completions, **kwargs):
    return check(completions, kwargs["answer"])

def abstains(completions, answer):
    return [None] * len(completions)

def format_reward(completions, answer):
    return [1.0] * len(completions)

def bonus(completions, **kwargs):
    return [1.0] * len(completions)
"""


@pytest.mark.parametrize(
    ("names", "weights", "rates"),
    [
        (["check", "bonus"], [1, 1], [1, 0]),
        (["accuracy", "format_reward"], [1, 1], [1, 0]),
        (["check", "bonus"], [1, -0.1], [1, 0]),
        (["check", "bonus"], [0.75, 0.25], [1, 0]),
        (["abstains", "bonus"], [1, 1], [1, 1]),
    ],
)
def test_a_bonus_makes_no_answer_right_and_a_penalty_none_wrong(cli, tiny_model, tmp_path, names, weights, rates):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    rows = [{"question": "one?", "answer": "yes"}, {"question": "two?", "answer": "no"}]
    settings = {
        "model_name_or_path": tiny_model(),
        "dataset_mixer_eval_list": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "response_length": 2,
        "reward_workers": 0,
        "rows": tmp_path / "rated.jsonl",
    }
    functions = [f"{tmp_path / 'mine.py'}:{name}" for name in names]
    status, _, errors = cli("eval", *as_flags(settings), "--reward_fn", *functions, "--reward_weights", *weights)
    assert status == 0, errors
    assert [row["pass_rate"] for row in rows_of(tmp_path / "rated.jsonl")] == rates
    assert ("pass_rate goes by a reward" in errors) == ("abstains" not in names)


def test_any_column_may_be_what_a_function_checks_against():
    functions = {
        "style": ["completions", "limit"],
        "runs_tests": ["completions", "test_list"],
        "grade": ["completions", "answer"],
    }
    assert possible_checkers(functions, ["Test List", "answer"]) == {"runs_tests", "grade"}
    assert likeliest_checkers(functions) == ["grade"]
    assert likeliest_checkers({**functions, "accuracy": ["completions"], "correct_format": []}) == ["accuracy"]
