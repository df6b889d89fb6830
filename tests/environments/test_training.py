"""Episodes in real runs, against transformers on one turn at a time."""

import json
import signal

import pytest
import torch

from open_rl import InputError, RunError, Stopped
from tests import talker, tiny, toy_kinds
from tests.critic_reference import PPO
from tests.stand_in_vllm import StandInVLLM
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    killed,
    load_reference,
    metrics_of,
    rows_of,
    rows_while_sampling,
    same_weights,
    traces_of,
    without_times,
)
from tests.talker import AGENTS, COMMON, KINDS, TOOLS, count_forks, gradient_by_turn, logprobs_by_turn, turns_of


@pytest.fixture
def train(fit, talker_model):
    return lambda kind, **settings: fit(**{"model_name_or_path": talker_model, **COMMON, **KINDS[kind], **settings})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("tools", {}),
        ("inline", {"pack_length": 60}),
        ("rewritten", {"pack_length": 60}),
        ("rewritten", {"loss_denominator": "sequence", "pool_size": 5, "kv_cache_gib": 1e-4}),
    ],
)
def test_every_turns_logprobs_and_the_gradient_match_transformers(train, talker_model, kind, settings):
    gradients = Gradients()
    result = train(kind, **settings, callbacks={"gradients": gradients})
    samples = traces_of(result.output_dir, 1)
    expected = gradient_by_turn(load_reference(talker_model), samples, "loss_denominator" in settings)
    assert_same_gradient(gradients[1], expected)
    assert any(map(count_forks, samples)) == (kind == "rewritten")
    assert result.metrics["sampler/logprob_diff_max"] < 1e-4
    assert result.metrics["val/turns"] == pytest.approx(sum(len(s["turns"]) for s in samples) / len(samples))
    assert result.metrics["batch/trained_tokens"] == sum(sample["trained_tokens"] for sample in samples)


def test_sliding_windows_reach_back_into_kept_turns(train, tmp_path):
    folder = talker.save_talker(tmp_path / "model", "qwen2")
    samples = traces_of(train("rewritten", model_name_or_path=folder).output_dir, 1)
    assert sum(len(logprobs_by_turn(load_reference(folder), sample)) for sample in samples) > 50


def test_the_engine_computes_each_token_of_an_episode_once(train, monkeypatch):
    passes = rows_while_sampling(monkeypatch)
    samples = traces_of(train("tools").output_dir, 1)
    firsts = {tuple(s["prompt_tokens"][:end]) for s in samples for end in range(1, len(s["prompt_tokens"]))}
    lasts = [(sample["prompt_tokens"], turns_of(sample)[-1]) for sample in samples]
    own = sum(len(turn["prompt_tokens"] + turn["completion_tokens"]) - len(first) for first, turn in lasts)
    assert 0.8 * own < sum(rows for _, rows in passes) - len(firsts) <= own


def test_gspos_ratio_is_the_whole_episodes_though_it_forks_and_rows_are_short(train, talker_model):
    def disturb(trainer):
        """The weights move after the sampling, so that the ratio is not 1."""
        trainer.train_module.model.lm_head.norm.weight.data *= 0.9

    gradients = Gradients()
    settings = {"loss_fn": "gspo", "use_vllm_logprobs": True, "clip_lower": 1, "clip_higher": 9, "pack_length": 30}
    result = train("rewritten", **settings, callbacks={"move": Hook("pre_step", disturb), "gradients": gradients})
    model = load_reference(talker_model)
    model.model.norm.weight.data *= 0.9
    samples = [sample for sample in traces_of(result.output_dir, 1) if sample["trained_tokens"]]
    losses = []
    for sample in samples:
        turns = [talker.plain_logprobs(model, t["prompt_tokens"], t["completion_tokens"]) for t in turns_of(sample)]
        ratio = (torch.cat(turns) - torch.tensor(sample["logprobs"])).mean().exp()
        losses.append((-sample["advantage"] * ratio).expand(len(sample["logprobs"])))
    torch.cat(losses).mean().backward()
    assert any(map(count_forks, samples))
    assert_same_gradient(gradients[1], {name: value.grad for name, value in model.named_parameters()})


def test_gae_runs_through_the_episode_with_each_turns_reward_at_its_end(train):
    settings = {**PPO, "gamma": 0.9, "gae_lambda": 1.0, "whiten_advantages": False}
    for sample in traces_of(train("rewritten", **settings).output_dir, 1):
        rewards = [each for turn in sample["turns"] for each in [*[0] * (len(turn["logprobs"]) - 1), turn["reward"]]]
        # A new critic's values are all 0.
        expected = [sum(0.9**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))]
        assert sample.get("advantages", [sample["advantage"]] * len(rewards)) == pytest.approx(expected, abs=1e-6)
        assert sum(rewards) == pytest.approx(sample["reward"])


@pytest.mark.parametrize("settings", [{"advantage_estimator": "rloo"}, {"advantage_estimator": "reinforce_pp"}])
def test_other_estimators_give_an_episode_one_advantage_whatever_its_turns(train, settings):
    samples = traces_of(train("rewritten", **settings, filter_zero_std_samples=False).output_dir, 1)
    rewards = torch.tensor([sample["reward"] for sample in samples], dtype=torch.float64)
    expected = (rewards.view(3, 4) - (rewards.view(3, 4).sum(1, keepdim=True) - rewards.view(3, 4)) / 3).flatten()
    if settings["advantage_estimator"] == "reinforce_pp":
        by_token = rewards.repeat_interleave(torch.tensor([len(sample["logprobs"]) for sample in samples]))
        expected = (rewards - by_token.mean()) / by_token.std(correction=0)
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected.tolist(), abs=1e-5)


def test_random_resets_give_each_group_its_own_task_and_leave_the_row_alone(train):
    samples = traces_of(
        train("rewritten", num_unique_prompts_rollout=12, num_samples_per_prompt_rollout=2).output_dir, 1
    )
    openings = [sample["opening"] for sample in samples]
    assert openings[::2] == openings[1::2] and len(set(openings)) > 10
    assert all(s["prompt"].count("Riddle") == 1 and f"?{s['opening']}<|im_end|>" in s["prompt"] for s in samples)


def stop_between_updates(trainer):
    trainer.halt.request(Stopped(signal.SIGTERM))


@pytest.mark.parametrize(
    ("kind", "stop"),
    [("tools", killed("pre_step", 3)), ("rewritten", {"stop": Hook("pre_step", stop_between_updates, 3)})],
)
@pytest.mark.slow_after_first_case
def test_tools_of_random_delay_repeat_and_resume_bit_for_bit(train, eval_data, tmp_path, kind, stop):
    settings = {"num_training_steps": 4, "checkpoint_state_freq": 1, "num_mini_batches": 2, "pool_size": 7}
    settings |= {"dataset_mixer_eval_list": eval_data, "local_eval_every": 2, "learning_rate": 1e-3}
    unbroken = train(kind, **settings).output_dir
    with pytest.raises(Stopped):
        train(kind, **settings, output_dir=tmp_path / "broken", callbacks=stop)
    resumed = train(kind, **settings, output_dir=tmp_path / "broken").output_dir
    assert same_weights(resumed / "hf", unbroken / "hf")
    assert without_times(metrics_of(resumed)) == without_times(metrics_of(unbroken))
    for name in ("traces/step1.jsonl", "traces/step3.jsonl", "traces/step4.jsonl", "evals/step4.jsonl"):
        assert (resumed / name).read_bytes() == (unbroken / name).read_bytes()
    assert metrics_of(resumed)[-1]["eval/turns"] > 1 and metrics_of(resumed)[-1]["time/tools"] > 0


def test_episodes_run_ahead_of_training_on_a_server(train, talker_model):
    gradients = Gradients()
    with StandInVLLM(talker_model).serving() as url:
        settings = {"vllm_server_urls": [url], "async_steps": 1, "num_training_steps": 2, "learning_rate": 0}
        result = train("rewritten", **settings, max_off_policy_steps=1, callbacks={"gradients": gradients})
    assert_same_gradient(gradients[2], gradient_by_turn(load_reference(talker_model), traces_of(result.output_dir, 2)))
    assert result.metrics["num_steps_off_policy"] == 1


def test_an_environments_opening_gets_the_room_that_a_running_server_has_to_spare(train, talker_model):
    class Wordy:
        def reset(self, **row):
            return "x" * 60

        def step(self, text):
            return "y" * 30, len(text), False

    server = StandInVLLM(talker_model)
    server.context = 150
    with server.serving() as url:
        settings = {"environment_factory": Wordy, "response_length": 100, "max_steps": 9}
        result = train("rewritten", vllm_server_urls=[url], **settings)
    turns = [turn for sample in traces_of(result.output_dir, 1) for turn in turns_of(sample)]
    assert 100 < max(len(turn["prompt_tokens"] + turn["completion_tokens"]) for turn in turns) <= 150


def test_an_agent_on_the_openai_client_is_trained_on_exactly_what_was_sampled(fit, talker_model):
    gradients = Gradients()
    settings = {"model_name_or_path": talker_model, "agent_fn": f"{AGENTS}:run", "reward_fn": []}
    settings |= {"response_length": 200, "num_training_steps": 1, "num_unique_prompts_rollout": 4}
    result = fit(**settings, callbacks={"gradients": gradients})
    samples = traces_of(result.output_dir, 1)
    assert_same_gradient(gradients[1], gradient_by_turn(load_reference(talker_model), samples), 1e-4)
    assert not any(map(count_forks, samples)) and '"name": "dawdle"' in samples[0]["prompt"]
    for sample in samples:
        assert sample["reward"] == pytest.approx(len(sample["logprobs"]) + len(sample["turns"]) / 10)
    turns = [len(sample["turns"]) for sample in samples]
    assert result.metrics["objective/environment_requests"] == pytest.approx(sum(turns) / len(turns))
    solved = [len(sample["logprobs"]) for sample in samples if len(sample["turns"]) > 1]
    assert result.metrics["val/sequence_lengths_solved"] == pytest.approx(sum(solved) / len(solved))
    streamed = {int(sample["ground_truth"]) % 2 for sample in samples if len(sample["turns"]) > 1}
    assert streamed == {0, 1}
    assert traces_of(fit(**settings).output_dir, 1) == samples


@pytest.mark.parametrize("kind", [f"{toy_kinds.__file__}:Nagging", toy_kinds.Forking()], ids=["messages", "tokens"])
def test_a_users_own_kind_is_trained_on_exactly_what_was_sampled(fit, talker_model, kind):
    gradients = Gradients()
    settings = {"model_name_or_path": talker_model, **COMMON, "environment_kind": kind, "reward_fn": []}
    samples = traces_of(fit(**settings, callbacks={"gradients": gradients}).output_dir, 1)
    assert_same_gradient(gradients[1], gradient_by_turn(load_reference(talker_model), samples))


def test_eval_and_check_try_an_environment_without_training(cli, talker_model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"seed": 1}, {"seed": 2}])
    flags = [
        "--model_name_or_path",
        talker_model,
        "--environment_factory",
        f"{TOOLS}:Riddle",
        "--per_turn_max_tokens",
        3,
    ]
    status, output, errors = cli("eval", *flags, "--dataset_mixer_eval_list", rows, "--samples", tmp_path / "out.jsonl")
    samples = rows_of(tmp_path / "out.jsonl")
    assert status == 0, errors
    assert json.loads(output)["eval/scores"] == sum(turn["reward"] for s in samples for turn in s["turns"]) / 2
    assert "an environment without tools" in cli("check", *flags, "--dataset_mixer_list", rows)[1]


def test_an_environment_that_always_fails_stops_the_run_with_its_error(train, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "count"}])
    with pytest.raises(RunError, match=r"12 of 12 samples \(12 episode_exception\).*KeyError: 'target'"):
        train("rewritten", environment_factory=f"{TOOLS}:ScoredIncrement", dataset_mixer_list=data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 100}, "length of a run is num_training_steps"),
        ({"tool_timeout": 1}, "no effect without tools"),
        ({"tools": "calculater"}, "Did you mean calculator"),
        ({"tools": f"{TOOLS}:multiply", "tool_parser_type": "legacy"}, "multiply needs 2"),
        ({"tools": f"{TOOLS}:missing"}, "defines no missing"),
        ({"tools": ["calculator"] * 2}, "Two tools are called calculator"),
        ({"tools": "calculator", "tool_configs": '{"digits": 3}'}, "tool_configs does not fit"),
        ({"tools": "generic_mcp", "tool_configs": '{"server": "x"}'}, "Did you mean server_url"),
        ({"environment_factory": "builtins:dict"}, "has no reset"),
        ({"environment_factory": f"{TOOLS}:SEVERAL"}, "10 rows choose none"),
        ({"agent_fn": f"{TOOLS}:multiply"}, "three arguments"),
    ],
)
def test_mistakes_are_refused_at_the_start(fit, settings, message):
    with pytest.raises(InputError, match=message):
        fit(**settings)
