"""`open-rl compare`, on files whose outcomes are written out here, and on real runs."""

import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

from tests.support import ROOT, metrics_of, rows_of
from tests.tiny import write_rows

GREEDY = {"max_tokens": 24, "temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop_strings": []}


def lines(outcomes, first=0, **fields):
    """`outcomes` has a word for each prompt, and in it a sign for each sample: 1, 0, or ? for an unscored one."""
    return [
        {
            "dataset": "eval.jsonl",
            "row": row,
            "messages": [{"role": "user", "content": f"question {first + row}"}],
            "ground_truth": "7",
            "completion": "an answer",
            "reward": None if sign == "?" else float(sign),
            "correct": sign == "1",
            "sampling": GREEDY,
            **fields,
        }
        for row, word in enumerate(outcomes.split())
        for sign in word
    ]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(cli):
    """Takes names, or lists of lines, and returns the JSON."""

    def run(*evals):
        names = [
            write_rows(Path(f"{n}.jsonl"), each) if isinstance(each, list) else each for n, each in enumerate(evals)
        ]
        status, output, errors = cli("compare", *names, "--json")
        assert status == 0, errors
        found = json.loads(output)
        assert all(warning in errors for warning in found.get("warnings", ()))
        return found

    return run


def write_run(name, evals, **settings):
    Path(name, "evals").mkdir(parents=True)
    Path(name, "config.yaml").write_text(json.dumps({"format_version": 2, "run_name": name, **settings}))
    for step, outcomes in evals.items():
        write_rows(Path(name, "evals", f"step{step}.jsonl"), lines(outcomes))
    return name


def test_prompts_are_paired_by_their_text_in_any_order(compare):
    b = lines("1 " * 7 + "0 " + "1 " + "0 " * 12, dataset="renamed.jsonl")
    b = [line | {"row": row} for row, line in enumerate(reversed(b))]
    found = compare(lines("0 " * 7 + "1 " + "1 " + "0 " * 12), b)
    # Tango's interval for 7 won and 1 lost of 21, which test_intervals.py derives from its definition.
    expected = {"prompts": 21, "a": 2 / 21, "b": 8 / 21, "difference": 6 / 21, "low": 0.026, "high": 0.517}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=6e-4)
    assert [each["prompt"] for each in found["won"]] == [f"question {n}" for n in range(7)]
    assert [(each["prompt"], each["a"], each["b"]) for each in found["lost"]] == [("question 7", 1, 0)]
    assert (found["verdict"], found["prompts_needed"], found["warnings"]) == ("better", None, [])


def test_more_samples_or_repeated_rows_are_not_more_prompts(compare):
    a, b = "0 0 1 1 0 1", "1 1 1 0 1 1"
    once = compare(lines(a), lines(b))
    eight_samples = compare(*(lines(" ".join(sign * 8 for sign in each.split())) for each in (a, b)))
    repeated = compare(*([line | {"row": row} for row, line in enumerate(lines(each) * 8)] for each in (a, b)))
    for name in ("prompts", "a", "b", "low", "high"):
        assert once[name] == eight_samples[name] == repeated[name]
    assert "repeat 6 of the prompts" in repeated["warnings"][0] and not eight_samples["warnings"]


@pytest.mark.parametrize("column", ["ground_truth", "columns_digest", "row"])
def test_rows_with_one_text_stay_apart_if_they_differ_otherwise(compare, column):
    def games(outcomes):
        episode = {} if column == "ground_truth" else {"conversation": []}
        same_text = lines(outcomes, messages=[{"role": "user", "content": "Play."}], **episode)
        return [line | {column: str(line["row"])} for line in same_text]

    found = compare(games("0 0 1 1"), games("1 0 1 0")[::-1])
    assert (found["prompts"], len(found["won"]), len(found["lost"])) == (4, 1, 1)


def test_a_game_whose_rows_are_all_the_same_has_a_problem_for_each(compare):
    game = {"messages": [{"role": "user", "content": ""}], "conversation": [], "columns_digest": "same"}
    found = compare(lines("00 00 11", **game), lines("11 00 11", **game))
    assert (found["prompts"], len(found["won"]), found["warnings"]) == (3, 1, [])


def test_where_nothing_is_correct_the_reward_tells(compare, cli):
    found = compare(lines("0 " * 20, reward=0.25), lines("0 " * 20, reward=0.75))
    assert (found["difference"], found["reward"]["difference"]) == (0, 0.5)
    assert "go by the reward. The reward is clearly higher in b." in cli("compare", "0.jsonl", "1.jsonl")[1]


def test_an_unscored_sample_is_not_a_wrong_one(compare):
    found = compare(lines("11 10 11"), lines("1? 0? ??"))
    assert (found["prompts"], found["a"], found["b"]) == (2, 0.75, 0.5)
    assert "4 of 6 samples are unscored" in found["warnings"][0] and "1 of the prompts" in found["warnings"][1]


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"first": 1}, "Only the 2 that all of them have are compared, and 2 are left out"),
        ({"sampling": GREEDY | {"temperature": 0.7}}, "temperature is 0 in 0.jsonl, and 0.7 in 1.jsonl"),
        ({"sampling": GREEDY | {"max_tokens": 512}}, "response_length is 24 in 0.jsonl, and 512 in 1.jsonl"),
        ({"sampling": None}, "1.jsonl does not say how it was sampled"),
        ({"ground_truth": "8"}, "ground truth differs for 3"),
        ({"prompt_tokens": [9, 5]}, "other tokens for 3"),
        ({"rewards": {"math": 1}}, "gsm8k in 0.jsonl, math in 1.jsonl"),
        ({"has_verdict": False}, "inferred from a reward of at least 1"),
        ({"columns_digest": "other"}, "differ in other columns"),
        ({"conversation": []}, "played as episodes"),
    ],
)
def test_nothing_but_the_model_differs_in_silence(compare, cli, other, warning):
    usual = {"prompt_tokens": [5], "rewards": {"gsm8k": 1}, "columns_digest": "own"}
    (found,) = compare(lines("0 1 0", **usual), lines("1 1 0", **usual | other))["warnings"]
    assert warning in found and warning in cli("compare", "0.jsonl", "1.jsonl")[2]


def test_by_task_and_source_also_where_two_tasks_share_prompts(compare):
    def both(plain, with_tools):
        return lines(plain, task="plain") + lines(with_tools, task="tools", data_source="aime")

    found = compare(both("0 0 1 1", "0 0"), both("0 0 1 0", "1 1"))
    by_task = {name: (own["prompts"], own["a"], own["b"]) for name, own in found["by_task"].items()}
    assert by_task == {"plain": (4, 0.5, 0.25), "tools": (2, 0, 1)}
    assert found["by_data_source"] == {"aime": found["by_task"]["tools"]}
    assert found["by_source"]["eval.jsonl"]["prompts"] == found["prompts"] == 4


def test_it_says_when_the_eval_is_too_small(compare, cli):
    found = compare(lines("0 " * 12 + "1 " * 88), lines("1 " * 12 + "0 " * 8 + "1 " * 80))
    # Connor's formula: (1.96 * sqrt(0.2) + 0.8416 * sqrt(0.2 - 0.04**2))**2 / 0.04**2
    assert (found["verdict"], found["prompts_needed"]) == ("too_few_prompts", 979)
    text = " ".join(cli("compare", "0.jsonl", "1.jsonl")[1].split())
    assert "too small to tell" in text and "about 979 prompts" in text and "b won 12 prompts" in text
    assert compare(lines("1 0 " * 10), lines("1 0 " * 10))["verdict"] == "too_few_prompts"
    assert compare(lines("1 0 " * 250), lines("1 0 " * 250))["verdict"] == "same"
    nearly_alike = compare(lines("00000000 " * 100), lines("00000001 " + "00000000 " * 99))
    assert nearly_alike["verdict"] == "too_few_prompts" and nearly_alike["prompts_needed"] > 300


def test_steps_of_a_run(compare):
    write_run("run@1", {0: "0 0 0 0", 9: "1 0 0 0", 10: "1 1 1 0"})
    for names, expected in {"run@1": (0, 0.75), "run@1@9": (0, 0.25), "run@1@9 run@1": (0.25, 0.75)}.items():
        found = compare(*names.split())
        assert (found["a"], found["b"]) == expected
    each = compare("run@1@0", "run@1@9", "run@1@10")["comparisons"]
    assert [found["b"] for found in each] == [0.25, 0.75]


def test_the_interval_covers_the_seeds(compare):
    def seeds(rate, counts):
        evals = [{0: "0 " * 400, 5: "1 " * count + "0 " * (400 - count)} for count in counts]
        return [write_run(f"{rate}-{n}", own, seed=n, learning_rate=rate) for n, own in enumerate(evals)]

    a, b = seeds(1, [100, 200, 150]), seeds(2, [140, 260, 200])
    assert compare(a[0], b[0])["verdict"] == "better"
    found = compare(*a, "--vs", *b)
    assert found == compare(a[0], b[0], a[1], b[1], a[2], b[2])
    welch = stats.ttest_ind([0.35, 0.65, 0.5], [0.25, 0.5, 0.375], equal_var=False).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(welch, abs=0.01)
    assert (found["verdict"], found["warnings"]) == ("too_few_seeds", [])

    alone = compare(*a)
    assert (alone["a"], alone["b"], alone["evals"]["a"]) == (0, 0.375, ["1-0@0", "1-1@0", "1-2@0"])
    assert "differ only in their seed" in compare(a[0], a[1])["warnings"][0]
    assert "the same seed" in compare(f"{a[0]}@0", a[0], "--vs", *b)["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "compare takes"),
        ("run --vs", "compare takes"),
        ("run --jsno", "Did you mean json"),
        ("missing", "There is no missing"),
        ("run@3", "It has steps 0, 5"),
        ("short", "eval_on_step_0"),
        ("run/evals", "holds no evals"),
        ("other.jsonl", "Give another"),
        ("run other.jsonl", "no prompt in common"),
        ("run unscored.jsonl", "No prompt has a scored sample"),
        ("run data.jsonl", "line 1 is no sample of an eval"),
        ("run damaged.jsonl", "line 2 is damaged"),
        ("run empty.jsonl", "holds no samples"),
        ("run run@5 --vs short", "same eval twice"),
    ],
)
def test_what_cannot_be_compared_is_refused(cli, arguments, message):
    write_run("run", {0: "0 0", 5: "1 0"})
    write_run("short", {5: "1 0"})
    write_rows(Path("other.jsonl"), lines("1 1", first=10))
    write_rows(Path("unscored.jsonl"), lines("? ?"))
    write_rows(Path("data.jsonl"), [{"question": "1+1?", "answer": "2"}])
    write_rows(Path("damaged.jsonl"), [*lines("1"), [1], *lines("1")])
    write_rows(Path("empty.jsonl"), [])
    status, output, errors = cli("compare", *arguments.split())
    assert (status, output) == (2, "") and message in errors


def test_a_last_line_counts_if_it_is_whole(compare, caplog):
    text = write_rows(Path("whole.jsonl"), lines("1 1 0", extras={"x": float("nan")}, completion="\ud83d")).read_text()
    Path("unended.jsonl").write_text(text.rstrip())
    Path("cut.jsonl").write_text(text[:-20])
    assert compare("whole.jsonl", "unended.jsonl")["prompts"] == 3
    assert compare("whole.jsonl", "cut.jsonl")["prompts"] == 2 and "ends within line 3" in caplog.text


def test_a_prompt_cannot_write_to_the_terminal(compare, cli):
    messages = [{"role": "user", "content": "\x1b]0;title\x07\r\nb lost 9 prompts"}]
    compare(lines("0", messages=messages), lines("1", messages=messages))
    assert r"row 0: \x1b]0;title\x07\r b lost 9 prompts" in cli("compare", "0.jsonl", "1.jsonl")[1]


def test_runs_of_earlier_releases(compare):
    shutil.unpack_archive(ROOT / "tests/stored/fixtures/0.2.0/finished.tar.xz", filter="data")
    for run in ("run", ROOT / "tests/format_1/run"):
        found = compare(run)
        evals = [row for row in metrics_of(run) if "eval/scores" in row]
        assert (found["a"], found["b"]) == pytest.approx([row["eval/pass_at_1"] for row in evals])
        assert (found["reward"]["a"], found["reward"]["b"]) == pytest.approx([row["eval/scores"] for row in evals])
        assert not any("sampl" in warning for warning in found["warnings"])

    shutil.copytree("run", "hotter")
    config = Path("hotter/config.yaml")
    config.write_text(config.read_text().replace("eval_temperature: null", "eval_temperature: 1.5"))
    assert "1.5 in hotter@2" in compare("run", "hotter")["warnings"][0]


def test_real_runs_agree_with_their_metrics_and_a_resume_with_other_sampling_is_noticed(fit, compare, eval_data):
    own = {"dataset_mixer_eval_list": eval_data, "eval_on_step_0": True, "eval_pass_at_k": 8, "num_training_steps": 1}
    own["reward_fn"] = f"{ROOT}/tests/analysis/graders.py:even_or_unscored"
    runs = [fit(**own, seed=seed).output_dir for seed in (1, 2)]
    found = compare(runs[0])
    assert [found["a"], found["b"]] == pytest.approx([row["eval/pass_at_1"] for row in metrics_of(runs[0])])
    assert 0 < found["a"] < 1 and all("unscored" in warning for warning in found["warnings"]) and found["warnings"]
    assert any("differ only in their seed" in warning for warning in compare(*runs)["warnings"])

    fit(**own | {"num_training_steps": 2}, seed=1, eval_response_length=5, output_dir=runs[0])
    assert any("response_length is 12" in warning for warning in compare(runs[0])["warnings"])
    assert all(line["has_verdict"] for line in rows_of(runs[0] / "evals/step2.jsonl") if line["reward"] is not None)
