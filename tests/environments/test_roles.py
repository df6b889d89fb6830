"""Several roles in one episode: what each is shown, and real runs against a literal formula."""

import signal
from statistics import fmean

import pytest
import torch

from open_rl import RunError, Stopped
from open_rl.cli.train import summary
from open_rl.environments.history import History
from open_rl.types import Interaction
from tests import tiny, toy_roles
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    load_reference,
    metrics_of,
    rows_of,
    same_weights,
    traces_of,
    without_times,
)
from tests.talker import logprobs_by_turn

DRAW = {"roles": {"x": 0, "y": 0}}


def play(own, *turns, openings=None, result=DRAW, order="xyxy", **columns):
    return own.play(*turns, openings=openings or {"x": "Play.", "y": "Play."}, order=order, result=result, **columns)


def test_each_role_goes_on_from_its_own_tokens_although_both_are_told_and_say_the_same(stage):
    own = stage(environment_kind=toy_roles.Scripted)
    sample = play(own, "ab", " ab ", "ab", "ab", "b", "b", order="xyxyxy")
    assert sample.turn_roles == [*"xyxyxy"]
    assert all(later.extends(earlier) for earlier, later in zip(sample.turns, sample.turns[2:], strict=False))
    # No message is recorded twice, although each request holds a role's whole conversation.
    assert [message["role"] for message in sample.interaction.messages].count("assistant") == 6


def test_a_role_never_gets_the_thinking_of_another_that_gave_the_same_answer(stage):
    history = History(stage(environment_kind=toy_roles.Scripted).plan.chat)
    question, answer = {"role": "user", "content": "Play."}, {"role": "assistant", "content": "Rock."}
    record = Interaction()
    for role in "xy":
        sampled = {"role": "assistant", "content": f"<think>The plan of {role}.</think>Rock."}
        history.add_turn([question], history.as_sampled([question], role), answer, sampled, record)
    assert "plan of x" in history.as_sampled([question, answer, question], "x")[1]["content"]
    assert "plan of x" in history.as_sampled([answer, question], "x")[0]["content"]
    assert "plan of y" in history.as_sampled([question, answer, question], "y")[1]["content"]


def test_roles_that_share_a_conversation_do_not_fork_it(stage):
    sample = play(stage(environment_kind=toy_roles.Scripted), "ab", "ab", "b", "ab", is_shared=True)
    assert all(later.extends(earlier) for earlier, later in zip(sample.turns, sample.turns[1:], strict=False))
    assert sample.text == "\nThey said: ab\n".join(["ab", "ab", "b", "ab"])


def test_a_role_with_a_longer_prompt_has_as_much_room_as_the_first(stage):
    own = stage(environment_kind=toy_roles.Scripted, response_length=20)
    sample = play(own, "a", "b", openings={"x": "Play.", "y": "Play." * 20}, order="xy")
    assert len(sample.turns) == 2 and sample.finish_reason == "stop"


def test_a_turn_of_a_role_that_gets_no_reward_ends_the_run(stage):
    with pytest.raises(RunError, match="rewards for the roles x, Y, but y also took a turn"):
        play(stage(environment_kind=toy_roles.Scripted), *"abab", result={"roles": {"x": 1, "Y": -1}})


@pytest.mark.parametrize(
    ("result", "detail"),
    [
        ({"x": 1, "y": -1}, "needs either score, or roles"),
        ({**DRAW, "score": 1}, "needs either score, or roles"),
        ({"roles": [1, -1]}, "must map each role's name"),
        ({"roles": {0: 1, 1: -1}}, "must map each role's name"),
        ({"roles": {"x": float("nan"), "y": 0}}, "finite number"),
    ],
)
def test_a_result_of_another_shape_is_explained(stage, result, detail):
    assert detail in play(stage(environment_kind=toy_roles.Scripted), *"abab", result=result).interaction.detail


@pytest.fixture
def train(fit, talker_model):
    common = {"model_name_or_path": talker_model, "reward_fn": [], "response_length": 200, "per_turn_max_tokens": 5}
    return lambda **settings: fit(**{**common, "num_training_steps": 1, **settings})


def literal_gradient(model, samples, roles):
    """For each of these roles: minus (its reward - its mean in the group) x its log-probs, over all trained tokens."""
    loss = 0
    trained_tokens = 0
    for sample in samples:
        group = [other["roles"] for other in samples if other["group"] == sample["group"]]
        if all(rewards == group[0] for rewards in group):
            continue
        by_turn = logprobs_by_turn(model, sample).split([len(turn["completion_tokens"]) for turn in sample["turns"]])
        for turn, logprobs in zip(sample["turns"], by_turn, strict=True):
            role = turn["role"]
            trained_tokens += len(logprobs) * (role != "judge")
            if role in roles:
                loss -= (sample["roles"][role] - fmean(rewards[role] for rewards in group)) * logprobs.sum()
    model.zero_grad()
    (loss / trained_tokens).backward()
    return {name: value.grad for name, value in model.named_parameters()}


def test_an_agents_gradient_is_that_of_each_roles_own_baseline(train, talker_model):
    gradients = Gradients()
    result = train(agent_fn=toy_roles.debate, pool_size=2, callbacks={"gradients": gradients})
    samples = traces_of(result.output_dir, 1)
    assert len(samples) == 12 and [turn["role"] for turn in samples[0]["turns"]] == ["odd", "even", "odd"]
    assert_same_gradient(gradients[1], literal_gradient(load_reference(talker_model), samples, {"odd", "even"}))


@pytest.mark.parametrize("role", ["odd", "even"])
def test_each_roles_own_gradient_matches_the_formula(train, talker_model, role):
    def silence_the_others(trainer):
        for episode in trainer.data_loader.batch["episodes"]:
            episode.advantages *= torch.from_numpy(episode.sample.tokens_of(role))

    gradients = Gradients()
    callbacks = {"gradients": gradients, "silence": Hook("pre_step", silence_the_others)}
    samples = traces_of(train(environment_kind=toy_roles.Debate, callbacks=callbacks).output_dir, 1)
    assert_same_gradient(gradients[1], literal_gradient(load_reference(talker_model), samples, {role}))


def test_traces_metrics_evals_and_the_report_go_by_role(whole_fit, talker_model, eval_data):
    settings = {"environment_kind": toy_roles.Debate, "reward_fn": [], "per_turn_max_tokens": 5, "response_length": 200}
    result = whole_fit(
        **settings, model_name_or_path=talker_model, num_training_steps=1, dataset_mixer_eval_list=eval_data
    )
    samples = traces_of(result.output_dir, 1)
    for sample in samples:
        group = [other["roles"] for other in samples if other["group"] == sample["group"]]
        roles = [turn["role"] for turn in sample["turns"] for _ in turn["completion_tokens"]]
        baselines = {role: fmean(rewards[role] for rewards in group) for role in ("odd", "even")}
        expected = [0 if role == "judge" else sample["roles"][role] - baselines[role] for role in roles]
        assert sample["advantages"] == pytest.approx(expected) and sample["reward"] == 0
        assert sample["loss_mask"] == [role != "judge" for role in roles]
        seats = [message["seat"] for message in sample["conversation"] if message["role"] == "assistant"]
        assert seats == [turn["role"] for turn in sample["turns"]]

    metrics = result.metrics
    assert metrics["roles/odd/scores"] == pytest.approx(fmean(sample["roles"]["odd"] for sample in samples))
    assert metrics["roles/odd/turns"] == 2 and "roles/judge/scores" not in metrics
    assert metrics["objective/environment_moves"] == metrics["val/turns"]
    evals = rows_of(result.output_dir / "evals" / "step1.jsonl")
    assert metrics["eval/roles/even/scores"] == pytest.approx(fmean(row["roles"]["even"] for row in evals))
    assert metrics["eval/roles/even/scores_stderr"] > 0
    logged = (result.output_dir / "train.log").read_text()
    assert "Every reward is zero" not in logged and f"odd {metrics['roles/odd/scores']:.3f}" in logged
    said = summary(result, has_verifiers=True)
    assert f"role even: {metrics['eval/roles/even/scores']:.3f}" in said and "accuracy" not in said
    page = (result.output_dir / "report.html").read_text()
    assert "Reward of the role odd" in page and "assistant (judge)" in page


@pytest.mark.slow
def test_a_step_that_is_stopped_between_updates_resumes_bit_for_bit(train, tmp_path):
    settings = {"environment_kind": toy_roles.Debate, "num_training_steps": 2, "num_mini_batches": 2}
    unbroken = train(**settings).output_dir
    stop = Hook("pre_step", lambda trainer: trainer.halt.request(Stopped(signal.SIGTERM)), at=1)
    with pytest.raises(Stopped):
        train(**settings, output_dir=tmp_path / "broken", callbacks={"stop": stop})
    assert list((tmp_path / "broken").rglob("unfinished_step.pt"))
    resumed = train(**settings, output_dir=tmp_path / "broken").output_dir
    assert same_weights(resumed / "hf", unbroken / "hf")
    assert without_times(metrics_of(resumed)) == without_times(metrics_of(unbroken))
    assert traces_of(resumed, 1) == traces_of(unbroken, 1)


@pytest.mark.slow
def test_self_play_learns_to_beat_a_random_player(fit, tmp_path):
    def games(opponent):
        rows = [{"stones": stones, "opponent": opponent} for stones in (4, 5, 7, 8)]
        return tiny.write_rows(tmp_path / f"{opponent}.jsonl", rows)

    result = fit(
        environment_kind=toy_roles.Nim,
        dataset_mixer_list=games("itself"),
        dataset_mixer_eval_list=games("random"),
        reward_fn=[],
        num_training_steps=20,
        num_unique_prompts_rollout=4,
        num_samples_per_prompt_rollout=16,
        learning_rate=1e-2,
        eval_on_step_0=True,
        eval_pass_at_k=50,
        save_traces=False,
    )
    scores = [row["eval/roles/model/scores"] for row in metrics_of(result.output_dir) if "eval/scores" in row]
    assert abs(scores[0]) < 0.25 and scores[-1] > 0.6
