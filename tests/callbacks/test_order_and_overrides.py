import time
from dataclasses import dataclass

import pytest
from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback

from open_rl import InputError
from open_rl.cli.flags import config_from
from open_rl.config import load_config
from open_rl.config.callbacks import build_callbacks, built_ins
from tests.support import ROOT, Hook, metrics_of, steps_in

HOOKS = (
    "pre_train",
    "pre_load_batch",
    "pre_step",
    "pre_optim_step",
    "post_train_batch",
    "post_step",
    "log_metrics",
    "post_train",
)


def test_the_order_of_hooks_in_a_real_run(whole_fit, eval_data):
    @dataclass
    class Recorder(Callback):
        def post_attach(self):
            assert type(self.trainer).fit is Trainer.fit
            for name, callback in self.trainer.callbacks.items():
                for hook in HOOKS:
                    setattr(callback, hook, self.recording(getattr(callback, hook), hook, name))

        def recording(self, method, hook, name):
            def record(*arguments):
                calls.append((self.step, hook, name))
                method(*arguments)

            return record

    calls = []
    whole_fit(
        dataset_mixer_eval_list=eval_data,
        eval_on_step_0=True,
        checkpoint_state_freq=1,
        num_training_steps=2,
        callbacks={"mine": Recorder()},
    )
    order = ["eval", "hf_export", "traces", "checkpointer", "mine", "metrics", "report", "progress", "health", "timing"]
    steps = [moment for n in (1, 2) for moment in [(n - 1, "pre_load_batch"), *((n, hook) for hook in HOOKS[2:-1])]]
    moments = [(0, "pre_train"), (0, "log_metrics"), *steps, (2, "post_train")]
    assert calls == [(step, hook, name) for step, hook in moments for name in order]


def test_the_docs_table_gives_each_built_in_callbacks_priority_and_hooks():
    lines = (ROOT / "docs" / "reference" / "callbacks.md").read_text().splitlines()
    known = built_ins(load_config())
    for name, built_in in known.items():
        (row,) = [line for line in lines if line.startswith(f"| `{name}` |")]
        used = {hook for hook in HOOKS if getattr(built_in.kind, hook) is not getattr(Callback, hook)}
        assert f"| {built_in.kind.priority} |" in row and {hook for hook in HOOKS if f"`{hook}`" in row} == used


def test_step_times_add_up_to_the_wall_clock_with_every_callback_in_them(fit, eval_data, monkeypatch):
    now, marks = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def takes(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    def slow_reward(completions):
        takes(1)()
        return range(len(completions))

    late = Hook("post_step", takes(100))
    late.priority = -999
    hooks = {
        "late": late,
        "start": Hook("pre_train", takes(5000)),
        "mark": Hook("pre_load_batch", lambda _: marks.append(now[0])),
    }
    rows = metrics_of(fit(reward_fn=slow_reward, reward_workers=0, callbacks=hooks).output_dir)
    assert sum(row["time/total"] for row in rows) == now[0] - marks[0]
    assert all(row["time/total"] >= 100 for row in rows)
    assert rows[0]["learner_tokens_per_second_step"] == rows[0]["batch/sampled_tokens"] / rows[0]["time/total"]


def test_the_parts_of_a_step_are_logged_where_they_were_spent(fit, eval_data):
    rows = metrics_of(fit(dataset_mixer_eval_list=eval_data, local_eval_every=2, save_traces=False).output_dir)
    assert [(row["time/eval"] > 0, row["time/saving"] > 0) for row in rows] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    for row in rows:
        parts = [value for name, value in row.items() if name.startswith("time/") and name != "time/total"]
        assert len(parts) == 6 and 0 < sum(parts) <= row["time/total"]


def test_overrides_from_a_file_and_flags(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "checkpoint_state_freq: 7\ncallbacks:\n  eval: null\n  checkpointer: {save_async: true, priority: 99}\n"
        "  stop: {class: callbacks/early_stop.py:EarlyStop, patience: 3, min_delta: 1e-3}\n"
        "  best: {class: keep_best.py:KeepBest}\n"
    )
    flags = ["--callbacks.checkpointer.save_interval=2", "--callbacks.stop.patience", "5", "--callbacks.best=null"]
    callbacks = build_callbacks(config_from([str(tmp_path / "c.yaml"), *flags]))
    saver, stop = callbacks["checkpointer"], callbacks["stop"]
    assert not {"eval", "best"} & callbacks.keys()
    assert (saver.save_interval, saver.save_async, saver.priority, type(saver).priority) == (2, True, 99, 10)
    assert (stop.patience, stop.min_delta) == (5, 1e-3)


def test_a_run_with_callbacks_switched_off_replaced_and_reconfigured(fit, eval_data):
    steps = []
    overrides = {
        "hf_export": None,
        "checkpointer": Hook("post_step", lambda trainer: steps.append(trainer.global_step)),
        "eval": {"local_eval_every": 1},
    }
    result = fit(dataset_mixer_eval_list=eval_data, local_eval_every=2, callbacks=overrides)
    assert steps == [1, 2, 3] and result.model_dir is None and steps_in(result.output_dir / "checkpoints") == []
    assert len(steps_in(result.output_dir / "evals")) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evl": None}, "Did you mean eval"),
        ({"mine": {"patience": 1}}, "give its class"),
        ({"checkpointer": {"save_asink": False}}, "Did you mean save_async"),
        ({"checkpointer": {"save_interval": "often"}}, "must be a whole number"),
        ({"checkpointer": {"ephemeral_save_interval": 2}}, "no ephemeral"),
        ({"eval": {"priority": "high"}}, "priority must be"),
        ({"eval": 3}, "give null"),
        ({"mine": {"class": "json:loads"}}, "must be a subclass"),
        ({"mine": {"class": "piecewise_lr.py:PiecewiseLR"}}, "points"),
        ({"mine": {"class": "early_stop.py:EarlyStop"}}, "this run has no eval"),
    ],
)
def test_a_wrong_override_is_refused(fit, overrides, message):
    with pytest.raises(InputError, match=message):
        fit(callbacks=overrides)
