"""Each steering call in a real run, with the gradient compared to that of transformers."""

import signal
from collections import Counter
from statistics import fmean

import pytest
import torch

from open_rl import RunError, Stopped
from open_rl.callbacks.base import RunCallback
from tests.algorithms.literal import on_policy_gradient
from tests.critic_reference import PPO
from tests.stand_in_vllm import StandInVLLM
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    killed,
    load_reference,
    metrics_of,
    plain_gradient,
    plain_logprobs,
    same_weights,
    traces_of,
    without_times,
)

ONE_STEP = {"num_training_steps": 1}


class Rescore(RunCallback):
    def __init__(self, reward_of):
        self.reward_of, self.calls = reward_of, []

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def post_score(self, groups):
        self.calls.append([group.prompt.row for group in groups])
        for group in groups:
            for sample in group.samples:
                sample.score.reward = self.reward_of(group, sample)


def sampling(at, **changes):
    return Hook("pre_load_batch", lambda trainer: trainer.data_loader.set_sampling(**changes), at)


def weighing(weights, at=0):
    return Hook("pre_load_batch", lambda trainer: trainer.data_loader.set_prompt_weights(weights), at)


def editing(when, edit):
    return Hook(when, lambda trainer: [edit(episode) for episode in trainer.data_loader.batch["episodes"]])


def rows_in(folder, steps):
    return [sample["row"] for step in steps for sample in traces_of(folder, step)[::4]]


def test_post_score_sets_the_rewards_that_are_trained_on(fit, tiny_model):
    gradients = Gradients()
    rescore = Rescore(lambda group, sample: torch.tensor(sample.completion.tokens[0]))
    result = fit(**ONE_STEP, callbacks={"rescore": rescore, "gradients": gradients})
    samples = traces_of(result.output_dir, 1)
    rewards = [sample["completion_tokens"][0] for sample in samples]
    expected = [{**s, "advantage": rewards[n] - fmean(rewards[n // 4 * 4 :][:4])} for n, s in enumerate(samples)]
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), expected), 1e-4)
    assert [sample["reward"] for sample in samples] == rewards and result.metrics["scores"] == fmean(rewards)
    assert [sum(sample["rewards"].values()) for sample in samples] == pytest.approx(rewards)


def test_active_sampling_replaces_the_groups_that_post_score_makes_equal(fit):
    rescore = Rescore(lambda group, sample: sample.score.reward if group.prompt.row < 4 else 0)
    folder = fit(**ONE_STEP, active_sampling=True, callbacks={"rescore": rescore}).output_dir
    assert [row for call in rescore.calls for row in call] == rows_in(folder, [1]) and len(rescore.calls) > 1
    assert len({sample["group"] for sample in traces_of(folder, 1) if sample["trained_tokens"]}) == 3


@pytest.mark.parametrize("reward", [float("nan"), "1", 1e39, [1, 2]])
def test_a_bad_reward_from_post_score_is_named(fit, reward):
    with pytest.raises(RunError, match=r"set a reward to .* in post_score"):
        fit(callbacks={"rescore": Rescore(lambda *_: reward)})


def test_edits_of_advantages_and_masks_are_trained_on_and_traced(fit, tiny_model):
    def edit(episode):
        episode.advantages *= torch.arange(len(episode.advantages))
        episode.loss_mask[2::3] = False

    gradients = Gradients()
    result = fit(**ONE_STEP, callbacks={"edit": editing("pre_step", edit), "gradients": gradients})
    samples = traces_of(result.output_dir, 1)
    model, total, count = load_reference(tiny_model()), 0, 0
    for sample in samples:
        centred = sample["reward"] - fmean(other["reward"] for other in samples if other["group"] == sample["group"])
        places = torch.arange(len(sample["completion_tokens"]))
        logprobs = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
        total -= (centred * places * logprobs)[places % 3 != 2].sum()
        count += int((places % 3 != 2).sum())
        if len(places) > 2:
            assert sample["advantages"] == pytest.approx((centred * places).tolist(), abs=1e-6)
            assert sample["loss_mask"] == (places % 3 != 2).tolist()
    (total / count).backward()
    assert_same_gradient(gradients[1], {name: value.grad for name, value in model.named_parameters()})
    assert result.metrics["batch/trained_tokens"] == count == sum(sample["trained_tokens"] for sample in samples)


def test_a_critics_advantages_can_be_edited(fit):
    plain, doubled = Gradients(), Gradients()
    settings = {**ONE_STEP, **PPO, "critic_warmup_steps": 0}
    fit(**settings, callbacks={"gradients": plain})
    fit(**settings, callbacks={"gradients": doubled, "edit": editing("pre_step", lambda e: e.advantages.mul_(2))})
    assert_same_gradient(doubled[1], {name: 2 * value for name, value in plain[1].items()})


@pytest.mark.parametrize(
    ("when", "edit", "advice"),
    [
        ("pre_step", lambda episode: setattr(episode.sample.score, "reward", 0), "post_score"),
        ("pre_optim_step", lambda episode: episode.advantages.zero_(), "pre_step"),
        ("post_train_batch", lambda episode: episode.loss_mask.zero_(), "pre_step"),
    ],
)
def test_a_late_edit_is_an_error_that_names_the_right_hook_and_leaves_no_trace(fit, tmp_path, when, edit, advice):
    with pytest.raises(RunError, match=f"callback mine changes .* in {when}, .* after {advice},"):
        fit(callbacks={"mine": editing(when, edit)}, output_dir=tmp_path / "run")
    mended, plain = fit(output_dir=tmp_path / "run"), fit()
    assert traces_of(mended.output_dir, 1) == traces_of(plain.output_dir, 1)
    assert same_weights(mended.model_dir, plain.model_dir)


def test_reading_late_is_no_edit(fit):
    look = editing("post_step", lambda episode: (episode.advantages.sum(), episode.loss_mask.sum()))
    result = fit(callbacks={"look": look, "edit": editing("pre_step", lambda e: e.advantages.mul_(2))})
    assert result.metrics["step"] == 3


def test_set_sampling_changes_the_sampler_and_the_loss_and_not_the_eval(fit, tiny_model, eval_data):
    gradients = Gradients()
    changes = {"temperature": 0.5, "top_p": 0.9, "response_length": 20}
    settings = {"dataset_mixer_eval_list": eval_data, "learning_rate": 0, "local_eval_every": 1}
    release = sampling(2, temperature=None)
    folder = fit(**settings, callbacks={"a": sampling(1, **changes), "b": release, "gradients": gradients}).output_dir
    for step, temperature in {1: 1, 2: 0.5, 3: 1}.items():
        samples = traces_of(folder, step)
        assert {sample["temperature"] for sample in samples} == {temperature}
        rule = {"vllm_top_p": 0.9} if step > 1 else {}
        expected = on_policy_gradient(load_reference(tiny_model()), samples, lambda _, rule=rule: rule)
        assert_same_gradient(gradients[step], expected)
        assert {sample["temperature"] for sample in samples} == {temperature}
    as_settings = fit(temperature=0.5, vllm_top_p=0.9, response_length=20, learning_rate=0).output_dir
    assert traces_of(folder, 2) == traces_of(as_settings, 2)
    rows = metrics_of(folder)
    assert [row["val/sequence_lengths_max"] for row in rows] == [12, 20, 20]
    assert max(row["sampler/logprob_diff_max"] for row in rows) < 1e-4
    assert len({row["eval/scores"] for row in rows}) == 1


def test_groups_of_different_temperatures_share_a_row(fit, tiny_model):
    class Cooling(RunCallback):
        """Keeps one group of the first round, and has the next round sampled colder."""

        def post_score(self, groups):
            if self.rl.data_loader.sampling.temperature == 1:
                self.rl.data_loader.set_sampling(temperature=0.7)
                for sample in groups[1].samples + groups[2].samples:
                    sample.score.reward = 0

    # With one prompt, the same token predicts at both temperatures.
    gradients = Gradients()
    callbacks = {"cooling": Cooling(), "only": weighing(dict.fromkeys(range(1, 10), 0)), "gradients": gradients}
    samples = traces_of(fit(**ONE_STEP, active_sampling=True, callbacks=callbacks).output_dir, 1)
    trained = [sample for sample in samples if sample["trained_tokens"]]
    assert {sample["temperature"] for sample in trained} == {1, 0.7} and {sample["row"] for sample in trained} == {0}
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), trained))


def test_samples_that_ran_ahead_are_trained_at_their_own_temperature(fit, tiny_model):
    gradients = Gradients()
    callbacks = {"cool": sampling(1, temperature=0.5), "gradients": gradients}
    with StandInVLLM(tiny_model()).serving() as url:
        settings = {"vllm_server_urls": [url], "async_steps": 1, "learning_rate": 0, "response_length": 4}
        folder = fit(**settings, max_off_policy_steps=1, callbacks=callbacks).output_dir
    for step, temperature in {1: 1, 2: 1, 3: 0.5}.items():
        expected = plain_gradient(load_reference(tiny_model()), traces_of(folder, step), temperature)
        assert_same_gradient(gradients[step], expected)
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(folder)) < 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (sampling(0, temperature=0), "temperature above 0"),
        (sampling(0, top_p=1.5), "top_p above 0"),
        (sampling(0, response_length=2.5), "whole response_length"),
        (sampling(0, response_length=500), "there is room for 48"),
        (sampling(0, temprature=1), "Did you mean temperature"),
        (weighing({10: 1}), "rows from 0 to 9"),
        (weighing({1: -1}), "row 1 has -1"),
        (Hook("pre_train", lambda trainer: trainer.train_module.set_beta(1)), "needs a reference"),
    ],
)
def test_bad_calls_are_refused(fit, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(callbacks={"call": call})


def test_prompts_come_in_proportion_to_their_weights(fit, tiny_model):
    gradients = Gradients()
    weights = {**dict.fromkeys(range(10), 0), 2: 1, 5: 2, 7: 4}
    settings = {"num_unique_prompts_rollout": 35, "num_training_steps": 2, "response_length": 3}
    callbacks = {"a": weighing(weights), "b": weighing({7: 0, 9: 4}, at=1), "gradients": gradients}
    folder = fit(**settings, callbacks=callbacks).output_dir
    assert Counter(rows_in(folder, [1])) == pytest.approx({2: 5, 5: 10, 7: 20}, abs=1)
    assert Counter(rows_in(folder, [2])) == pytest.approx({2: 5, 5: 10, 9: 20}, abs=1)
    samples = traces_of(folder, 1)
    assert len({tuple(sample["completion_tokens"]) for sample in samples}) > 100
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), samples))


@pytest.mark.parametrize("step", [0, 2])
def test_retiring_every_row_finishes_the_run(fit, step):
    result = fit(num_training_steps=5, callbacks={"retire": weighing(dict.fromkeys(range(10), 0), at=step)})
    assert result.metrics.get("step", 0) == step and result.model_dir


def stop_between_updates(trainer):
    trainer.halt.request(Stopped(signal.SIGTERM))


@pytest.mark.parametrize(
    "stop", [killed("pre_step", 3), {"stop": Hook("pre_step", stop_between_updates, at=3)}], ids=["kill", "mid-step"]
)
@pytest.mark.slow_after_first_case
def test_a_steered_run_resumes_exactly(fit, tiny_model, tmp_path, stop):
    def steering():
        return {
            "rescore": Rescore(lambda group, sample: (sample.score.reward + 1) ** 2 * (group.prompt.row != 5)),
            "edit": editing("pre_step", lambda episode: episode.loss_mask[3:].zero_()),
            "sampling": sampling(1, temperature=0.8, response_length=9),
            "weights": weighing({0: 0, 1: 0.3, 5: 2}, at=1),
            "beta": Hook("post_step", lambda trainer: trainer.train_module.set_beta(0.3), at=1),
        }

    settings = {"num_training_steps": 4, "checkpoint_state_freq": 1, "num_mini_batches": 2, "beta": 0.1}
    settings |= {"active_sampling": True, "filter_zero_std_samples": True, "teacher_name_or_path": tiny_model("qwen2")}
    first, second = steering(), steering()
    unbroken = fit(**settings, callbacks=first)
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "broken", callbacks={**steering(), **stop})
    assert (tmp_path / "broken" / "checkpoints" / "step2+1").exists() == ("stop" in stop)
    resumed = fit(**settings, output_dir=tmp_path / "broken", callbacks=second)
    assert same_weights(resumed.model_dir, unbroken.model_dir) and first["rescore"].calls == second["rescore"].calls
    assert [traces_of(resumed.output_dir, n) for n in (3, 4)] == [traces_of(unbroken.output_dir, n) for n in (3, 4)]
    assert without_times(metrics_of(resumed.output_dir)) == without_times(metrics_of(unbroken.output_dir))
    assert resumed.metrics["beta"] == pytest.approx(0.3)


def test_the_advantage_metrics_follow_edits_and_an_edit_under_a_wrong_name_is_an_error(fit):
    def triple(trainer):
        for episode in trainer.data_loader.batch["episodes"]:
            episode.advantages *= 3
        with pytest.raises(AttributeError):
            episode.advantage = 0.0

    run = fit(num_training_steps=1, callbacks={"mine": Hook("pre_step", triple)})
    assert run.metrics["val/advantages_max"] == pytest.approx(max(s["advantage"] for s in traces_of(run.output_dir, 1)))


def test_a_fractional_mask_and_reordered_samples_are_refused(fit):
    def weigh(trainer):
        episode = trainer.data_loader.batch["episodes"][0]
        episode.loss_mask = episode.loss_mask * 0.5

    class Sorting(RunCallback):
        def post_score(self, groups):
            for group in groups:
                group.samples.reverse()

    with pytest.raises(RunError, match="other than 0 and 1"):
        fit(callbacks={"mine": Hook("pre_step", weigh)})
    with pytest.raises(RunError, match="reordered"):
        fit(callbacks={"mine": Sorting()})
