"""The ready callbacks of the top-level `callbacks` folder, each in a real run."""

import json
import math

import pytest

import open_rl
from open_rl import InputError, RunError, Stopped
from open_rl.callbacks.watcher import MetricWatcher
from tests import tiny
from tests.supervised.support import ROWS
from tests.support import REWARDS, Hook, killed, metrics_of, same_weights, steps_in, traces_of


@pytest.fixture
def evaluated(eval_data):
    return {"dataset_mixer_eval_list": eval_data, "local_eval_every": 1, "num_training_steps": 9}


def scripted(*values):
    return Hook("post_step", lambda trainer: trainer.record_metric("quality", values[trainer.global_step - 1]))


def test_early_stop_remembers_across_a_resume_and_finishes_the_run(fit, evaluated, tmp_path):
    stop = {"class": "callbacks/early_stop.py:EarlyStop", "metric": "quality", "patience": 2, "min_delta": 0.1}
    callbacks = {"script": scripted(1, 0, 2, 2.05, 1, 9, 9, 9, 9), "stop": stop}
    settings = {**evaluated, "output_dir": tmp_path / "run", "checkpoint_state_freq": 2}
    with pytest.raises(ZeroDivisionError):
        fit(**settings, callbacks={**callbacks, "crash": Hook("pre_step", lambda _: 1 / 0, at=5)})
    result = fit(**settings, callbacks=callbacks)
    assert result.metrics["step"] == 5 and result.model_dir and "step5" in steps_in(tmp_path / "run" / "checkpoints")
    assert fit(**settings, callbacks=callbacks).metrics == result.metrics


def test_early_stop_on_an_eval_that_stays_flat(fit, evaluated):
    result = fit(**evaluated, learning_rate=0, callbacks={"stop": {"class": "early_stop.py:EarlyStop"}})
    assert result.metrics["step"] == 4


def test_a_run_ended_between_evals_still_evaluates_its_final_weights(fit, evaluated):
    stop = Hook("post_step", lambda trainer: trainer.cancel_run("enough"), at=3)
    rows = metrics_of(fit(**{**evaluated, "local_eval_every": 2}, callbacks={"stop": stop}).output_dir)
    assert [(row["step"], "eval/scores" in row, "scores" in row) for row in rows] == [
        (1, False, True),
        (2, True, True),
        (3, True, True),
    ]


def test_keep_best_holds_the_weights_that_scored_best(fit, evaluated):
    folder = fit(
        **evaluated, save_freq=1, callbacks={"best": {"class": "keep_best.py:KeepBest", "mode": "min"}}
    ).output_dir
    best = min(metrics_of(folder), key=lambda row: row["eval/scores"])
    assert json.loads((folder / "best" / "best.json").read_text()) == {
        "step": best["step"],
        "eval/scores": best["eval/scores"],
    }
    assert best["step"] < 9 and same_weights(folder / "best", folder / "hf_steps" / f"step{best['step']}")


def test_a_first_value_of_nan_is_not_the_best(fit):
    callbacks = {
        "script": scripted(math.nan, 1, 2, 3, 0),
        "stop": {"class": "early_stop.py:EarlyStop", "metric": "quality", "patience": 2},
        "best": {"class": "keep_best.py:KeepBest", "metric": "quality"},
    }
    result = fit(num_training_steps=5, callbacks=callbacks)
    assert result.metrics["step"] == 5
    assert json.loads((result.output_dir / "best" / "best.json").read_text()) == {"step": 4, "quality": 3}


def test_the_held_out_loss_of_sft_can_be_watched(talker_model, tmp_path):
    def train(metric, held_out, **settings):
        return open_rl.fit(
            objective="sft",
            model_name_or_path=talker_model,
            output_dir=tmp_path / "run",
            dataset_mixer_list=[tiny.write_rows(tmp_path / "train.jsonl", ROWS["sft"][2:])],
            dataset_mixer_eval_list=[tiny.write_rows(tmp_path / f"eval{held_out}.jsonl", [ROWS["sft"][held_out]])],
            callbacks={"report": None, "best": {"class": "keep_best.py:KeepBest", "metric": metric, "mode": "min"}},
            **settings,
        )

    result = train("eval/loss", held_out=0, num_training_steps=1)
    best = json.loads((result.output_dir / "best" / "best.json").read_text())
    assert best == {"step": 1, "eval/loss": result.metrics["eval/loss"]}

    train("eval/loss", held_out=1, num_training_steps=2)
    assert json.loads((result.output_dir / "best-earlier" / "best.json").read_text()) == best
    with pytest.raises(InputError, match="samples no answers"):
        train("eval/scores", held_out=1, num_training_steps=3)


@pytest.mark.parametrize("name", ["early_stop.py:EarlyStop", "keep_best.py:KeepBest"])
def test_watching_a_metric_that_is_never_logged_is_an_error(fit, evaluated, name):
    with pytest.raises(RunError, match="eval/score, which is not logged"):
        fit(**evaluated, callbacks={"mine": {"class": name, "metric": "eval/score"}})


@pytest.mark.parametrize(("metric", "last_step"), [("score", 1), ("val/length", 3)])
def test_that_is_an_error_without_an_eval_too(fit, tmp_path, metric, last_step):
    with pytest.raises(RunError, match=f"watches {metric}, which is not logged. Did you mean"):
        fit(output_dir=tmp_path / "run", callbacks={"best": {"class": "keep_best.py:KeepBest", "metric": metric}})
    assert steps_in(tmp_path / "run" / "checkpoints") == [f"step{last_step}"]


def test_a_metric_of_ones_own_may_come_late(fit):
    late = Hook("post_step", lambda trainer: trainer.record_metric("score", 1), at=2)
    folder = fit(callbacks={"late": late, "best": {"class": "keep_best.py:KeepBest", "metric": "score"}}).output_dir
    assert json.loads((folder / "best" / "best.json").read_text())["step"] == 2


def test_a_watcher_may_log_its_own_metric_late(fit):
    class Mine(MetricWatcher):
        def post_step(self):
            if self.step == 2:
                self.record({"probe": 5})

        def on_value(self, merit):
            seen.append(merit)

    seen = []
    assert fit(callbacks={"mine": Mine(metric="probe")}).metrics["step"] == 3 and seen == [5]


def test_piecewise_rates(fit):
    points = {"class": "piecewise_lr.py:PiecewiseLR", "points": [[2, "1e-4"], (4, 0)]}
    folder = fit(num_training_steps=4, save_freq=1, callbacks={"rates": points}).output_dir
    assert [row["lr"] for row in metrics_of(folder)] == [1e-2, 1e-4, 1e-4, 0]
    assert same_weights(folder / "hf_steps" / "step3", folder / "hf")
    assert fit(output_dir=folder, num_training_steps=5).metrics["lr"] == 1e-2


def test_the_length_schedule_sets_each_steps_length_and_does_not_outlive_itself(fit):
    schedule = {"class": "length_schedule.py:LengthSchedule", "points": [[2, 3], [4, 15]]}
    folder = fit(num_training_steps=4, overlong_buffer_length=2, callbacks={"lengths": schedule}).output_dir
    fit(num_training_steps=5, output_dir=folder)
    assert [row["val/sequence_lengths_max"] for row in metrics_of(folder)] == [12, 3, 3, 15, 12]
    penalties = {len(sample["completion_tokens"]): sample["rewards"]["overlong"] for sample in traces_of(folder, 2)}
    assert penalties[3] == pytest.approx(-1)
    with pytest.raises(InputError, match="there is room for"):
        fit(callbacks={"lengths": {**schedule, "points": [[900, 9000]]}})


def test_the_adaptive_kl_weight_follows_its_rule_and_is_the_one_in_the_loss(fit, tmp_path):
    settings = {"beta": 0.1, "num_training_steps": 6, "checkpoint_state_freq": 1, "output_dir": tmp_path / "run"}
    callbacks = {"kl": {"class": "adaptive_kl.py:AdaptiveKL", "target": 0.05}}
    with pytest.raises(Stopped):
        fit(**settings, callbacks={**callbacks, **killed("post_step", 3)})
    rows, beta = metrics_of(fit(**settings, callbacks=callbacks).output_dir), 0.1
    for row in rows:
        assert row["beta"] == pytest.approx(beta) and row["loss/kl_avg"] == pytest.approx(
            beta * row["objective/kl_avg"]
        )
        beta *= 1 + 0.5 * min(0.2, max(-0.2, row["objective/kl_avg"] / 0.05 - 1))
    assert rows[1]["beta"] < 0.1 and rows[-1]["beta"] > rows[-2]["beta"]


def test_the_curriculum_favours_middling_prompts_and_resumes_exactly(fit, tmp_path):
    rows = [{"prompt": f"say {n}", "level": level} for n, level in enumerate(["easy", "middling", "hard"] * 4)]
    settings = {
        "dataset_mixer_list": tiny.write_rows(tmp_path / "mixed.jsonl", rows),
        "reward_fn": f"{REWARDS}:by_level",
        "num_unique_prompts_rollout": 6,
        "num_samples_per_prompt_rollout": 8,
        "response_length": 1,
        "num_training_steps": 8,
        "learning_rate": 1e-4,
    }
    callbacks = {"curriculum": {"class": "curriculum.py:Curriculum"}}
    unbroken = fit(**settings, callbacks=callbacks)
    filtered = [row["batch/filtered_prompts"] for row in metrics_of(unbroken.output_dir)]
    assert sum(filtered[:2]) >= 8 and sum(filtered[2:]) < 12  # Uniformly, 24 of those 36 would be.
    folder = fit(**{**settings, "num_training_steps": 3}, callbacks=callbacks).output_dir
    assert same_weights(fit(**settings, callbacks=callbacks, output_dir=folder).model_dir, unbroken.model_dir)
