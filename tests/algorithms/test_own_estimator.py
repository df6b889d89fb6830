"""`advantage_estimator` as a user's function."""

import json
import statistics

import numpy as np
import pytest
import torch

from open_rl import InputError, RunError
from open_rl.algorithms.batch import Batch
from open_rl.algorithms.estimators import choose_estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.config import load_config
from open_rl.config.dry_check import check_settings
from open_rl.data.prompts import Prompt
from open_rl.types import Completion, Group, Sample, Sampling, Score, Turn, as_tokens
from tests.support import Gradients, assert_same_gradient, load_reference, plain_gradient, steps_in, traces_of


def group_of(*rewards, is_filtered=False):
    """Each sample has two tokens."""
    turn = Turn(as_tokens([5]), Completion.of([6, 7], [-1, -1], "", "stop"))
    samples = [Sample([turn], Score(reward)) for reward in rewards]
    return Group(Prompt(7, "made up", [5], None), 0, samples, Sampling(2), is_filtered)


def trained_with(estimator, *groups, **settings):
    """Returns the advantages of each sample that is trained on."""
    settings = AlgorithmSettings(advantage_estimator=estimator, **settings)
    batch = Batch(list(groups), settings, {})
    choose_estimator(settings).add_advantages(batch)
    batch.freeze()
    return [datum.inputs["advantages"].tolist() for datum in batch.to_data()]


def test_a_file_gives_the_gradient_and_an_edit_of_it_is_noticed(fit, tiny_model, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import numpy as np\ndef median(rewards):\n    return rewards - np.median(rewards)\n")
    settings = {"advantage_estimator": f"{file}:median", "num_training_steps": 1, "output_dir": tmp_path / "run"}
    gradients = Gradients()
    samples = traces_of(fit(**settings, callbacks={"gradients": gradients}).output_dir, 1)
    for sample in samples:
        rewards = [other["reward"] for other in samples if other["group"] == sample["group"]]
        sample["advantage"] = sample["reward"] - statistics.median(rewards)
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), samples))

    file.write_text("def median(rewards):\n    return rewards * float('nan')\n")
    with pytest.raises(RunError, match=r"mine\.py:median returned nan for a sample in the group of row"):
        fit(**{**settings, "num_training_steps": 2}, callbacks={"gradients": gradients})
    changes = json.loads((tmp_path / "run" / "run.json").read_text())["changes"]
    assert "advantage_estimator" in [change["name"] for change in changes]
    assert steps_in(tmp_path / "run" / "checkpoints") == ["step1"]


def test_a_function_from_python_may_give_each_token_its_own_and_a_teacher_adds_to_that(fit, tiny_model):
    def rising(groups):
        return [[sample.score.reward * np.arange(sample.length) for sample in group.samples] for group in groups]

    gradients = Gradients()
    shape = {"num_training_steps": 1, "num_samples_per_prompt_rollout": 1, "stop_strings": list("123")}
    # The model as its own teacher adds 0, so the function's part must be all that is left.
    result = fit(advantage_estimator=rising, teacher_name_or_path=tiny_model(), **shape, callbacks={"g": gradients})
    samples = traces_of(result.output_dir, 1)
    for sample in samples:
        sample["advantage"] = sample["reward"] * torch.arange(len(sample["completion_tokens"]))
        assert sample["advantages"] == pytest.approx(sample["advantage"].tolist(), abs=1e-4)
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), samples), 1e-4)


@pytest.mark.parametrize(("settings", "trained"), [({}, 12), ({"filter_zero_std_samples": True}, 0)])
def test_equal_groups_are_kept_unless_the_filter_is_given(fit, settings, trained):
    def equal(completions):
        return [1.0] * len(completions)

    result = fit(advantage_estimator=lambda rewards: rewards, reward_fn=equal, num_training_steps=1, **settings)
    assert [each["advantage"] for each in traces_of(result.output_dir, 1) if each["trained_tokens"]] == [1] * trained


def centred(groups):
    rewards = [[sample.score.reward for sample in group.samples] for group in groups]
    return [torch.tensor(own) - statistics.mean(own) for own in rewards]


@pytest.mark.parametrize(
    "estimator",
    [lambda rewards, scale=1: scale * (rewards - rewards.mean()), centred, lambda groups: torch.cat(centred(groups))],
    ids=["rewards", "groups", "one flat list"],
)
def test_it_sees_only_scored_samples_of_groups_of_any_size(estimator):
    groups = [group_of(1.0, None, 3.0), group_of(None), group_of(4.0, 4.0, is_filtered=True), group_of(0.0, 3.0, 6.0)]
    assert trained_with(estimator, *groups) == [-1, 1, -3, 0, 3]
    assert trained_with(estimator, *groups, keep_all_samples=True) == [-1, 0, 1, 0, -3, 0, 3]
    assert trained_with(estimator, *groups[1:3]) == []


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([[1], [2]], [1, 2]),
        ([1, 2], [1, 2]),
        ([[[1, 2]], [[3, 4]]], [[1, 2], [3, 4]]),
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
    ],
)
def test_groups_of_one_sample_take_every_form(result, expected):
    assert trained_with(lambda groups: result, group_of(0.0), group_of(0.0)) == expected


def test_it_cannot_change_the_rewards():
    def meddling(groups):
        groups[0].samples[0].score.reward = 9
        return [[0]]

    group = group_of(1.0)
    trained_with(meddling, group)
    assert group.samples[0].score.reward == 1


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda rewards: None, r"returned None for the group of row 7, with the rewards \[0.0, 1.0\]"),
        (lambda rewards: rewards.mean(), "an advantage for each of its 2 scored samples"),
        (lambda rewards: rewards[1:], "a list of 1 for"),
        (lambda rewards: {0: 1, 1: 2}, "an advantage for each"),
        (lambda rewards: ["1", "2"], "returned '1' for a sample"),
        (lambda rewards: [None, 1], "returned None for a sample"),
        (lambda rewards: rewards[:, None], r"shape \(1,\) .* each of its 2 sampled tokens"),
        (lambda rewards: [0, [1, np.inf]], "returned inf for a sample"),
        (lambda rewards: rewards * 1e39, r"returned 1e\+39 for a sample"),
        (lambda groups: [[0, 1]], "a list of 1 for 2 groups"),
        (lambda groups: [0, 1], "returned 0 for the group"),
    ],
)
def test_a_wrong_result_is_named(estimator, message):
    with pytest.raises(RunError, match=f"advantage_estimator <lambda> .*{message}"):
        trained_with(estimator, group_of(0.0, 1.0), group_of(2.0, 3.0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"advantage_estimator": "grpo2"}, "grpo, rloo, maxrl, gdpo, reinforce_pp, gae, or file.py:function"),
        ({"advantage_estimator": ["grpo"]}, "must be one of"),
        ({"advantage_estimator": "nowhere.py:mine"}, "there is no file nowhere.py"),
        ({"advantage_estimator": "math:pi"}, "must be a plain function"),
        ({"advantage_estimator": lambda scores: 0}, "takes scores. Name one parameter"),
        ({"advantage_estimator": lambda rewards, groups: 0}, "takes both"),
        ({"advantage_estimator": lambda **inputs: 0}, "takes neither"),
        ({"advantage_estimator": lambda rewards, /: 0}, "only by position"),
        ({"advantage_estimator": centred, "advantage_normalization_type": "standard"}, "has no effect"),
        ({"advantage_estimator": centred, "active_sampling": True}, "while filter_zero_std_samples is off"),
    ],
)
def test_a_wrong_setting_is_refused_before_a_model_is_opened(fit, base_settings, settings, message):
    settings = {**settings, "model_name_or_path": "/no/such/model"}
    with pytest.raises(InputError, match=message):
        check_settings(load_config(None, {**base_settings, **settings}))
    with pytest.raises(InputError, match=message):
        fit(**settings)
