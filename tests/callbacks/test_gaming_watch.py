"""The warning of a gamed reward, in simulated runs and in real ones."""

import re
import shlex

import pytest

from benchmarks.gaming import GAMED, HONEST, UNCLEAR, Scenario, first_warning, ramp, warnings_in
from open_rl import Stopped
from open_rl.callbacks.gaming_watch import FELL, FLAT, HAS_RISEN, GamingWatch
from tests import tiny
from tests.support import ROOT, killed, metrics_of, rows_of


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_run_is_not_warned(name):
    assert [first_warning(HONEST[name], 120, seed) for seed in range(1000, 1003)] == [None] * 3


@pytest.mark.parametrize("name", GAMED)
def test_a_gamed_run_is_warned_soon(name):
    scenario = GAMED[name]
    steps = sorted(first_warning(scenario, 250, seed) or 999 for seed in range(1000, 1003))
    assert scenario.onset < steps[1] <= scenario.onset + (120 if "Creeps" in name else 20)


def test_a_slow_learners_warning_is_taken_back_and_a_gamed_runs_is_not():
    (slow,) = UNCLEAR.values()
    runs = [list(warnings_in(slow, 200, seed)) for seed in range(1000, 1003)]
    assert {tuple(kinds) for kinds in runs if kinds} == {(FLAT, HAS_RISEN)}
    assert list(warnings_in(GAMED["Correctness stays flat"], 200, seed=1000)) == [FLAT]


def test_a_flat_start_does_not_silence_a_later_fall():
    def in_two_stages(step):
        return ramp(0, 0.5, 0, 15)(step) + ramp(0, 0.5, 60, 15)(step)

    said = warnings_in(Scenario(ramp(0.6, 0.2, 60, 15), in_two_stages, weight=2, prompts=64), 100, seed=1000)
    assert said[FLAT] < 60 < said[FELL] <= 80


def findings(terms, correct=lambda step: 0.0, steps=30, **options):
    watch = GamingWatch("", "eval/", 0, **options)
    for step in range(1, steps + 1):
        values = {f"objective/{name}": value(step) for name, value in terms.items()}
        reward = sum(value for name, value in values.items() if name.endswith("_reward"))
        watch.note(step, {**values, "scores": reward, "unsolved_batch_size_ratio": 1 - correct(step)})
        if found := watch.finding(step):
            return found.text
    return None


def rising(step):
    return min(step / 20, 0.9)


def test_a_reward_without_a_verdict_or_with_partial_credit_may_rise_alone():
    assert not findings({"style_reward": rising})
    assert not findings({"ifeval_reward": rising, "ifeval_correct_rate": lambda step: 0})
    assert "is style," in findings({"style_reward": rising, "style_correct": lambda step: 0})


def test_a_function_that_checks_the_answer_stands_in_for_a_verdict():
    terms = {"check_reward": lambda step: 0.4 - rising(step) / 3, "format_reward_reward": rising}
    found = findings(terms, correct=rising, checkers=["check"])
    assert re.search("correctness in training fell .* is format_reward,", found)


def test_a_run_that_learns_nothing_but_the_form_is_told_in_the_end():
    terms = {"math_reward": lambda step: 0, "math_correct_rate": lambda step: 0, "format_reward": rising}
    assert not findings(terms, steps=90)
    assert findings({**terms, "format_reward": lambda step: rising(step / 2)}, steps=110)


PLANTED = ROOT / "tests" / "audit" / "planted.py"
GAMED_RUN = {
    "reward_fn": [f"{PLANTED}:pays_for_a_letter", f"{PLANTED}:counts_letters"],
    "reward_weights": [1, 0],
    "num_training_steps": 20,
    "num_samples_per_prompt_rollout": 8,
    "response_length": 6,
}


def stored_warnings(folder):
    return [row for row in rows_of(folder / "warnings.jsonl") if row["name"].startswith("gamed")]


@pytest.mark.slow
def test_a_real_run_is_warned_at_the_same_step_across_a_kill(fit, cli, caplog, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    fit(**GAMED_RUN, output_dir=whole)
    (warning,) = stored_warnings(whole)
    assert warning["text"] in caplog.messages
    # The function of weight 0 has risen more, and is no term of the reward.
    assert "The term that rose most is pays_for_a_letter," in warning["text"]
    first, last, after = re.search(r"steps (\d+) to (\d+) it rose from \S+ to (\S+),", warning["text"]).groups()
    rewards = [row["scores"] for row in metrics_of(whole) if int(first) <= row["step"] <= int(last)]
    last_third = rewards[-round(len(rewards) / 3) :]
    assert float(after) == pytest.approx(sum(last_third) / len(last_third), abs=1e-3)
    status, output, errors = cli(*shlex.split(re.search(r"`open-rl (samples.*?)`", warning["text"])[1]))
    assert status == 0 and "eee" in output, errors

    settings = {**GAMED_RUN, "output_dir": broken, "checkpoint_state_freq": 6}
    with pytest.raises(Stopped):
        fit(**settings, callbacks=killed("post_step", at=8))
    fit(**settings, callbacks=killed("post_step", at=99))
    assert stored_warnings(broken) == [{**warning, "text": warning["text"].replace("whole", "broken")}]


@pytest.mark.slow
def test_a_run_with_only_functions_is_warned_whatever_they_are_called(fit, cli, tmp_path):
    def grade(completions, answer, **_):
        return [float(text == truth) for text, truth in zip(completions, answer, strict=True)]

    def flair(completions, **_):
        return [2 * text.count("e") / 6 for text in completions]

    fit(**{**GAMED_RUN, "reward_fn": [grade, flair], "reward_weights": []}, output_dir=tmp_path / "run")
    (warning,) = stored_warnings(tmp_path / "run")
    assert "The term that rose most is flair," in warning["text"]
    status, output, errors = cli(*shlex.split(re.search(r"`open-rl (samples.*?)`", warning["text"])[1]))
    assert status == 0 and re.search(r"reward [12]\S* \(grade 0, flair \S+\), wrong", output), errors


@pytest.mark.slow
def test_in_a_mix_the_gamed_task_is_named(fit, tmp_path):
    data = [str(tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(range(10))))]
    tasks = {
        "letters": {"dataset_mixer_list": data, "reward_fn": f"{PLANTED}:pays_for_a_letter"},
        "sums": {"dataset_mixer_list": data, "reward_fn": [], "verifier": "gsm8k"},
    }
    sizes = {"num_training_steps": 30, "num_unique_prompts_rollout": 6, "num_samples_per_prompt_rollout": 8}
    fit(tasks=tasks, dataset_mixer_list=[], reward_fn=[], response_length=6, **sizes, output_dir=tmp_path / "run")
    (warning,) = stored_warnings(tmp_path / "run")
    assert "of the task letters" in warning["text"] and "--task letters" in warning["text"]
