"""Pages of runs whose numbers are chosen, in a real browser."""

import json
import time

import pytest

from open_rl.stored.folder import locked
from tests.report.browser import DRAWN, LEAST_CONTRAST, point_at, scrolls_sideways, texts, tooltip_at, traces
from tests.report.made_up import answer, page_of, write_run

MARKUP = '</script><img src=x onerror="document.title=`hacked`"><!--<script>@@DATA@@ &amp; <think>'


def sample(text, reward, group=0, **fields):
    line = {"group": group, "prompt": f"Prompt {group}", "completion": text, "reward": reward, "correct": reward == 1}
    return line | {"finish_reason": "stop", **fields}


@pytest.fixture
def awkward_run(tmp_path):
    """It has markup wherever there is text, and long words."""
    turns = [
        {"role": "assistant", "content": "", "sampled": MARKUP},
        {"role": "tool", "name": "<b>calc", "content": "x" * 3000 + " the ending"},
    ]
    samples = [
        sample(MARKUP + "\ud83d", 1, prompt=MARKUP, ground_truth=MARKUP, rewards={"<b>term": 1}),
        sample("", 0, finish_reason="length"),
        sample("y" * 500, None, failure=MARKUP, blame="machinery"),
        sample("", 0, group=1, conversation=turns, trained_tokens=3),
    ]
    evals = {
        0: [answer(row, 0, "plain", task=f"<b>{row % 2}") for row in range(40)],
        2: [answer(row, 1, "<b>`code`", task=f"<b>{row % 2}") for row in range(40)],
    }
    metrics = [
        {"step": step, "scores": step, "<b>mine": 1, "time/total": 2, "time/<b>part": 1, "objective/f_correct": 1}
        for step in (1, 2)
    ]
    folder = tmp_path / f"<b>{'long_name_' * 9}"
    write_run(folder, metrics, evals, {2: samples}, changes=[(1, "<b>name", MARKUP, "z" * 200)], note=MARKUP)
    (folder / "warnings.jsonl").write_text(json.dumps({"step": 2, "text": "<b>Look out"}) + "\n")
    return folder


@pytest.mark.parametrize("colours", ["light", "dark"])
@pytest.mark.slow_after_first_case
def test_text_stays_text_and_is_readable_on_a_narrow_page(show, awkward_run, colours):
    page = show(page_of(awkward_run), width=700, color_scheme=colours)
    assert page.locator("img, b, think").count() == 0 and page.title() == awkward_run.name
    assert {MARKUP, "<b>`code`"} <= set(texts(page, ".text"))
    assert {"(empty)", "tool: <b>calc"} <= set(texts(page, ".note, small"))
    assert "\u201c<b>`code`\u201d (0.0% to 100.0% of answers)" in page.text_content("#summary")
    assert texts(page, ".warning") == ["Warning at step 2: <b>Look out"]
    assert page.locator(".warning").bounding_box()["y"] < page.locator("#summary").bounding_box()["y"]
    assert texts(page, "#time .row > span") == ["<b>part 1 s", "other 1 s"]
    assert not scrolls_sideways(page) and page.evaluate(LEAST_CONTRAST) >= 4.5

    before, after = (page.locator(".side").nth(n).bounding_box() for n in range(2))
    assert after["y"] > before["y"] and after["width"] > 600
    long_result = page.locator("#groups .turn .text").last
    assert long_result.text_content().endswith("the ending") and len(long_result.text_content()) < 1000
    long_result.locator("button").click()
    assert long_result.text_content() == "x" * 3000 + " the ending" and not scrolls_sideways(page)


def test_samples_are_searched_and_the_choice_outlasts_a_reload(show, tmp_path):
    samples = {
        1: [
            sample("It is (7).", 1, task="sums"),
            sample("Perhaps 8", 0, task="sums", finish_reason="length"),
            sample("print(7)", 0, 1, task="code", failure="timeout: too slow", blame="model"),
        ],
        50: [sample("a", 1234.5, task="sums"), sample("b", 1231, task="sums"), sample("c", 0.9996, task="sums")],
        99: [sample("lost", None, task="sums", failure="service: 429", blame="machinery", trained_tokens=0)],
    }
    evals = {0: [answer(0, 0, "held out", task="sums")], 99: [answer(0, 1, "PERHAPS 7", task="sums")]}
    page = show(page_of(write_run(tmp_path, [{"step": 99, "objective/f_correct": 1}], evals, samples)))

    def found(**choices):
        page.click("#find-all")
        for name, value in choices.items():
            control = page.locator(f"#find-{name}")
            control.select_option(value) if name in ("task", "step", "outcome") else control.fill(value)
        answers = texts(page, "#groups .sample > .text")
        assert page.text_content("#found") == f"{len(answers)} of 9 samples on this page"
        return answers

    assert found(text="perhaps") == ["Perhaps 8", "PERHAPS 7"] and texts(page, "mark") == ["Perhaps", "PERHAPS"]
    assert found(text="(7)") == ["It is (7).", "print(7)"]
    assert found(text="too slow") == found(task="code") == found(outcome="The model's failure") == ["print(7)"]
    assert found(outcome="Any failure") == ["lost", "print(7)"]
    assert found(outcome="Unscored") == ["lost"] and "not trained on: it has no reward" in page.text_content("#groups")
    assert found(outcome="Right") == ["It is (7).", "PERHAPS 7"]
    assert found(step="Eval, step 0") == ["held out"] and found(text="nowhere") == []
    assert found(most="0", task="sums") == ["Perhaps 8", "held out"]
    assert found(least="0.5", step="Training, step 50") == ["a", "b", "c"]
    assert texts(page, "#groups .reward") == ["reward 1234.5", "reward 1231", "reward 0.9996"]
    page.reload()
    assert texts(page, "#groups .sample > .text") == ["a", "b", "c"]
    assert page.get_by_label("Step").input_value() == "Training, step 50"


@pytest.mark.slow
def test_gaps_spans_and_zoom(show, tmp_path):
    rows = [{"step": step, "scores": step, "val/stop_rate": 0} for step in range(1, 5001)]
    for row in rows[:100]:
        row["now and then"] = None if row["step"] % 5 else 1  # A value between two gaps must show too.
    for row in rows[1000:1100]:
        row["scores"] = None
    page = show(page_of(write_run(tmp_path, rows)))
    drawn = page.evaluate(DRAWN)
    assert page.locator('[data-metric="scores"] .trace:last-child .js-line').count() == 2
    assert traces(drawn["now and then"], "alone")[0]["x"] == list(range(5, 101, 5))
    assert drawn["val/stop_rate"]["y"][0] == "0%" and drawn["val/stop_rate"]["y"][-1] == "100%"

    heading, [[value, facts]] = tooltip_at(page, "scores", 3000)
    first, last = (int(word.replace(",", "")) for word in heading.split()[3::2])
    assert heading.startswith("Mean of steps") and last - first == 9 and abs(last - 3000) <= 20
    assert (value, facts) == (str((first + last) / 2), f"range {first} to {last}")

    reset = page.locator('[data-metric="scores"]').get_by_text("Reset zoom")
    assert reset.is_hidden()
    page.mouse.down()
    point_at(page, "scores", 4000)
    page.mouse.up()
    reset.wait_for()
    assert "1,000" not in page.evaluate(DRAWN)["scores"]["x"]
    reset.click()
    assert page.evaluate(DRAWN)["scores"]["x"] == drawn["scores"]["x"] and reset.is_hidden()


@pytest.mark.slow
def test_a_sweep_names_its_runs_by_what_differs(show, tmp_path):
    folders = []
    rates = [1e-7 * 2**power for power in range(9)]
    for rate in rates:
        for seed in (1, 2) if rate in rates[:3] else (1,):
            steps = 2 if (rate, seed) == (rates[0], 2) else 4
            row = {"lr": rate, "eval/scores": seed / 10, "eval/scores_stderr": 0.1}
            rows = [{"step": step, "scores": step + seed, **row} for step in range(1, steps + 1)]
            folders.append(write_run(tmp_path / f"a_long_name_{len(folders)}", rows, learning_rate=rate, seed=seed))
    page = show(page_of(*folders), width=700)
    drawn = page.evaluate(DRAWN)
    lines = traces(drawn["scores"])
    assert len({json.dumps(line["line"]) for line in lines}) == 9 and drawn["lr"]["axis"] == "log"
    assert (lines[0]["y"], lines[1]["y"]) == ([2.5, 3.5, 4, 5], [2.5, 3.5, 4.5, 5.5])  # One seed has ended early.
    assert traces(drawn["eval/scores"])[1]["error"] == [0.1] * 4
    assert set(traces(drawn["eval/scores"], "band")[1]["y"]) == {0.1, 0.2, None}
    assert texts(page, "#settings details:first-child td:first-child") == ["seed", "learning_rate"]

    heading, rows = tooltip_at(page, "scores", 3)
    assert heading == "At step 3" and len(rows) == 11 + 2
    assert rows[:4] == [
        ["learning_rate 1e-07, seed 1", "4", ""],
        ["learning_rate 2e-07, mean of 2 seeds", "4.5", "range 4 to 5"],
        ["learning_rate 2e-07, seed 1", "4", ""],
        ["learning_rate 2e-07, seed 2", "5", ""],
    ]
    box = page.locator("#tooltip").bounding_box()
    assert min(box["x"], box["y"]) >= 0 and max(box["x"] + box["width"], box["y"] + box["height"]) <= 700
    assert page.locator("#legend").bounding_box()["y"] == 0 and not scrolls_sideways(page)

    page.uncheck("#shows-2")
    assert traces(page.evaluate(DRAWN)["scores"])[1]["y"] == [3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.long
def test_a_run_of_one_step_and_one_of_none(show, tmp_path):
    page = show(page_of(write_run(tmp_path / "one", [{"step": 1, "scores": 0.5}], samples={1: [sample("a", 1)]})))
    assert page.text_content("#state").startswith("Finished 1 of 1 step \u00b7 Page written")
    assert page.evaluate(DRAWN)["scores"]["x"] == ["1"] and page.locator(".sample").count() == 1

    page = show(page_of(write_run(tmp_path / "none", planned=20, is_finished=False, save_traces=True)))
    assert page.text_content("#state").startswith("Not finished, and not running 0 of 20 steps")
    assert texts(page, "section:visible h2") == ["Curves", "Settings"] and "No metric" in page.text_content("#curves")
    assert texts(page, "#settings td:visible") == ["save_traces", "true"]


@pytest.mark.slow
@pytest.mark.long
def test_a_live_runs_page_that_has_grown_old_says_so(show, tmp_path, monkeypatch):
    write_run(tmp_path, [{"step": 3, "time/total": 10}], planned=20, is_finished=False)
    an_hour_ago = time.time() - 3600
    with locked(tmp_path, "output_dir"), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: an_hour_ago)
        path = page_of(tmp_path)
    page = show(path)
    assert page.text_content("#state").startswith("No news 3 of 20") and "may have died" in texts(page, ".warning")[0]
