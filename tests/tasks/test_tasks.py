"""A run of several tasks, as its user meets it."""

import json
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml

import open_rl
from open_rl import InputError, Stopped
from open_rl.cli.flags import config_from
from open_rl.config import load_config
from open_rl.tasks.queue import GroupQueue
from tests import talker, tiny
from tests.stand_in_vllm import StandInVLLM
from tests.stored.test_released_runs import report_of
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    load_reference,
    metrics_of,
    printed_rows,
    rows_of,
    same_weights,
    traces_of,
    without_times,
)
from tests.tasks.mixed import gradient_of_the_mix, three_kinds


@pytest.fixture(scope="module")
def two_tasks(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    files = {
        name: tiny.write_rows(folder / f"{name}.jsonl", tiny.questions(numbers))
        for name, numbers in {
            "easy": range(6),
            "odd": range(10, 14),
            "even": range(20, 24),
            "test": range(30, 33),
        }.items()
    }
    tasks = {
        "short": {"dataset_mixer_list": files["easy"], "weight": 1, "response_length": 4, "temperature": 0.7},
        "long": {"dataset_mixer_list": [files["odd"], files["even"]], "weight": 2, "num_samples_per_prompt_rollout": 3},
    }
    tasks["short"]["dataset_mixer_eval_list"] = files["test"]
    tasks["long"]["holdout_share"] = 0.25
    flat = {name: value for name, value in base_settings.items() if name != "dataset_mixer_list"}
    return flat | {"tasks": tasks, "num_unique_prompts_rollout": 2, "num_training_steps": 6, "num_mini_batches": 2}


@pytest.fixture(scope="module")
def unbroken(two_tasks, tmp_path_factory):
    return open_rl.fit(**two_tasks, output_dir=tmp_path_factory.mktemp("run")).output_dir


def test_a_step_of_a_plain_task_a_game_and_an_agent_has_the_gradient_of_transformers(fit, talker_model, base_settings):
    gradients = Gradients()
    result = fit(**three_kinds(talker_model), callbacks={"gradients": gradients})
    assert_same_gradient(gradients[1], gradient_of_the_mix(load_reference(talker_model), result.output_dir))


@pytest.mark.slow
def test_so_it_has_on_two_learners(fit, talker_model):
    callback = {"class": "tests.tasks.mixed:SaveGradients"}
    folder = fit(**three_kinds(talker_model), num_learners_per_node=[2], callbacks={"save": callback}).output_dir
    assert_same_gradient(torch.load(folder / "gradients.pt"), gradient_of_the_mix(load_reference(talker_model), folder))


def test_each_task_has_its_share_its_group_size_and_its_sampling(unbroken):
    samples = [sample for step in range(1, 7) for sample in traces_of(unbroken, step)]
    assert Counter(sample["task"] for sample in samples) == {"short": 4 * 4, "long": 8 * 3}
    for task, temperature, length, rows in [("short", 0.7, 4, range(6)), ("long", 1.0, 12, range(6, 14))]:
        own = [sample for sample in samples if sample["task"] == task]
        assert {sample["temperature"] for sample in own} == {temperature}
        assert max(len(sample["completion_tokens"]) for sample in own) == length
        assert all(sample["row"] in rows for sample in own)


def mean_reward(samples):
    return pytest.approx(sum(sample["reward"] for sample in samples) / len(samples), rel=1e-5)


def test_metrics_evals_and_the_report_are_split_by_task_and_by_source(unbroken):
    metrics = metrics_of(unbroken)
    for row in metrics:
        samples = traces_of(unbroken, row["step"])
        splits = {"short": range(6), "long": range(6, 14), "long/odd": range(6, 10), "long/even": range(10, 14)}
        for name, rows in splits.items():
            own = [sample for sample in samples if sample["row"] in rows]
            assert row.get(f"tasks/{name}/scores") == (mean_reward(own) if own else None)
        assert row["tasks/long/weight"] == pytest.approx(2 / 3)
    evals = rows_of(unbroken / "evals" / "step6.jsonl")
    assert Counter(sample["task"] for sample in evals) == {"short": 3, "long": 2}
    for task in ("short", "long"):
        assert metrics[-1][f"eval/{task}/scores"] == mean_reward([each for each in evals if each["task"] == task])
    assert "eval/long/held_out_odd/scores" in metrics[-1]
    report = report_of(unbroken)
    assert {"Training: short", "Training: long/odd", "Eval: long"} <= set(report["charts"])
    assert {group["task"] for group in report["runs"][0]["groups"]} == {"short", "long"}


@pytest.mark.parametrize(("hook", "step"), [("post_step", 2), ("pre_step", 4)])
@pytest.mark.slow_after_first_case
def test_a_mixed_run_resumes_bit_for_bit(two_tasks, unbroken, tmp_path, hook, step):
    """A signal in `pre_step` stops the run between that step's two updates."""
    stop = {"stop": Hook(hook, lambda _: signal.raise_signal(signal.SIGTERM), step)}
    with pytest.raises(Stopped):
        open_rl.fit(**two_tasks, output_dir=tmp_path, callbacks=stop)
    open_rl.fit(tmp_path / "config.yaml", callbacks={"stop": None})
    assert same_weights(tmp_path / "hf", unbroken / "hf")
    assert without_times(metrics_of(tmp_path)) == without_times(metrics_of(unbroken))


def test_a_callback_steers_the_weights_and_one_tasks_sampling_also_across_a_resume(two_tasks, tmp_path):
    def steer(trainer):
        trainer.data_loader.set_task_weights({"long": 0})
        trainer.data_loader.set_sampling("short", temperature=1.5)
        with pytest.raises(ValueError, match="Did you mean long"):
            trainer.data_loader.set_task_weights({"lang": 1})

    settings = two_tasks | {"output_dir": tmp_path, "callbacks": {"steer": Hook("post_step", steer, 1)}}
    open_rl.fit(**settings | {"num_training_steps": 2})
    open_rl.fit(**settings | {"num_training_steps": 3})
    assert {(each["task"], each["temperature"]) for step in (2, 3) for each in traces_of(tmp_path, step)} == {
        ("short", 1.5)
    }


def test_shares_follow_the_rows_and_one_tasks_eval_rows_leave_the_others(cli, base_settings, tmp_path):
    rows = {
        name: tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.questions(range(size)))
        for name, size in [("a", 12), ("b", 3)]
    }
    others = tiny.write_rows(tmp_path / "others.jsonl", tiny.questions(range(50, 53)))
    tasks = {
        "a": {"dataset_mixer_list": rows["a"]},
        "b": {"dataset_mixer_list": others, "dataset_mixer_eval_list": rows["b"]},
    }
    file = tmp_path / "mix.yaml"
    flat = {name: str(base_settings[name]) for name in ("model_name_or_path", "reward_fn", "response_length")}
    file.write_text(yaml.safe_dump(flat | {"tasks": json.loads(json.dumps(tasks, default=str))}))

    status, output, errors = cli("check", file)
    assert status == 0 and "Task a     75.0% of the prompts" in output and "Task b     25.0%" in output, errors
    assert Counter(row["task"] for row in printed_rows(cli("data", file))) == {"a": 9, "b": 3}
    status, output, errors = cli("eval", file)
    assert status == 0 and "eval/b/scores" in json.loads(output), errors


def test_a_tasks_settings_and_code_are_part_of_the_runs_identity(two_tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def reward(completion_ids, **_):\n    return [ids[0] for ids in completion_ids]")
    settings = two_tasks | {"num_training_steps": 1, "output_dir": "run", "tasks.long.reward_fn": "mine.py:reward"}
    open_rl.fit(**settings)
    assert open_rl.fit(**settings | {"tasks.long.temperature": 1.0, "tasks.long.reward_workers": 2}).metrics
    with pytest.raises(InputError, match=r"tasks\.long\.temperature was 1\.0, and is now 0\.5"):
        open_rl.fit(**settings | {"tasks.long.temperature": 0.5})
    with pytest.raises(InputError, match="dataset_mixer_list was"):
        open_rl.fit(**settings | {"tasks.short": None, "num_training_steps": 2})
    Path("mine.py").write_text("def reward(completion_ids, **_):\n    return [ids[-1] for ids in completion_ids]")
    with pytest.raises(InputError, match=r"tasks\.long\.reward_fn was"):
        open_rl.fit(**settings)


def test_a_flat_setting_need_suit_only_one_task(fit, talker_model):
    tasks = {"plain": {}, "tools": talker.KINDS["tools"]}
    result = fit(model_name_or_path=talker_model, **talker.COMMON, tasks=tasks)
    assert "tasks/tools/val/turns" in result.metrics and "tasks/plain/val/turns" not in result.metrics
    with pytest.raises(InputError, match=r"^max_steps has no effect"):
        fit(max_steps=2, tasks={"a": {}, "b": {}})
    with pytest.raises(InputError, match=r"^tasks\.b\.max_steps has no effect"):
        fit(tasks={"a": {}, "b": {"max_steps": 2}})


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (["a"], "must map names to settings"),
        ({"a/b": {}}, "Use letters, digits"),
        ({"a": {"response_lenght": 1}}, "tasks.a: Unknown setting response_lenght. Did you mean response_length"),
        ({"a": {"learning_rate": 1}}, "tasks.a: learning_rate holds for the whole run"),
        ({"a": {"temperature": "hot"}}, "tasks.a: temperature must be a number"),
        ({"a": {"max_completion_length": 9}}, "another trainer's flag"),
        ({"a": {"weight": -1}}, "tasks.a: weight must be at least 0"),
        ({"a": {"weight": 1}, "b": {}}, "b has none"),
        ({"a": {"weight": 0}}, "nothing to train on"),
        ({"a": {"dataset_mixer_list": []}}, "tasks.a: It has no data"),
    ],
)
def test_a_wrong_task_is_refused_by_name(tasks, message):
    with pytest.raises(InputError, match=message):
        load_config(None, {"dataset_mixer_list": "rows.jsonl", "tasks": tasks})


def test_flags_reach_into_a_files_tasks(monkeypatch):
    monkeypatch.setenv("LENGTH", "32")
    flags = ["--tasks.sums.response_length", "${env:LENGTH}", "--tasks.sums.weight=0.5", "--tasks.calculator", "null"]
    flags += [
        "--tasks.auth.dataset_mixer_list",
        "mine.jsonl",
        "0.5",
        "--tasks.auth.weight",
        "1",
        "--temperature",
        "0.8",
    ]
    config = config_from(["quickstart_mix", *flags])
    sums, mine = config.tasks
    assert (sums.weight, sums.rollout.response_length, sums.rollout.temperature) == (0.5, 32, 0.8)
    stored = config.values_to_store()["tasks"]
    assert stored["sums"]["response_length"] == "${env:LENGTH}"
    assert stored["auth"]["dataset_mixer_list"] == mine.data.dataset_mixer_list == ["mine.jsonl", "0.5"]
    with pytest.raises(InputError, match="every task has its own"):
        config_from(["quickstart_mix", "--response_length", "8", "--tasks.sums.weight", "2"])


def test_a_recipes_generated_eval_gives_way_to_the_users_data_in_a_task():
    sums = config_from(["quickstart_mix", "--tasks.sums.dataset_mixer_list", "mine.jsonl"]).task("sums")
    (mine,) = config_from(["quickstart", "--tasks.mine.dataset_mixer_list", "mine.jsonl"]).tasks
    assert not sums.data.has_eval and not mine.data.has_eval
    assert sums.rollout.response_length == mine.rollout.response_length == 256


def test_a_flat_run_of_several_sources_has_each_ones_reward(fit, two_tasks):
    result = fit(
        dataset_mixer_list=two_tasks["tasks"]["long"]["dataset_mixer_list"],
        num_unique_prompts_rollout=8,
        num_training_steps=1,
    )
    odd = [sample for sample in traces_of(result.output_dir, 1) if sample["row"] < 4]
    assert result.metrics["tasks/default/odd/scores"] == mean_reward(odd)


@pytest.mark.parametrize("bad_rows", [1, 4])
def test_one_bad_row_does_not_stop_a_small_task_and_a_broken_reward_does(fit, tmp_path, bad_rows):
    def fragile(completion_ids, answer, **_):
        return [ids[0] / (answer[0] >= bad_rows) for ids in completion_ids]

    rows = tiny.write_rows(tmp_path / "small.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(4)])
    tasks = {"large": {"weight": 3}, "small": {"weight": 1, "dataset_mixer_list": rows, "reward_fn": fragile}}
    settings = {"tasks": tasks, "num_unique_prompts_rollout": 4, "num_training_steps": 5, "response_length": 2}
    if bad_rows == 1:
        assert max(row["tasks/small/val/model_failure_rate"] for row in metrics_of(fit(**settings).output_dir)) == 1
    else:
        with pytest.raises(open_rl.RunError, match="In the task small: Scoring failed for 16 of 16"):
            fit(**settings)


def test_a_task_that_is_only_evaluated_is_the_same_benchmark_beside_any_other(fit, eval_data):
    only_eval = {"dataset_mixer_list": [], "dataset_mixer_eval_list": eval_data}
    settings = {"num_training_steps": 1, "learning_rate": 0}
    alone = fit(**settings, tasks={"a": {}, "b": only_eval})
    beside = fit(**settings, tasks={"a": {}, "b": only_eval}, holdout_share=0.2)
    assert "eval/a/scores" in beside.metrics and beside.metrics["eval/b/scores"] == alone.metrics["eval/b/scores"]
    with pytest.raises(InputError, match=r"tasks\.b\.num_samples_per_prompt_rollout has no effect"):
        fit(tasks={"a": {}, "b": only_eval | {"num_samples_per_prompt_rollout": 16}})


@pytest.mark.parametrize("steers", [False, True])
def test_groups_begin_at_the_weight_sync_unless_a_callback_may_still_steer_them(fit, tiny_model, monkeypatch, steers):
    asked = []
    sample_ahead = GroupQueue.sample_ahead
    monkeypatch.setattr(GroupQueue, "sample_ahead", lambda *arguments: asked.append(1) or sample_ahead(*arguments))
    lengths = {"class": "length_schedule.py:LengthSchedule", "points": [[1, 2]], "task": "a"}
    with StandInVLLM(tiny_model()).serving() as url:
        settings = {"vllm_server_urls": [url], "async_steps": 1, "tasks": {"a": {}, "b": {}}, "response_length": 5}
        folder = fit(**settings, max_off_policy_steps=1, callbacks={"lengths": lengths} if steers else {}).output_dir
    longest = Counter()
    for sample in traces_of(folder, 3):
        longest[sample["task"]] = max(longest[sample["task"]], len(sample["completion_tokens"]))
    assert longest == {"a": 2 if steers else 5, "b": 5} and bool(asked) != steers
