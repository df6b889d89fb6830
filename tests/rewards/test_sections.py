"""Where a completion's thinking ends."""

from pathlib import Path

import pytest

from open_rl.data.sections import with_its_opening, without_thinking
from open_rl.rewards.verifiers import VERIFIERS
from tests.support import printed_rows

PROGRAM = "```python\nTAGS = '<think> </think>'\n```"


@pytest.mark.parametrize(
    ("completion", "opens_thinking", "answer"),
    [
        ("<think>a</think>b", False, "b"),
        ("a</think>b", False, "b"),
        ("Well. <think>a</think>b", False, "b"),
        ("<think>a</think>b</think>c", False, "b</think>c"),
        ("a</think>b<think>c", True, "b<think>c"),
        (f"<think>a</think>{PROGRAM}", False, PROGRAM),
        (f"a ``` b</think>{PROGRAM}", True, PROGRAM),
        (PROGRAM, False, PROGRAM),
        ("It ends with `</think>`.", False, "It ends with `</think>`."),
        ("print(text.split('</think>'))", False, "print(text.split('</think>'))"),
        ("\n<think>a", False, ""),
        ("Well. <think>a", False, "Well. "),
        ("a", True, ""),
        ("[THINK]a</think>b[/THINK]c", False, "c"),
        ("<think>a[/THINK]b</think>c", False, "c"),
        ("a[/THINK]b", True, "b"),
        ("Well. [THINK]a", False, "Well. "),
        ("Write `[THINK]` first.", False, "Write `[THINK]` first."),
    ],
)
def test_only_the_first_ending_ends_the_thinking(completion, opens_thinking, answer):
    assert without_thinking(with_its_opening(completion, opens_thinking)) == answer


@pytest.mark.parametrize(
    ("name", "completion", "expected"),
    [
        ("tagged_string_matcher", "<think>Is it <answer>Rome</answer>?</think><answer>Rome</answer>", 1),
        ("tagged_string_matcher", "<think>Is it <answer>Rome</answer>?</think>I do not know.", 0),
        ("tagged_string_matcher", "<think>Is it <answer>Rome</answer>?", 0),
        ("tagged_string_matcher", "</answer><answer>Rome", 0),
        ("format", "<think>a</think><answer>It ends with </think>.</answer>", 1),
        ("format", "<think>a</think>b</think><answer>c</answer>", 0),
    ],
)
def test_verifiers_read_what_follows_it(name, completion, expected):
    assert VERIFIERS[name](completion, "Rome") == expected


def test_a_program_may_hold_the_tag(cli):
    (row,) = printed_rows(cli("score", Path(__file__).with_name("cases") / "code_think_tag_as_data.jsonl"))
    assert row["reward"] == row["expected"] == 1
