"""Pages that runs have written themselves, in a real browser, against those runs' files."""

import math
import re
import shutil
import signal
from statistics import fmean, stdev

import pytest

import open_rl
from open_rl import Stopped
from tests import seeing, tiny
from tests.critic_reference import PPO
from tests.report.browser import DRAWN, browser_or_skip, scrolls_sideways, texts, tooltip_at, traces
from tests.supervised.support import ROWS
from tests.support import REWARDS, Hook, metrics_of, rows_of, traces_of
from tests.talker import COMMON, KINDS

SETS = {"a": range(20, 25), "b": range(30, 34)}


@pytest.fixture
def browser():
    """It is each test's own, since a run cannot start while one is open."""
    yield from browser_or_skip()


def gamed(completions, completion_ids):
    """It pays for digits, whatever is right."""
    return [
        {"score": sum(map(str.isdigit, text)) / 4, "correct": sum(ids) % 2, "words": len(text.split())}
        for text, ids in zip(completions, completion_ids, strict=True)
    ]


def assert_curves_are_the_metrics(drawn, folder):
    for metric, chart in drawn.items():
        rows = [row for row in metrics_of(folder) if metric in row]
        expected = [1 - row[metric] if metric.endswith("unsolved_batch_size_ratio") else row[metric] for row in rows]
        (line,) = traces(chart)
        assert (line["x"], line["y"]) == ([row["step"] for row in rows], expected), metric


def mean_by_prompt(lines, read):
    rows = sorted({line["row"] for line in lines})
    return [fmean(read(line) for line in lines if line["row"] == row) for row in rows]


def test_every_number_agrees_with_the_runs_files(fit, show, tmp_path):
    sets = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.questions(rows)) for name, rows in SETS.items()}
    folder = fit(
        dataset_mixer_eval_list=sets,
        reward_fn=[gamed, f"{REWARDS}:varied"],
        eval_on_step_0=True,
        eval_pass_at_k=2,
        response_length=4,
        reward_workers=0,
        callbacks={"mine": Hook("post_step", lambda trainer: trainer.record_metric("mine", trainer.global_step))},
    ).output_dir
    before, after = (rows_of(folder / "evals" / f"step{step}.jsonl") for step in (0, 3))
    page = show(folder / "report.html", width=700)
    assert not scrolls_sideways(page) and page.text_content("#state").startswith("Finished 3 of 3 steps")
    warnings = [f"Warning at step {row['step']}: {row['text']}" for row in rows_of(folder / "warnings.jsonl")]
    assert texts(page, ".warning") == [text.replace("`", "") for text in warnings] and "cut off" in str(warnings)

    # The curves.
    drawn = page.evaluate(DRAWN)
    assert_curves_are_the_metrics(drawn, folder)
    of_each_set = ["pass_at_1", "scores", "pass_at_2", "objective/gamed_words", "objective/varied_reward"]
    assert {f"{prefix}{name}" for prefix in ("eval/", "eval/a/", "eval/b/") for name in of_each_set} <= drawn.keys()
    assert {"unsolved_batch_size_ratio", "scores", "objective/gamed_reward", "mine"} <= drawn.keys()
    right = [mean_by_prompt(lines, lambda line: line["correct"]) for lines in (before, after)]
    errors = [stdev(shares) / math.sqrt(len(shares)) for shares in right]
    assert traces(drawn["eval/pass_at_1"])[0]["error"] == pytest.approx(errors)
    heading, [[value, _]] = tooltip_at(page, "eval/pass_at_1", 3)
    assert (heading, value) == ("At step 3", f"{100 * fmean(right[1]):.4g}% \u00b1 {100 * errors[1]:.2g}%")

    # The sentences, and the table of sets.
    def shares(read):
        return [f"{fmean(read(lines)):.1%}" for lines in (before, after)]

    said = " ".join(texts(page, ".sentence"))
    single = shares(lambda lines: [line["correct"] for line in lines])
    double = shares(lambda lines: [share > 0 for share in mean_by_prompt(lines, lambda line: line["correct"])])
    cut_off = shares(lambda lines: [line["finish_reason"] == "length" for line in lines])
    rewards = [fmean(line["reward"] for line in lines) for lines in (before, after)]
    lengths = [fmean(len(line["completion_tokens"]) for line in lines) for lines in (before, after)]
    assert re.match(rf"On 9 held-out prompts, .* {single[0]} at step 0 \w+ {single[1]} at step 3", said)
    assert re.search(
        rf"pass@1 went from {single[0]} to {single[1]}, pass@2, [^.]* from {double[0]} to {double[1]}", said
    )
    assert (
        f"from {rewards[0]:.3f} to {rewards[1]:.3f}" in said and f"{lengths[0]:.1f} to {lengths[1]:.1f} tokens" in said
    )
    assert f"{cut_off[0]} were cut off before, and {cut_off[1]} are now" in said
    first, last = metrics_of(folder)[0], metrics_of(folder)[-1]
    for number, (name, rows) in enumerate(SETS.items(), 2):
        expected = [name, str(len(rows)), "correct", *(f"{row[f'eval/{name}/pass_at_1']:.1%}" for row in (first, last))]
        assert texts(page, f"#summary tr:nth-child({number}) td")[:5] == expected

    # The same prompts before and after, and a step's samples.
    changes = [late - early for early, late in zip(*right, strict=True)]
    counts = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    assert f"{counts[0]} got better, {counts[1]} got worse" in page.text_content("#pairs-note")
    page.click("#pairs .more")
    assert page.locator("#pairs .card").count() == 9
    for card in page.locator("#pairs .card").all():
        prompt = card.locator(".prompt .text").text_content()
        for side, lines in zip(card.locator(".side").all(), (before, after), strict=True):
            assert_samples_are(side, [line for line in lines if line["messages"][0]["content"] == prompt])
    page.select_option("#find-step", "Training, step 2")
    traced = rows_of(folder / "traces" / "step2.jsonl")
    assert_samples_are(page.locator("#groups"), traced)
    advantages = [float(text.partition("advantage ")[2]) for text in texts(page, "#groups .sample .row small")]
    assert sorted(advantages) == pytest.approx(sorted(line["advantage"] for line in traced), rel=0.01, abs=1e-6)
    seconds = fmean(row["time/total"] for row in metrics_of(folder)[1:])
    assert float(page.text_content("#time h4").split()[0]) == pytest.approx(seconds, rel=0.01)


def assert_samples_are(element, lines):
    shown = element.evaluate("""(element) => [...element.querySelectorAll(".sample")].map((sample) => [
        sample.querySelector(":scope > .text")?.textContent ?? "",
        Number(sample.querySelector(".reward").textContent.split(" ")[1]),
        Boolean(sample.querySelector(".tag.right")),
        Number(sample.querySelector("small").textContent.match(/(\\d+) token/)[1]),
    ])""")
    expected = [
        [text if text.strip() else "", line["reward"], line["correct"], len(line["completion_tokens"])]
        for line in lines
        for text in [line["completion"]]
    ]
    assert sorted(shown) == sorted(expected)


@pytest.mark.slow
def test_the_page_follows_a_run_through_a_stop_a_failure_a_resume_and_a_stage(fit, show, tmp_path):
    """The run has a critic."""
    page_file = tmp_path / "run" / "report.html"
    settings = {**PPO, "output_dir": page_file.parent, "num_training_steps": 5, "reward_workers": 0}
    often = {"report": {"refresh_seconds": 0}}

    def keep(name):
        shutil.copy(page_file, tmp_path / f"{name}.html")

    def interfere(trainer):
        if trainer.global_step == 2:
            keep("live")
            trainer.halt.request(Stopped(signal.SIGTERM))
        if trainer.global_step == 4 and not (tmp_path / "failed.html").exists():
            raise ZeroDivisionError

    callbacks = {"interfere": Hook("pre_step", interfere)}
    with pytest.raises(Stopped):
        fit(**settings, callbacks=callbacks | often)
    keep("stopped")
    with pytest.raises(ZeroDivisionError):
        fit(**settings, callbacks=callbacks)
    keep("failed")
    fit(**settings | {"learning_rate": 0.02}, callbacks=callbacks)
    stage = fit(**PPO | {"num_training_steps": 7}, resume_from_checkpoint=page_file.parent, seed=2, reward_workers=0)

    watched = tmp_path / "watched.html"
    shutil.copy(tmp_path / "live.html", watched)
    page = show(watched)
    assert page.text_content("#state").startswith("Running 1 of 5 steps") and not texts(page, ".warning")
    pages = {
        tmp_path / "stopped.html": "Stopped 2 of 5",
        tmp_path / "failed.html": "Failed 3 of 5",
        page_file: "Finished 5 of 5",
    }
    for path, state in pages.items():
        shutil.copy(path, watched)
        page.reload()
        assert page.text_content("#state").startswith(state)
    page.wait_for_selector("body[data-drawn]")
    drawn = page.evaluate(DRAWN)
    assert_curves_are_the_metrics(drawn, page_file.parent)
    assert {"critic/explained_variance", "loss/value_avg"} <= drawn.keys() and drawn["lr"]["marks"] == [3]
    assert ["3", "learning_rate", "0.01", "0.02"] in [texts(row, "td") for row in page.locator("#changes tr").all()]

    page = show(stage.output_dir / "report.html")
    assert page.text_content("#state").startswith("Finished 7 of 7")
    assert_curves_are_the_metrics(page.evaluate(DRAWN), stage.output_dir)


@pytest.mark.slow
def test_an_episode_shows_its_turns_its_ending_and_what_was_trained_on(fit, show, talker_model, tmp_path):
    messages = [{"role": "system", "content": "be brief."}, {"role": "user", "content": "what is it?"}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages}] * 3)
    settings = {**COMMON, **KINDS["tools"], "max_steps": 2, "dataset_mixer_list": data}
    folder = fit(model_name_or_path=talker_model, **settings).output_dir
    lines = rows_of(folder / "traces" / "step1.jsonl")
    roles = [message["role"] for line in lines for message in line["conversation"]]
    page = show(folder / "report.html")
    for more in page.locator("#groups .more").all():
        more.click()

    labels = texts(page, ".turn > small")
    assert len(labels) == len(roles) and "tool: dawdle" in labels
    assert labels.count("assistant, trained on") == page.locator(".turn.trained").count() == roles.count("assistant")
    assert texts(page, "#groups .prompt small") == ["system", "user"] * 3
    endings = texts(page, ".ending")
    cut_off = sum(line["finish_reason"] == "length" for line in lines)
    assert len(endings) == len(lines) and sum("cut off" in ending for ending in endings) == cut_off
    at_the_limit = round(metrics_of(folder)[0]["val/max_steps_rate"] * len(lines))
    assert sum("max_steps" in ending for ending in endings) == at_the_limit > 0


@pytest.mark.slow
@pytest.mark.long
def test_a_run_on_pairs_is_told_by_its_loss(show, talker_model, tmp_path):
    folder = open_rl.fit(
        objective="dpo",
        model_name_or_path=talker_model,
        dataset_mixer_list=[tiny.write_rows(tmp_path / "train.jsonl", ROWS["dpo"][:4])],
        dataset_mixer_eval_list=[tiny.write_rows(tmp_path / "eval.jsonl", ROWS["dpo"][4:])],
        eval_on_step_0=True,
        train_batch_size=2,
        learning_rate=1e-2,
        output_dir=tmp_path / "run",
    ).output_dir
    page = show(folder / "report.html")
    drawn = page.evaluate(DRAWN)
    assert_curves_are_the_metrics(drawn, folder)
    assert list(drawn)[:4] == ["eval/loss", "eval/accuracy", "loss/total_avg", "rewards/accuracy"]
    before, after = re.search(r"the eval's loss went from (\S+) to (\S+)\.$", texts(page, ".sentence")[0]).groups()
    assert [float(before), float(after)] == pytest.approx([math.log(2), metrics_of(folder)[-1]["eval/loss"]], abs=1e-3)
    assert "Writing report.html failed" not in (folder / "train.log").read_text()


def test_small_copies_of_pictures_are_shown_and_traces_name_their_files(fit, show, tmp_path):
    data, _ = seeing.write_rows(tmp_path / "data")
    settings = {"model_name_or_path": seeing.save_model(tmp_path / "model", "idefics3"), "dataset_mixer_list": [data]}
    folder = fit(**settings, num_unique_prompts_rollout=4, num_training_steps=1).output_dir
    named = {sample["row"]: sample.get("images") for sample in traces_of(folder, 1)}
    assert named[2] == [str(data.with_name(name)) for name in ("tall.png", "first.png")] and named[3] is None
    page = show(folder / "report.html")
    sizes = page.eval_on_selector_all("#groups img", "all => all.map(each => [each.naturalWidth, each.naturalHeight])")
    assert sizes and all(size in ([30, 20], [17, 45]) for size in sizes)
