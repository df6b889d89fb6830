import pytest
import yaml

import open_rl
from open_rl import InputError
from open_rl.cli.flags import config_from
from open_rl.config import PARTS, SETTINGS, load_config
from open_rl.settings import declared
from tests.support import as_flags, metrics_of, same_weights, without_times


def test_every_setting_is_declared_once_with_help():
    names = [field.name for part in PARTS.values() for field in declared(part)]
    assert len(names) == len(set(names))
    assert all(field.metadata["help"].endswith(".") for field in SETTINGS.values())


def test_yaml_flags_and_keywords_give_the_same_settings(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "learning_rate: 1e-5\nrun_name: 1.10\nstop_strings: [a b, '7']\nsave_traces: yes\n"
        "filter_zero_std_samples: false\n"
    )
    flags = [
        "--learning_rate=1e-5",
        "--run_name",
        "1.10",
        "--stop_strings",
        "a b",
        "7",
        "--save_traces",
        "--no_filter_zero_std_samples",
    ]
    keywords = {
        "learning_rate": 1e-5,
        "run_name": "1.10",
        "stop_strings": ["a b", "7"],
        "save_traces": True,
        "filter_zero_std_samples": False,
    }
    assert load_config(file) == config_from(flags) == load_config(None, keywords) != load_config()
    assert keywords.items() <= load_config(file).values().items()


def test_flags_win_over_the_file_and_the_last_flag_wins():
    config = config_from(
        ["quickstart", "--total_episodes", "640", "--seed", "1", "--seed=2", "--eval_on_step_0", "False"]
    )
    assert (config.run.num_training_steps, config.run.total_episodes, config.run.seed) == (None, 640, 2)
    assert not config.eval.eval_on_step_0


def test_emptying_a_recipes_eval_data_drops_its_eval_settings():
    assert not load_config("quickstart", {"dataset_mixer_eval_list": []}).eval.changed()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"learning_rate": "fast"}, "learning_rate must be a number"),
        ({"learning_rate": "nan"}, "learning_rate must be a number"),
        ({"response_length": 2.5}, "response_length must be a whole number"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"save_traces": "maybe"}, "true or false"),
        ({"lr_scheduler_type": "step"}, "constant, cosine, linear"),
        ({"num_training_steps": 2, "total_episodes": 640}, "Give one"),
        ({"total_episodes": 3}, "less than one step"),
        ({"eval_on_step_0": True}, "without dataset_mixer_eval_list"),
        ({"checkpoint_state_freq": 0, "checkpoint_state_dir": "x"}, "turns saving off"),
        ({"keep_last_n_checkpoints": 0}, "-1 for all"),
        ({"push_to_hub": True}, "hf_repo_id"),
        ({"wandb_project": "p"}, "wandb_project.*with_tracking is off"),
        ({"inflight_updates": False}, "inflight_updates.*embedded engine"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(None, settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("tool_configs: [{a: 1, a: 2}]", "a is set twice"),
        ("a: [\n", "line"),
        ("- 1\n", "setting: value"),
        ("```yaml\nseed: 1\n```\n", "line 1.*Remove Markdown's"),
        ("tools:\n\t- python\n", "line 2.*tabs with spaces"),
        ("seed:\xa01\nbeta: 0\n", "no-break spaces"),
        ("beta: 0\nseed:\xa01\n", "no-break spaces"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "c.yaml")


def test_a_runs_config_file_holds_every_setting_and_repeats_the_run(fit, tmp_path):
    first = fit(total_episodes=30, num_training_steps=None)
    written = yaml.safe_load((first.output_dir / "config.yaml").read_text())
    assert written.keys() == {*SETTINGS, "format_version", "implied"} and written["implied"]["pack_length"] > 0
    second = open_rl.fit(first.output_dir / "config.yaml", output_dir=tmp_path / "again")
    assert first.metrics["step"] == 2 and same_weights(first.model_dir, second.model_dir)
    assert without_times(metrics_of(first.output_dir)) == without_times(metrics_of(second.output_dir))


def test_the_folder_is_named_for_the_run_or_else_the_experiment():
    assert str(load_config(None, {"exp_name": "e"}).run.folder) == "runs/e"
    assert str(load_config(None, {"exp_name": "e", "run_name": "r"}).run.folder) == "runs/r"


ANCHORS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (ANCHORS, "20,000 values"),
        ("stop_strings: &a [*a]", "20,000 values"),
        (f"exp_name: &a {'x' * 10_000}\nstop_strings: [{'*a, ' * 200}]", ".*1 MiB with its anchors"),
        (f"stop_strings: {'[' * 5000}", "32 levels"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=["nested anchors", "a loop", "repeated text", "deep", "long"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, text, limit):
    (tmp_path / "big.yaml").write_text(text)
    with pytest.raises(InputError, match=f"big.yaml has more than {limit}"):
        load_config(tmp_path / "big.yaml")


def test_anchors_within_the_limits_work(tmp_path):
    (tmp_path / "c.yaml").write_text("dataset_mixer_list: &data [a.jsonl, 5]\ndataset_mixer_eval_list: *data\n")
    assert load_config(tmp_path / "c.yaml").data.dataset_mixer_eval_list == ["a.jsonl", "5"]


def test_settings_cannot_be_changed_but_copied():
    config = load_config(None, {"seed": 1})
    with pytest.raises(AttributeError):
        config.run.seed = 2
    assert (config.with_values(seed="2").run.seed, config.run.seed) == (2, 1)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 1e-6),
        ({"use_peft": "true"}, 1e-5),
        ({"use_peft": True, "learning_rate": None}, 1e-5),
        ({"use_peft": True, "like": "open-instruct"}, 2e-5),
        ({"use_peft": True, "like": "trl"}, 1e-6),
    ],
)
def test_an_adapter_gets_ten_times_the_default_rate(settings, rate):
    config = load_config(None, settings)
    assert config.values()["learning_rate"] == config.defaults["learning_rate"] == rate
    assert load_config(None, {**settings, "learning_rate": 0}).optimizer.learning_rate == 0


@pytest.mark.parametrize(
    "recipe", ["quickstart", "quickstart_tools", "grpo", "dapo", "dr_grpo", "gspo", "cispo", "ppo"]
)
def test_a_generated_tasks_evals_and_lengths_give_way_to_own_data(recipe):
    config, as_shipped = load_config(recipe, {"dataset_mixer_list": "mine.jsonl"}), load_config(recipe)
    assert not config.data.has_eval and not config.eval.changed()
    assert (config.rollout.response_length, config.episodes.max_steps) == (256, None)
    assert config.episodes.pass_tools_to_chat_template and config.episodes.tools == as_shipped.episodes.tools
    assert config.reward.overlong_buffer_length == (51 if recipe == "dapo" else 0)
    assert (config.algorithm, config.run) == (as_shipped.algorithm, as_shipped.run)


def test_own_values_win_over_what_gives_way(tmp_path):
    own = {"dataset_mixer_list": ["mine.jsonl", 0.5], "dataset_mixer_eval_list": "test.jsonl", "response_length": 1000}
    config = load_config("dapo", own)
    assert (config.data.dataset_mixer_eval_list, config.eval.eval_temperature) == (["test.jsonl"], 0)
    assert (config.rollout.response_length, config.reward.overlong_buffer_length) == (1000, 200)
    assert load_config("dapo", {**own, "overlong_buffer_length": 7}).reward.overlong_buffer_length == 7
    theirs = load_config("grpo", {"like": "trl", "dataset_name": "a/b", "max_completion_length": 99})
    assert (theirs.rollout.response_length, theirs.data.has_eval) == (99, False)

    assert load_config("grpo", {"dataset_mixer_list": ["builtin:arithmetic", 50]}).rollout.response_length == 24
    assert load_config("smollm2_gsm8k", {"dataset_mixer_list": "mine.jsonl"}).rollout.response_length == 384
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(load_config("grpo").values()))
    stored = load_config(tmp_path / "config.yaml", {"dataset_mixer_list": "mine.jsonl"})
    assert (stored.rollout.response_length, stored.data.has_eval) == (24, True)


def test_each_value_in_a_file_is_typed_by_its_setting(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "exp_name: &name 1.10\nstop_strings: [no, 007]\nlearning_rate: 1e-6\ntools: ['a.py:f', 'a.py:g']\n"
        "tool_configs: [{loud: false, rate: 1e-3, word: 'false'}, {n: *name, at: 12:30, day: 2024-01-31, id: 007}]\n"
        "callbacks.mine.points: {10: 1e-5}\ncallbacks: {mine: {<<: {verbose: no}}}\n"
        "dataset_mixer_eval_list: [{2024: [a.jsonl, 1.0]}]\n"
    )
    config = load_config(tmp_path / "c.yaml")
    values = config.values()
    assert (values["exp_name"], values["stop_strings"], values["learning_rate"]) == ("1.10", ["no", "007"], 1e-6)
    assert values["tool_configs"] == [
        {"loud": False, "rate": 0.001, "word": "false"},
        {"n": 1.1, "at": "12:30", "day": "2024-01-31", "id": "007"},
    ]
    assert config.run.callbacks == {"mine": {"verbose": False, "points": {10: 1e-5}}}
    assert values["dataset_mixer_eval_list"] == [{"2024": ["a.jsonl", "1.0"]}]


@pytest.mark.parametrize(("workers", "is_told"), [(0, True), (1, False)])
def test_a_time_limit_that_a_thread_cannot_keep_is_named(cli, base_settings, workers, is_told):
    status, _, errors = cli("check", *as_flags(base_settings), "--reward_workers", workers, "--reward_timeout", 5)
    assert status == 0 and ("reward_timeout has no effect" in errors) == is_told
