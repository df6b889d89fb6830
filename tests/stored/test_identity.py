"""One run is never taken for another: what changes what is learned is refused, or reported."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import re
import shutil
import stat
import sys
import time
from pathlib import Path

import datasets
import pytest
from olmo_core.train.callbacks import Callback
from tokenizers import Tokenizer, models
from transformers import AutoModelForSequenceClassification

import open_rl
from open_rl import InputError, Stopped
from open_rl.config import SETTINGS, load_config
from open_rl.config.callbacks import built_ins
from open_rl.data import columns
from open_rl.files.lookup import load_object
from open_rl.report.content import page_content
from open_rl.run.code_fingerprint import code_content
from open_rl.stored import effects
from open_rl.stored.folder import locked
from tests import tiny
from tests.support import killed, metrics_of, same_weights, start, traces_of

REWARD = """import helper

def reward(completion_ids):
    return [helper.SCALE * (sum(ids) % 5) for ids in completion_ids]
"""
STOP = """import os, signal
from olmo_core.train.callbacks import Callback

class Stop(Callback):
    def post_step(self):
        if os.environ.get("STOP") == str(self.step):
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    Path("helper.py").write_text("SCALE = 1")
    Path("stop.py").write_text(STOP)


@pytest.fixture
def run(fit):
    """Trains without output_dir, unless that is given."""
    usual = {"output_dir": None, "reward_fn": "reward.py:reward", "callbacks": {"stop": "stop.py:Stop"}}
    return lambda **settings: fit(**usual | {"num_training_steps": 2} | settings)


@pytest.fixture
def stopped(run, monkeypatch):
    """Like `run`, but it is stopped after its first step."""

    def stop(**settings):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            patch.setenv("STOP", "1")
            run(**settings)

    return stop


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def changes_of(folder):
    """As the report has them, which is from the run's record."""
    (shown,) = page_content([Path(folder)])["runs"]
    assert shown["changes"] == json.loads(Path(folder, "run.json").read_text())["changes"]
    return [(change["step"], change["name"]) for change in shown["changes"]]


def warnings_in(caplog):
    return "\n".join(record.message for record in caplog.records if record.levelname == "WARNING")


def test_every_listed_effect_is_of_a_real_setting_or_callback():
    assert effects.OF_SETTINGS.keys() <= SETTINGS.keys()
    assert effects.OF_CALLBACKS.keys() <= built_ins(load_config()).keys()


def test_another_experiment_gets_a_sibling_that_its_command_finds_again(run, stopped):
    first = run()
    before = files_in("runs/open_rl")
    other = {"loss_fn": "cispo", "temperature": 0.7}
    stopped(**other)
    third = run(seed=1)
    second = run(**other, pack_length=40, num_training_steps=3)

    assert [str(each.output_dir) for each in (first, second, third)] == [f"runs/open_rl{n}" for n in ("", "-2", "-3")]
    assert files_in("runs/open_rl") == before and run() == first
    assert "Resuming from runs/open_rl-2/checkpoints/step1" in (second.output_dir / "train.log").read_text()
    assert {each["temperature"] for step in (1, 2, 3) for each in traces_of(second.output_dir, step)} == {0.7}
    shutil.rmtree("runs/open_rl")
    assert run(seed=1) == third


def test_a_shorter_run_a_branch_and_a_run_of_another_name_are_not_taken_for_it(run):
    first = run(checkpoint_state_freq=1)
    namesake = run(run_name="open_rl-2", num_training_steps=1)
    shorter = run(num_training_steps=1)
    branch = run(resume_from_checkpoint="runs/open_rl-2")
    assert [each.output_dir.name[7:] for each in (first, namesake, shorter, branch)] == ["", "-2", "-3", "-4"]
    assert (run(), run(num_training_steps=1), run(resume_from_checkpoint="runs/open_rl-2")) == (first, shorter, branch)


def test_beside_a_live_run_the_same_command_is_refused_and_another_gets_a_sibling(run, stopped):
    stopped()
    with locked(Path("runs/open_rl"), "output_dir"):
        with pytest.raises(InputError, match="Another live run"):
            run()
        assert run(beta=0.1).output_dir == Path("runs/open_rl-2")


@pytest.mark.slow
def test_experiments_that_start_together_each_get_a_folder_also_with_two_learners(base_settings):
    runs = [start(base_settings | own) for own in ({"temperature": 0.5}, {"num_learners_per_node": 2})]
    outputs = [each.communicate(timeout=600)[0] for each in runs]
    folders = [re.search(r"The model is in (\S+)/hf", output)[1] for output in outputs]
    assert sorted(folders) == ["runs/open_rl", "runs/open_rl-2"]
    assert [traces_of(folder, 3)[0]["temperature"] for folder in folders] == [0.5, 1.0]


def test_edited_code_repairs_an_unfinished_run_and_is_a_new_experiment_after_a_finished_one(run, stopped, caplog):
    stopped()
    Path("helper.py").write_text("SCALE = -1")
    result = run()
    assert result.output_dir == Path("runs/open_rl")
    assert [row["scores"] > 0 for row in metrics_of(result.output_dir)] == [True, False]
    assert "reward_fn was reward.py:reward (content" in warnings_in(caplog)
    assert changes_of(result.output_dir) == [(1, "reward_fn")]
    assert changes_of(run(num_training_steps=3).output_dir) == [(1, "reward_fn"), (2, "num_training_steps")]

    Path("helper.py").write_text("SCALE = 2")
    assert run(num_training_steps=3).output_dir == Path("runs/open_rl-2")


def test_a_change_that_never_reached_a_checkpoint_is_not_on_record(run, stopped):
    stopped(output_dir="run")
    with pytest.raises(Stopped):
        run(output_dir="run", learning_rate=0.5, callbacks=killed("post_step", at=2), num_training_steps=3)
    assert (1, "learning_rate") in changes_of("run")
    result = run(output_dir="run")
    assert changes_of("run") == [] and same_weights(result.model_dir, run().model_dir)


TOOL = 'def tool(text: str) -> str:\n    """Repeats."""\n    return text * 1\n'
ENVIRONMENT = """class Game:
    def reset(self, **row):
        return "Go."

    def get_reward(self):
        return 1
"""
AGENT = """import openai

def agent(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Why?"}], max_tokens=3)
    return 1
"""
CALLBACK = "from olmo_core.train.callbacks import Callback\n\nclass Mine(Callback):\n    priority = 1\n"
EPISODES = {"response_length": 60, "per_turn_max_tokens": 4}
CALLS = {"tool_parser_type": "vllm_hermes", "pass_tools_to_chat_template": False}


@pytest.mark.parametrize(
    ("name", "code", "settings"),
    [
        ("tools", TOOL, {"tools": "mine.py:tool", **CALLS, **EPISODES}),
        ("environment_factory", ENVIRONMENT, {"environment_factory": "mine.py:Game", **EPISODES}),
        ("agent_fn", AGENT, {"agent_fn": "mine.py:agent", **CALLS, **EPISODES}),
        ("callbacks.mine", CALLBACK, {"callbacks": {"mine": "mine.py:Mine"}}),
    ],
    ids=["tool", "environment", "agent", "callback"],
)
@pytest.mark.slow_after_first_case
def test_any_edited_code_is_refused_by_a_finished_run_and_reported_by_one_that_goes_on(
    fit, talker_model, caplog, name, code, settings
):
    settings = {**settings, "model_name_or_path": talker_model, "output_dir": "run", "num_unique_prompts_rollout": 1}
    Path("mine.py").write_text(code)
    fit(**settings, num_training_steps=1)
    Path("mine.py").write_text(code.replace(" 1\n", " 2\n"))
    with pytest.raises(InputError, match=f"finished run that differs from this one: {name} was mine.py"):
        fit(**settings, num_training_steps=1)
    fit(**settings, num_training_steps=2)
    assert f"{name} was mine.py" in warnings_in(caplog) and (1, name) in changes_of("run")


@pytest.mark.parametrize("name", ["teacher_name_or_path", "ref_model_name_or_path", "reward_model_path"])
@pytest.mark.slow_after_first_case
def test_another_model_at_the_same_path_is_reported_and_a_moved_one_is_not(run, stopped, caplog, name):
    classifier = {"kind": AutoModelForSequenceClassification, "num_labels": 1, "pad_token_id": 2}
    save = functools.partial(tiny.save_model, **classifier if name == "reward_model_path" else {})
    settings = {"output_dir": "run", "beta": 0.1, "reward_workers": 0, "reward_fn": lambda completions: [0.0] * 4}
    stopped(**settings, **{name: save(Path("other"), seed=1)})
    result = run(**settings, **{name: save(Path("other"), seed=2)})
    assert f"{name} was other (content" in warnings_in(caplog) and changes_of("run") == [(1, name)]
    assert run(**settings, **{name: Path("other").rename("moved")}) == result


def another_template(model):
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE + "{{ '?' if messages | length > 1 }}")


def other_stop_ids(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, 9]}))


def another_tokenizer(model):
    """No prompt has either token."""
    swapped = Tokenizer(models.BPE({**tiny.VOCAB, "x": tiny.VOCAB["z"], "z": tiny.VOCAB["x"]}, [("a", "b")]))
    tiny.make_tokenizer(tokenizer_object=swapped).save_pretrained(model)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (another_template, "chat_template_name"),
        (other_stop_ids, "stop ids"),
        (another_tokenizer, "tokenizer_name_or_path"),
    ],
)
def test_what_leaves_the_first_prompts_alone_is_refused_all_the_same(run, stopped, tiny_model, edit, name):
    model = shutil.copytree(tiny_model(), Path("model"))
    stopped(model_name_or_path=model, output_dir="run")
    before = files_in("run")
    edit(model)
    with pytest.raises(InputError, match=f"differs from this one: {name} was [^;]*$"):
        run(model_name_or_path=model, output_dir="run")
    assert files_in("run") == before
    stage = run(model_name_or_path=model, resume_from_checkpoint="run")
    assert changes_of(stage.output_dir) == [(1, name)]


def test_a_finished_run_refuses_all_that_could_change_its_result_and_nothing_else(run, eval_data):
    first = run(output_dir="run")
    before = files_in("run")
    for name, value in {
        "learning_rate": 0.5,
        "model_dtype": "bfloat16",
        "reward_kwargs": {"completion_ids": [[1]] * 4},
        "dataset_mixer_eval_list": eval_data,
        "callbacks.hf_export": None,
        "callbacks.early": "early_stop.py:EarlyStop",
    }.items():
        with pytest.raises(InputError, match=f"finished run that differs from this one: {name} was"):
            run(output_dir="run", **{name: value})
    with pytest.raises(InputError, match="it had 2 steps, and now has 1"):
        run(output_dir="run", num_training_steps=1)
    with pytest.raises(InputError, match="did not start from"):
        run(output_dir="run", resume_from_checkpoint=run(num_training_steps=1).output_dir)

    Path("code").mkdir()
    Path("code/moved.py").write_text(f"# A comment.\n{REWARD}")
    Path("helper.py").rename("code/helper.py")
    harmless = {"pack_length": 40, "keep_last_n_checkpoints": 1, "callbacks.report": None, "model_dtype": "float32"}
    assert run(output_dir="run", reward_fn="code/moved.py:reward", **harmless) == first
    assert run(output_dir="run", reward_fn="code/moved.py:reward", num_training_steps=None, total_episodes=24) == first
    assert files_in("run") == before


def in_a_notebook(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return code_content(namespace["reward"]).fingerprint


@pytest.mark.parametrize(
    "cell",
    [
        "def reward(completions): return [1]",
        "SCALE = 1\ndef reward(completions): return [SCALE for _ in completions]",
        "WEIGHTS = {'a': 1}\ndef inner(): return WEIGHTS['a']\nreward = lambda completions: inner()",
        "def make(n): return lambda completions: n\nreward = make(1)",
        "import functools\nreward = functools.partial(lambda completions, n: n, n=1)",
        "import functools\n@functools.cache\ndef inner(): return 1\nreward = lambda completions: inner()",
        "import re\nPATTERN = re.compile('1')\ndef reward(completions): return PATTERN.match",
        "class R:\n  def __init__(self, n): self.n = n\n  def __call__(self): return self.n\nreward = R(1)",
        "class reward:\n  @staticmethod\n  def score(): return 1",
        "import dataclasses\n@dataclasses.dataclass\nclass R:\n  n: int\n  def f(self): self.n\nreward = R(1).f",
        "import types\nA = types.SimpleNamespace(n=1)\ndef inner(): return A.n\nreward = lambda: (A, inner())",
        "import argparse\nargs = argparse.Namespace(n=1, steps=id(object))\ndef reward(completions): return args.n",
        "class R:\n  def __init__(self): self._n = 0\n  def __call__(self): self._n\nreward = R(); reward._n = 1",
        "class R:\n  __slots__ = ['n']\n  def __call__(self): return self.n\nreward = R(); reward.n = 1",
        "from fractions import Fraction\nSCALE = Fraction(1, 3)\ndef reward(completions): return SCALE",
        "from typing import Literal\ndef reward(choice: Literal[1]): pass",
        "import numpy\nWEIGHTS = numpy.array([1])\ndef reward(completions): return WEIGHTS",
    ],
)
def test_code_from_python_is_known_by_what_it_does(cell):
    assert in_a_notebook(cell) == in_a_notebook(f"UNRELATED = 5\n\n{cell}") != in_a_notebook(cell.replace("1", "2"))


def test_what_code_does_not_read_is_no_part_of_it():
    cell = "import argparse\nargs = argparse.Namespace(n=0, steps=1)\nn = 1\ndef reward(completions): return args.n"
    assert in_a_notebook(cell) == in_a_notebook(cell.replace("1", "2"))


def test_another_file_or_object_of_the_same_name_does_not_take_over_an_unfinished_run(run, stopped):
    stopped()
    Path("other").mkdir()
    Path("other/reward.py").write_text("def reward(completions):\n    return [0] * 4")
    assert run(reward_fn="other/reward.py:reward").output_dir.name == "open_rl-2"
    stopped(reward_fn=lambda completions: [1] * 4)
    assert run(reward_fn=lambda completions: [2] * 4).output_dir.name == "open_rl-4"


def test_an_imported_function_is_known_by_what_runs_and_its_config_finds_the_run(run, monkeypatch):
    Path("imported.py").write_text("SCALE = 1\ndef reward(completions):\n    return [SCALE] * 4")
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("imported")
    first = run(reward_fn=module.reward, reward_workers=0)
    assert open_rl.fit(first.output_dir / "config.yaml") == first
    module.SCALE = 5
    assert run(reward_fn=module.reward, reward_workers=0).metrics["scores"] == 5


def test_what_a_run_changes_in_its_own_callback_does_not_make_it_another(run, stopped):
    history = []

    @dataclasses.dataclass
    class Counting(Callback):
        seen: int = 0

        def post_step(self):
            self.seen += 1
            history.append(self.step)

    callbacks = {"counting": Counting(), "stop": "stop.py:Stop"}
    stopped(callbacks=callbacks)
    assert run(callbacks=callbacks) == run(callbacks=callbacks) and history == [1, 2]
    assert run(callbacks=callbacks | {"counting": Counting(seen=7)}).output_dir.name == "open_rl-2"


def test_a_watching_callback_or_a_damaged_sibling_does_not_restart_a_run(run, stopped):
    stopped()
    Path("runs/open_rl-2").mkdir()
    Path("runs/open_rl-2/run.json").write_text("{")
    assert run(**{"callbacks.jobs": {"class": "on_export.py:OnExport", "command": "true"}}).output_dir.name == "open_rl"
    assert run(seed=1).output_dir.name == "open_rl-3"


def test_a_run_does_not_finish_under_settings_that_it_never_trained_with(run, stopped):
    stopped(output_dir="run")
    with pytest.raises(InputError, match="no step left to train with this: learning_rate was"):
        run(output_dir="run", num_training_steps=1, learning_rate=0.5)


def test_a_module_is_known_with_what_it_imports_from_its_package(monkeypatch):
    Path("my_package").mkdir()
    Path("my_package/__init__.py").write_text("raise SystemExit('imported')")
    Path("my_package/rewards.py").write_text("from .scales import SCALE")
    monkeypatch.syspath_prepend(".")
    found = set()
    for scale in (1, 2):
        Path("my_package/scales.py").write_text(f"SCALE = {scale}")
        found.add(code_content("my_package.rewards:reward"))
    assert len(found) == 2


def test_in_one_process_each_file_gets_its_own_neighbours_as_they_are_now():
    for folder, value in (("a", 1), ("b", 22), ("a", 333), ("a", 4444)):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "mine.py").write_text("from between import VALUE")
        Path(folder, "between.py").write_text("from values import VALUE")
        Path(folder, "values.py").write_text(f"VALUE = {value}")
        assert load_object(f"{folder}/mine.py:VALUE", "loss_fn") == value
        time.sleep(0.05)  # The clock of a file system is coarse.


def test_a_module_that_the_user_has_imported_stays_theirs(monkeypatch):
    Path("plots.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("plots")
    load_object("stop.py:Stop", "class")
    Path("plots.py").write_text("EDITED = 1")
    load_object("stop.py:Stop", "class")
    assert sys.modules["plots"] is module


def test_a_later_release_that_reads_the_same_rows_otherwise_goes_on_but_other_rows_are_refused(run, monkeypatch):
    data = tiny.write_rows(Path("rows.jsonl"), tiny.questions(range(6)))
    settings = {"dataset_mixer_list": data, "output_dir": "run"}
    run(**settings)

    def read_example(row, *arguments):
        return columns.read_example({**row, "question": row["question"] + "?"}, *arguments)

    monkeypatch.setattr("open_rl.data.examples.read_example", read_example)
    for module in ("data.cache", "run.task_feed"):
        monkeypatch.setattr(f"open_rl.{module}.READER", "a later one")
    with pytest.raises(InputError, match="dataset_mixer_list was"):
        run(**settings, num_training_steps=3, add_bos=True)
    with pytest.raises(InputError, match="dataset_mixer_list was"):
        run(**settings | {"dataset_mixer_list": [data, 5]}, num_training_steps=3)
    run(**settings, num_training_steps=3)
    assert "??" in traces_of("run", 3)[0]["prompt"] and (2, "dataset_mixer_list") in changes_of("run")
    # Its place in the data is kept: step 3 begins the second pass, which has another order.
    assert metrics_of("run")[-1]["epoch"] == 1.5


@pytest.mark.parametrize("saved", ["checkpoints/step1", "adapter", "../exported"])
@pytest.mark.slow_after_first_case
def test_an_adapter_is_never_put_on_another_base(fit, cli, tiny_model, eval_data, saved):
    base = shutil.copytree(tiny_model(), Path("base"))
    fit(model_name_or_path=base, use_peft=True, num_training_steps=1, output_dir="run")
    assert cli("export", "run", "exported", "--adapter")[0] == 0
    adapter = f"run/{saved}"
    fit(model_name_or_path=adapter, num_training_steps=1)

    shutil.copytree(base, "moved")
    tiny.save_model(base, seed=1)
    refusal = "base is no longer the model that the adapter"
    for settings in ({"model_name_or_path": adapter}, {"teacher_name_or_path": adapter}):
        with pytest.raises(InputError, match=refusal):
            fit(**settings)
    assert refusal in cli("eval", "--model_name_or_path", adapter, "--dataset_mixer_eval_list", *eval_data)[2]
    assert refusal in cli("export", "run", "merged")[2]
    assert cli("export", "run", "merged", "--model_name_or_path", "moved")[0] == 0 and same_weights("merged", "run/hf")


def test_a_dataset_is_cached_by_its_rows(fit):
    def trained_on(dataset):
        folder = fit(dataset_mixer_list=dataset, num_training_steps=1).output_dir
        return {each["prompt"].partition("<")[0] for each in traces_of(folder, 1)}

    rows = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    first, second = (rows.select([row], new_fingerprint="the_same") for row in (0, 1))
    assert (trained_on(first), trained_on(second)) == ({"a"}, {"b"})
    # `map` knows a function by its code, and not by what it reads.
    for text in ("c", "d"):
        Path("prompt.txt").write_text(text)
        assert trained_on(rows.map(lambda _: {"prompt": Path("prompt.txt").read_text()})) == {text}


@contextlib.contextmanager
def write_protected(folder):
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        yield
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_the_export_of_a_write_protected_run_is_not_protected(fit, cli, flags):
    folder = fit(use_peft=True, num_training_steps=1).output_dir
    with write_protected(folder):
        assert cli("export", folder, "exported", *flags)[0] == 0
    # Root may write anywhere, so this looks at the modes.
    assert all(os.stat(path).st_mode & stat.S_IWUSR for path in [Path("exported"), *Path("exported").iterdir()])
