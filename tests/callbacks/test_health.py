import time

import pytest
import torch

from open_rl import RunError, Stopped
from tests.support import Hook, killed, rows_of


def sharpen(trainer):
    trainer.train_module.model.lm_head.norm.weight.data *= 100


SIGNS = {
    "Every reward is zero": {"reward_fn": lambda completions: [0] * len(completions)},
    "Most groups (100%) are filtered": {"reward_fn": lambda completions: [1] * len(completions)},
    "every sample is unscored": {"reward_fn": lambda completions: [None] * len(completions)},
    "are cut off. Raise response_length": {"stop_strings": [], "response_length": 1},
    "Entropy is collapsing": {"callbacks": {"sharpen": Hook("post_step", sharpen, at=1)}},
}


@pytest.fixture
def warnings(fit, caplog):
    def run(**settings):
        fit(
            **{
                "num_training_steps": 8,
                "stop_strings": list("123456789"),
                "response_length": 30,
                "learning_rate": 0,
                **settings,
            }
        )
        return [record.message for record in caplog.records if record.name.endswith("health")]

    return run


@pytest.mark.parametrize("sign", SIGNS)
def test_each_warning_is_given_once(warnings, sign):
    assert sum(sign in message for message in warnings(**SIGNS[sign])) == 1


def test_unscored_samples_are_not_taken_for_zeros_or_for_equal_rewards(warnings):
    assert not [text for text in warnings(**SIGNS["every sample is unscored"]) if "zero" in text or "filtered" in text]


def test_a_healthy_run_gets_none_of_them(warnings):
    assert not [message for message in warnings() for sign in SIGNS if sign in message]


def test_a_trainer_that_mostly_waits_is_told(warnings, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow_down(trainer):
        engine = trainer.engine.decoder
        submit = engine.submit
        engine.submit = lambda *arguments: now.__setitem__(0, now[0] + 9) or submit(*arguments)

    (message,) = warnings(callbacks={"slow": Hook("pre_train", slow_down)})
    assert "mostly (100%) waits for samples" in message and "vllm_num_engines" in message


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("engines.embedded.steps.draw_tokens", "sampling. Lower kv_cache_gib"),
        ("model.rows.token_logprobs", "training. Lower pack_length"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(fit, monkeypatch, target, advice):
    monkeypatch.setattr(f"open_rl.{target}", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=f"Out of memory while {advice}"):
        fit()


def test_a_warning_is_stored_with_its_step_until_that_step_is_trained_again(fit, tmp_path):
    path = tmp_path / "run" / "warnings.jsonl"
    settings = {**SIGNS["Every reward is zero"], "num_training_steps": 7, "output_dir": path.parent}
    with pytest.raises(Stopped):
        fit(**settings, callbacks=killed("pre_step", 6))
    (zero,) = [row for row in rows_of(path) if row["name"] == "zero"]
    assert zero == {"step": 5, "name": "zero", "text": zero["text"]} and zero["text"].startswith("Every reward is zero")
    with pytest.raises(Stopped):
        fit(**settings, callbacks=killed("pre_step", 1))
    assert rows_of(path) == []
