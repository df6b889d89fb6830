"""Which charts a page has, what their curves hold, and where the command writes it."""

import pytest

from open_rl.report.content import page_content
from open_rl.stored.folder import locked
from tests.report.made_up import write_run


def sections_of(*folders):
    charts = page_content(list(folders))["charts"]
    return {heading: [chart["metric"] for chart in own] for heading, own in charts.items()}


def curve_of(folder, metric):
    return page_content([folder])["runs"][0]["curves"][metric]


def under(prefixes, **values):
    return {prefix + name.replace("__", "/"): value for prefix in prefixes for name, value in values.items()}


def test_a_lone_set_with_a_lone_source_is_drawn_once(tmp_path):
    prefixes = ["eval/", "eval/set/", "eval/set/source/"]
    row = under(prefixes, scores=0.5, pass_at_1=0.5, objective__math_reward=0.5, objective__math_correct_rate=0.5)
    assert sections_of(write_run(tmp_path, [{"step": 1, **row}])) == {"Eval": ["eval/pass_at_1", "eval/scores"]}


def test_without_a_verifier_no_share_is_called_correct(tmp_path):
    row = {"step": 1, "scores": 0.5, "unsolved_batch_size_ratio": 1, "eval/scores": 0.5, "eval/pass_at_1": 0}
    assert sections_of(write_run(tmp_path, [row])) == {"Eval": ["eval/scores"], "Training": ["scores"]}


def test_what_is_lost_is_drawn_once_there_is_any(tmp_path):
    names = ["batch/filtered_prompts_pct", "val/unscored_rate", "optim/skipped_updates"]
    for value, expected in ((0, names[:1]), (1, names)):
        run = write_run(tmp_path, [{"step": 1, **dict.fromkeys(names, value)}])
        assert sections_of(run) == {"What is filtered, lost or failing": expected}


def test_missing_values_are_gaps_but_a_metric_of_every_tenth_step_is_a_line(tmp_path):
    rows = [{"step": step, "scores": 1, "optim/grad_norm": 2, "batch/trained_tokens": 5} for step in range(1, 31)]
    rows[2]["scores"] = None
    del rows[5]["scores"]
    rows[7] |= {"optim/grad_norm": 0, "batch/trained_tokens": 0}
    for row in rows[9::10]:
        row["mine"] = 3
    write_run(tmp_path, rows)
    for metric, gaps in {"scores": [3, 6], "optim/grad_norm": [8], "mine": []}.items():
        curve = curve_of(tmp_path, metric)
        assert [x for x, y in zip(curve["x"], curve["y"], strict=True) if y is None] == gaps


def test_long_runs_share_their_spans_and_keep_a_spike(tmp_path):
    rows = [{"step": step, "scores": 99 if step == 4321 else 1} for step in range(1, 10_001)]
    content = page_content([write_run(tmp_path / "a", rows), write_run(tmp_path / "b", rows[:4330])])
    long, short = (run["curves"]["scores"] for run in content["runs"])
    assert len(long["x"]) == 500 and short["x"] == long["x"][:217] and long["x"][-1] == 10_000
    assert [long[name][216] for name in ("span", "y", "low", "high")] == [[4321, 4340], 118 / 20, 1, 99]
    assert [short[name][216] for name in ("span", "y")] == [[4321, 4330], 108 / 10]


def test_a_run_is_running_only_while_it_holds_its_folder(tmp_path):
    write_run(tmp_path, [{"step": 1}], is_finished=False)
    with locked(tmp_path, "output_dir"):
        assert page_content([tmp_path])["runs"][0]["state"] == "running"
    assert page_content([tmp_path])["runs"][0]["state"] == "unfinished"


def test_a_comparison_leaves_each_runs_own_page(cli, tmp_path):
    a, b = (write_run(tmp_path / name, [{"step": 1, "scores": 1}]) for name in "ab")
    assert cli("report", a, a / ".." / "a")[:2] == (0, f"{a / 'report.html'}\n")
    own = (a / "report.html").read_text()
    assert "<h1>a</h1>" in own
    assert cli("report", a, b)[:2] == (0, f"{a / 'comparison.html'}\n")
    assert cli("report", "--output", tmp_path / "new" / "both.html", a, b)[0] == 0
    assert "<h1>a, b</h1>" in (tmp_path / "new" / "both.html").read_text()
    assert (a / "report.html").read_text() == own


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "needs the output_dir"),
        (["elsewhere"], "no metrics.jsonl"),
        ([".", "--out", "a.html"], "optionally --output FILE.html"),
        ([".", "--output"], "optionally --output FILE.html"),
        ([".", "--output", "metrics.jsonl"], "ends in .html"),
        ([".", "--output", "metrics.jsonl/a.html"], "is not a folder"),
    ],
)
def test_a_wrong_command_is_refused(cli, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(write_run(tmp_path))
    status, _, errors = cli("report", *arguments)
    assert status == 2 and expected in errors


def test_long_episodes_do_not_make_the_page_huge(tmp_path):
    turns = [{"role": "tool", "content": "x" * 5000}] * 100
    lines = [{"group": group, "task": str(group), "reward": 1, "conversation": turns} for group in range(8)]
    (run,) = page_content([write_run(tmp_path, samples=dict.fromkeys((1, 2, 3), lines))])["runs"]
    assert len(str(run["groups"])) < 4e6 and {group["step"] for group in run["groups"]} == {1, 3}
