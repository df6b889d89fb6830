import math

import pytest
import torch

from open_rl import RunError
from open_rl.algorithms.optimizer_settings import OptimizerSettings
from tests.support import (
    REWARDS,
    Gradients,
    Hook,
    assert_same_gradient,
    load_reference,
    metrics_of,
    plain_gradient,
    row_of,
    same_weights,
    steps_in,
    traces_of,
    weights_of,
)

PEAK, STEPS = 1e-3, 6
# With warmup_ratio 1/3, the first two steps warm up.
RATES = {
    "constant": [0.5, 1, 1, 1, 1, 1],
    "linear": [0.5, 1, 0.8, 0.6, 0.4, 0.2],
    "cosine": [0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * n / 4)) for n in range(1, 5))],
}


def test_a_tiny_model_learns(fit):
    rows = metrics_of(fit(reward_fn=f"{REWARDS}:digits", num_training_steps=30).output_dir)
    assert rows[0]["scores"] < 0.4 and rows[-1]["scores"] > 0.8


@pytest.mark.parametrize("schedule", RATES)
def test_the_optimizers_rate_and_the_weight_change_follow_the_schedule(fit, schedule):
    def unit_gradient(trainer):
        """Under a constant gradient Adam moves every weight by the rate."""
        for parameter in trainer.train_module.model.parameters():
            parameter.grad = torch.ones_like(parameter)

    def note(trainer):
        rates.append(trainer.train_module.optim.param_groups[0]["lr"])
        weights.append(trainer.train_module.model.lm_head.norm.weight.detach().double().mean().item())

    rates, weights = [], []
    hooks = {"a": Hook("pre_optim_step", unit_gradient), "b": Hook("pre_train", note), "c": Hook("post_step", note)}
    settings = {
        "learning_rate": PEAK,
        "lr_scheduler_type": schedule,
        "warmup_ratio": 1 / 3,
        "num_training_steps": STEPS,
    }
    rows = metrics_of(fit(**settings, callbacks=hooks).output_dir)
    expected = [PEAK * share for share in RATES[schedule]]
    assert rates[1:] == [row["lr"] for row in rows] == pytest.approx(expected)
    assert [weights[n] - weights[n + 1] for n in range(STEPS)] == pytest.approx(expected, rel=2e-3)


def test_an_unknown_schedule_lists_the_three():
    with pytest.raises(ValueError, match="constant, cosine, linear"):
        OptimizerSettings(lr_scheduler_type="polynomial")


def test_updates_are_adamw_on_the_clipped_gradient(fit, tiny_model):
    result = fit(max_grad_norm=0.05, weight_decay=0.1, learning_rate=1e-3, filter_zero_std_samples=False)
    reference = load_reference(tiny_model())
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-3, (0.9, 0.999), 1e-8, 0.1)
    for row in metrics_of(result.output_dir):
        plain_gradient(reference, traces_of(result.output_dir, row["step"]))
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
        assert row["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-4) and norm > 0.05
        optimizer.step()
    for name, value in weights_of(result.model_dir).items():
        torch.testing.assert_close(value, reference.state_dict()[name], atol=2e-5, rtol=0)


@pytest.mark.parametrize("denominator", ["token", 50])
@pytest.mark.parametrize(("pack_length", "rows_at_once"), [(1, 1), (45, 1), (45, 2), (999, 1)])
def test_the_gradient_is_the_same_however_the_batch_is_split(fit, tiny_model, denominator, pack_length, rows_at_once):
    gradients = Gradients()
    split = {"pack_length": pack_length, "per_device_train_batch_size": rows_at_once}
    result = fit(
        **split,
        loss_denominator=denominator,
        response_length=20,
        stop_strings=["1", "2", "3"],
        num_training_steps=1,
        callbacks={"g": gradients},
    )
    samples = traces_of(result.output_dir, 1)
    assert len({len(sample["completion_tokens"]) for sample in samples}) > 2
    expected = plain_gradient(load_reference(tiny_model()), samples, denominator=None if denominator == "token" else 50)
    assert_same_gradient(gradients[1], expected)


def test_a_held_rate_outlasts_the_schedule_and_a_resume_until_it_is_released(fit, tmp_path):
    def hooks():
        return {
            "hold": Hook("post_step", lambda trainer: trainer.train_module.set_lr(0.25e-3), at=2),
            "release": Hook("post_step", lambda trainer: trainer.train_module.set_lr(None), at=4),
            "read": Hook("pre_optim_step", lambda trainer: seen.append(trainer.train_module.get_lr())),
        }

    seen = []
    settings = {
        "output_dir": tmp_path / "run",
        "learning_rate": 6e-3,
        "lr_scheduler_type": "linear",
        "num_training_steps": 6,
    }
    with pytest.raises(ZeroDivisionError):
        fit(
            **settings, checkpoint_state_freq=2, callbacks={**hooks(), "crash": Hook("pre_step", lambda _: 1 / 0, at=3)}
        )
    rows = metrics_of(fit(**settings, checkpoint_state_freq=2, callbacks=hooks()).output_dir)
    assert seen == [row["lr"] for row in rows] == pytest.approx([6e-3, 5e-3, 0.25e-3, 0.25e-3, 2e-3, 1e-3])


def test_no_update_is_taken_at_rate_zero(fit, tiny_model):
    def count(trainer):
        updates.extend(state["step"].item() for state in trainer.train_module.optim.state.values())

    updates = []
    result = fit(learning_rate=0, weight_decay=0.5, callbacks={"count": Hook("post_train", count)})
    assert same_weights(tiny_model(), result.model_dir) and set(updates) == {0}


def poison(trainer):
    next(trainer.train_module.model.parameters()).grad[0, 0] = math.nan


def test_a_gradient_that_is_not_finite_skips_its_update_and_is_counted(fit):
    result = fit(save_freq=1, callbacks={"poison": Hook("pre_optim_step", poison, at=2)})
    models = result.output_dir / "hf_steps"
    assert same_weights(models / "step1", models / "step2") and not same_weights(models / "step2", models / "step3")
    assert [row["optim/skipped_updates"] for row in metrics_of(result.output_dir)] == [0, 1, 1]


@pytest.mark.parametrize(("settings", "limit"), [({}, 3), ({"max_skipped_updates": 1}, 1)])
def test_several_such_gradients_in_a_row_stop_the_run_after_saving(fit, tmp_path, settings, limit):
    hooks = {"poison": Hook("pre_optim_step", poison)}
    with pytest.raises(RunError, match=f"not finite {limit} times in a row"):
        fit(**settings, output_dir=tmp_path / "run", num_training_steps=9, callbacks=hooks)
    assert steps_in(tmp_path / "run" / "checkpoints") == [f"step{limit}"]


@pytest.mark.parametrize(
    "saving",
    [{"gradient_checkpointing": True}, pytest.param({"activation_memory_budget": 0.5}, marks=pytest.mark.long)],
    ids=str,
)
def test_saving_activation_memory_keeps_less_and_changes_no_gradient(fit, tiny_model, saving):
    def kept_bytes(trainer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            row_of([([3] * 40, [4] * 9)], torch.device("cpu")).logprobs(trainer.train_module.model, 1.0)
        kept.append(sum(sizes))

    gradients, kept = Gradients(), []
    # The compiler also keeps other tensors than eager code, so the budget is compared with a compiled model.
    fit(
        num_training_steps=1,
        compile_model="activation_memory_budget" in saving,
        callbacks={"kept": Hook("post_step", kept_bytes)},
    )
    result = fit(**saving, num_training_steps=1, callbacks={"g": gradients, "kept": Hook("post_step", kept_bytes)})
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), traces_of(result.output_dir, 1)))
    assert kept[1] < 0.9 * kept[0]
