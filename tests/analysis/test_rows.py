"""`open-rl eval --rows`"""

import datetime
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from open_rl import InputError
from open_rl.data.files import read_file
from open_rl.data.writing import file_content
from tests.support import ROOT, printed_rows, real_data, rows_of
from tests.tiny import write_rows

GRADER = f"{ROOT}/tests/analysis/graders.py:by_the_rows_chance"


@pytest.fixture
def evaluate(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = ["--model_name_or_path", tiny_model(), "--response_length", 2, "--reward_fn", GRADER, "--reward_workers", 0]
    return lambda *flags: cli("eval", *usual, "--eval_pass_at_k", 8, *flags)


def test_each_row_comes_back_once_with_its_rate_and_is_trained_on(evaluate, fit):
    rows = [{"Question": f"{n}+1?", "chance": chance, "id": {"n": n}} for n, chance in enumerate([1, 0.5, 0, 0.5])]
    rows.insert(1, {"Question": "a" * 500, "chance": 1})
    write_rows(Path("first.jsonl"), rows)
    write_rows(Path("second.jsonl"), [{"prompt": "9+9?", "chance": 1, "Pass Rate": "old"}])
    data = ["--dataset_mixer_eval_list", "first.jsonl", "2.0", "second.jsonl"]
    dropping = ["--filter_eval_rows", "--max_prompt_token_length", 50]
    status, _, errors = evaluate(*data, *dropping, "--rows", "rated.jsonl", "--samples", "samples.jsonl")
    assert status == 0 and "1 of 6 rows" in errors, errors

    def rate_of(row):
        own = [each["reward"] for each in rows_of("samples.jsonl") if each["messages"][0]["content"] == row["Question"]]
        return fmean(own) if own else None

    expected = [row | {"pass_rate": rate_of(row)} for row in rows] + [{"prompt": "9+9?", "chance": 1, "pass_rate": 1}]
    assert rows_of("rated.jsonl") == expected
    assert [row["pass_rate"] for row in expected[:4]] == [1, None, pytest.approx(0.5, abs=0.45), 0]
    fit(dataset_mixer_list=["rated.jsonl"], reward_fn=GRADER, max_prompt_token_length=50, num_training_steps=1)


def test_held_out_rows_of_several_tasks_keep_their_task(evaluate):
    write_rows(Path("easy.jsonl"), [{"question": f"{n}+1?", "chance": 1} for n in range(8)])
    write_rows(Path("hard.jsonl"), [{"question": "9+9?", "chance": 0}])
    easy = ["--tasks.easy.dataset_mixer_list", "easy.jsonl", "--tasks.easy.holdout_share", 0.25]
    hard = ["--tasks.hard.dataset_mixer_list", "easy.jsonl", "--tasks.hard.dataset_mixer_eval_list", "hard.jsonl"]
    status, _, errors = evaluate(*easy, *hard, "--rows", "rated.parquet")
    assert status == 0, errors
    found = [(row["pass_rate_task"], row["pass_rate"]) for row in pq.read_table("rated.parquet").to_pylist()]
    assert found == [("easy", 1), ("easy", 1), ("hard", 0)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rows data.jsonl", "is an input"),
        ("--rows link.jsonl", "is an input"),
        ("--samples ./data.jsonl", "is an input"),
        ("--rows folder/test.jsonl --dataset_mixer_eval_list folder", "is an input"),
        ("--rows link.jsonl --dataset_mixer_list data.jsonl --dataset_mixer_eval_list folder", "is an input"),
        ("--rows out.jsonl --samples out.jsonl", "the same file"),
        ("--rows out.txt", "must end in"),
        ("--rows out.parquet", "the column chance"),
    ],
)
def test_a_bad_place_is_refused_before_sampling(evaluate, flags, message):
    Path("folder").mkdir()
    for name in ("data.jsonl", "folder/test.jsonl"):
        write_rows(Path(name), [{"question": "1+1?", "chance": 1}, {"question": "1+2?", "chance": 0.5}])
    Path("link.jsonl").symlink_to("data.jsonl")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, _, errors = evaluate("--dataset_mixer_eval_list", "data.jsonl", *flags.split())
    assert status == 2 and message in errors and "Evaluating" not in errors, errors
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def rewritten(source, target):
    rows = [row | {"pass_rate": 0.5} for _, row in read_file(source, ["question", "answer"])]
    target.write_bytes(file_content(rows, target))
    return target


def test_answers_keep_their_spelling_and_binary_cells_need_parquet(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"question": "Half?", "answer": 0.50}\n{"question": "K?", "answer": 1e3}\n')
    for name in ("out.jsonl", "out.json"):
        found = printed_rows(cli("data", rewritten(tmp_path / "in.jsonl", tmp_path / name)))
        assert [row["ground_truth"] for row in found] == ["0.50", "1e3"]

    cells = {"question": ["1+1?"], "blob": [b"\xff"], "day": [datetime.date(2020, 1, 2)]}
    pq.write_table(pa.table(cells), tmp_path / "in.parquet")
    found = pq.read_table(rewritten(tmp_path / "in.parquet", tmp_path / "out.parquet"))
    assert found.to_pydict() == cells | {"pass_rate": [0.5]}
    with pytest.raises(InputError, match=r"End its name in \.parquet"):
        rewritten(tmp_path / "in.parquet", tmp_path / "out.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [".jsonl", ".parquet"])
@pytest.mark.parametrize("name", ["verl_gsm8k.parquet", "open_instruct_rlvr.jsonl", "mbpp.jsonl"])
def test_public_data_is_understood_as_before(cli, tmp_path, name, ending):
    def understood(path):
        return [(row["messages"], row["ground_truth"]) for row in printed_rows(cli("data", path))]

    assert understood(rewritten(real_data(name), tmp_path / f"out{ending}")) == understood(real_data(name))
