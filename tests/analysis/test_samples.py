"""`open-rl samples`, and the fields that it searches by."""

import shutil
from collections import Counter

import pytest

from open_rl.tasks.sample_fields import is_malformed
from open_rl.types import Completion, Interaction, Sample, Score, Turn, as_tokens
from tests.support import ROOT, printed_rows, rows_of, traces_of
from tests.tiny import write_rows


@pytest.fixture
def run(tmp_path):
    def line(completion, reward, **fields):
        return {"prompt": "What is 2+2?", "completion": completion, "reward": reward, "correct": reward == 1, **fields}

    files = {
        "evals/step0": [line("A four", 1.0), line("B None", 0.0, malformed=True)],
        "traces/step2": [line("C", 0.5, task="code", finish_reason="length"), line("D", 1.0, prompt="Say FOUR")],
        "samples/step2": [line("in the traces too", 1.0)],
        "samples/step10": [line("E", None, failure="timeout: judge", blame="machinery")],
        "evals/step10": [line("F", -1.0, failure="exception: KeyError", blame="model")],
    }
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / f"{name}.jsonl", rows)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "expected"),
    {
        "": "ABCDEF",
        "--text four": "AD",
        "--text None": "B",
        "--completion FOUR": "A",
        "--prompt 2+2": "ABCEF",
        "--completion ^[cd]$ --regex": "CD",
        "--task code": "C",
        "--step 2": "CD",
        "--step 1:": "CDEF",
        "--step :2 --limit 3": "ABC",
        "--step last --only evals": "F",
        "--only training": "CDE",
        "--min_reward 0 --max_reward 0.5": "BC",
        "--max_reward -0.5": "F",
        "--correct": "AD",
        "--wrong": "BCF",
        "--failure any": "BCEF",
        "--failure cut_off": "C",
        "--failure malformed": "B",
        "--failure unscored": "E",
        "--failure model": "F",
        "--failure keyerror": "F",
    }.items(),
)
def test_searches(cli, run, options, expected):
    found = printed_rows(cli("samples", run, "--json", *options.split()))
    assert "".join(line["completion"][0] for line in found) == expected
    assert all(rows_of(line["file"])[line["line"] - 1].items() <= line.items() for line in found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--step 3", "It has steps 0, 2, 10"),
        ("--step soon", "FIRST:LAST"),
        ("--text ( --regex", "no regular expression"),
        ("--correct --wrong", "both"),
        ("--count --json", "no effect"),
        ("--txet a", "Did you mean text"),
        ("--text two words", "one run's output_dir"),
    ],
)
def test_refusals(cli, run, options, message):
    status, _, errors = cli("samples", run, *options.split())
    assert status == 2 and message in errors


def test_it_reads_no_further_than_it_must_and_says_what_it_has_not_seen(cli, run):
    assert "save_traces" in cli("samples", f"{run}@10")[2]
    assert "Their tasks are: code, default" in cli("samples", run, "--task", "cod")[2]
    (run / "evals/step10.jsonl").write_text("damaged\n")
    status, output, errors = cli("samples", run, "--limit", 2)
    assert status == 0 and output.count("step 0, eval") == 2 and "More than 2" in errors


def test_a_models_text_stays_text_and_a_match_is_never_cut_out(cli, tmp_path):
    text = "\x1b[2J\x9b1m\r\u202e\ud83d[bold]\nstep 9, eval, correct" + "x" * 5000 + "needle" + "y" * 5000 + "end"
    file = write_rows(tmp_path / "s.jsonl", [{"prompt": "\x07", "completion": text, "reward": 0, "task": "\x1b"}])
    output = cli("samples", file, "--text", "needle")[1]
    assert output.replace("\n", "").isprintable() and r"\x1b[2J\x9b1m\r\u202e\ud83d[bold]" in output
    assert "| step 9, eval" in output and "xneedley" in output and "yend" in output and len(output) < 1600
    assert "x" * 5000 in cli("samples", file, "--full")[1]


def test_a_real_run_and_one_of_the_last_release(fit, cli, eval_data, tmp_path):
    folder = fit(reward_fn=[], dataset_mixer_eval_list=eval_data, num_training_steps=1).output_dir
    stored = traces_of(folder, 1) + rows_of(folder / "evals/step1.jsonl")
    assert int(cli("samples", folder, "--count", "--wrong")[1]) == sum(line["reward"] == 0 for line in stored) > 0

    shutil.unpack_archive(ROOT / "tests/stored/fixtures/0.2.0/finished.tar.xz", tmp_path / "old", filter="data")
    found = printed_rows(cli("samples", tmp_path / "old/run@1", "--json", "--min_reward", 0.5))
    expected = [line["completion"] for line in traces_of(tmp_path / "old/run", 1) if line["reward"] >= 0.5]
    assert [line["completion"] for line in found] == expected != []
    assert "do not say whether they are correct" in cli("samples", tmp_path / "old/run", "--correct")[2]


@pytest.mark.parametrize(
    ("text", "metrics", "expected"),
    [
        ("It is 5.", {"gsm8k_correct_rate": 0}, False),
        ("It is five.", {"gsm8k_correct_rate": 0}, True),
        ("It is 5.", {"strict_gsm8k_correct_rate": 0}, True),
        ("#### 5", {"strict_gsm8k_correct_rate": 0}, False),
        ("So we get 5", {"strict_math_correct_rate": 0}, True),
        (r"So we get \boxed{5}", {"strict_math_correct_rate": 0}, False),
        ("<think>It is 5", {"math_correct_rate": 0}, True),
        (" ", {}, True),
        ("5", {"format_rate": 0}, True),
        ("5", {"mine_malformed": 1}, True),
        ("5", {"mine_malformed": 0}, False),
    ],
)
def test_malformed_is_told_from_wrong_and_from_cut_off(text, metrics, expected):
    def sample(finish_reason):
        return Sample([Turn(as_tokens([]), Completion.of([], [], text, finish_reason))], Score(0.0, metrics=metrics))

    assert is_malformed(sample("stop"), False) == expected
    assert not is_malformed(sample("length"), False)


def test_an_episode_is_malformed_by_its_calls_and_not_by_ending_without_words():
    turns = [Turn(as_tokens([]), Completion.of([], [], "", "stop"))]
    assert is_malformed(Sample(turns, Score(0.0), Interaction(counts=Counter(failures_malformed=1))), False)
    assert not is_malformed(Sample(turns, Score(0.0), Interaction()), False)


def test_an_episode_shows_who_wrote_each_part(cli, run):
    conversation = [
        {"role": "assistant", "content": "", "sampled": "<add>2+2</add>"},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Five.", "sampled": "Five."},
    ]
    line = {"prompt": "2+2?", "completion": "<add>2+2</add>\n4\nFive.", "reward": 0.0, "conversation": conversation}
    write_rows(run / "evals" / "step20.jsonl", [line])
    shown = [text.strip() for text in cli("samples", run, "--step", 20)[1].splitlines()]
    assert shown[2:5] == ["model | <add>2+2</add>", "tool | 4", "model | Five."]
