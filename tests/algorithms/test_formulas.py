"""What TRL lacks, against slow and literal versions of the formulas."""

import contextlib
import math
import statistics
from types import SimpleNamespace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from open_rl import InputError, RunError
from open_rl.algorithms.advantages import gae, group_advantages, leave_one_out
from open_rl.algorithms.averaging import Averaging
from open_rl.algorithms.policy_gradient import PolicyGradient
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.learner.learner import Learner
from open_rl.types import Datum
from tests.support import (
    REWARDS,
    Gradients,
    Hook,
    assert_same_gradient,
    both_models,
    gradients_of,
    load_reference,
    metrics_of,
    plain_gradient,
    plain_logprobs,
    same_weights,
    text_gradients,
    traces_of,
    weights_of,
)

seeded = settings(deadline=None, derandomize=True, database=None, max_examples=60, phases=[Phase.generate])
rewards = st.lists(st.floats(-100, 100) | st.none(), min_size=1, max_size=9)
pieces = st.lists(st.integers(0, 3), min_size=1, max_size=6)
RECIPES = ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "ppo", "dppo", "maxrl", "gdpo", "muon"]
RECIPES += ["score_centering", "off_policy_mask"]
RHO = [
    {},
    {"use_rho_correction": False},
    {"use_vllm_logprobs": True},
    {"rho_clamp_lower_bound": 0.8, "rho_clamp_upper_bound": 1.2},
    {"rho_clamp_upper_bound": 0, "rho_mask_lower_bound": 0.7, "rho_mask_upper_bound": 1.5},
    {"rho_clamp_upper_bound": 1.05, "rho_mask_lower_bound": 0.9, "rho_mask_sequence_level": True},
]


def as_tensor(values):
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)


@seeded
@given(rewards)
def test_centred_advantages_sum_to_zero_and_rloo_leaves_each_out(values):
    assert abs(group_advantages(as_tensor(values), "centered").sum()) < 1e-10
    for index, found in enumerate(leave_one_out(as_tensor(values)).tolist()):
        others = [value for n, value in enumerate(values) if n != index and value is not None]
        assert found == pytest.approx(
            values[index] - statistics.mean(others) if others and values[index] is not None else 0, abs=1e-9
        )


@seeded
@given(st.floats(-1e6, 1e6), st.integers(1, 33))
def test_equal_rewards_give_exactly_zero(value, count):
    equal = as_tensor([value] * count + [None])
    assert not any(
        found.any()
        for found in (group_advantages(equal, "centered"), group_advantages(equal, "standard"), leave_one_out(equal))
    )


@seeded
@given(st.lists(st.floats(-2, 2, width=32), min_size=1, max_size=8), st.floats(-2, 2), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors(values, reward, gamma, lam):
    errors = [(gamma * values[t + 1] if t + 1 < len(values) else reward) - values[t] for t in range(len(values))]
    expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(values))]
    assert gae(torch.tensor(values), [0] * (len(values) - 1) + [reward], gamma, lam).tolist() == pytest.approx(
        expected, abs=1e-5
    )


def literal_loss(model, episodes, options):
    """One token at a time."""
    total, tokens = 0, sum(int(episode.loss_mask.sum()) for episode in episodes)
    for episode in episodes:
        logprobs = plain_logprobs(model, episode.prompt, episode.completion)
        kept = [t for t in range(len(logprobs)) if episode.loss_mask[t]]
        old = episode.sampler_logprobs if options.use_vllm_logprobs else episode.old_logprobs
        log_rho = episode.old_logprobs - episode.sampler_logprobs
        for t in kept:
            advantage, ratio = episode.advantages[t], torch.exp(logprobs[t] - old[t])
            r = torch.exp(sum(logprobs[u] - old[u] for u in kept) / len(kept)) if options.loss_fn == "gspo" else ratio
            if options.loss_fn == "cispo":
                loss = -advantage * min(r.item(), 1.272) * logprobs[t]
            elif options.loss_fn == "sapo":
                tau = 1.0 if advantage > 0 else 1.05
                loss = -advantage * 4 / tau / (1 + torch.exp(-tau * (r - 1)))
            else:
                loss = max(-advantage * r, -advantage * r.clamp(0.8, 1.272))
            if not options.use_vllm_logprobs and options.use_rho_correction is not False:
                rho = math.exp(
                    statistics.mean(log_rho[kept].tolist()) if options.rho_mask_sequence_level else log_rho[t]
                )
                is_dropped = rho < options.rho_mask_lower_bound or 0 < options.rho_mask_upper_bound < rho
                loss = loss * (
                    0
                    if is_dropped
                    else min(max(rho, options.rho_clamp_lower_bound), options.rho_clamp_upper_bound or rho)
                )
            d = logprobs[t] - episode.reference_logprobs[t]
            loss = loss + options.beta * [d, d * d / 2, torch.exp(-d) - 1 + d, ratio * d][options.kl_estimator]
            total = (
                total
                + loss / {"token": tokens, "sequence": len(kept) * len(episodes), "9": 9}[options.loss_denominator]
            )
    return total


@pytest.mark.parametrize("rho", RHO, ids=str)
@settings(seeded, max_examples=20)
@given(
    pairs=st.lists(st.tuples(pieces, pieces), min_size=1, max_size=6),
    pack_length=st.integers(1, 40),
    loss_fn=st.sampled_from(["dapo", "cispo", "gspo", "sapo"]),
    denominator=st.sampled_from(["token", "sequence", "9"]),
    estimator=st.integers(0, 3),
)
def test_every_loss_is_its_formula_however_the_batch_is_split(
    tiny_model, rho, pairs, pack_length, loss_fn, denominator, estimator
):
    model, reference = both_models(tiny_model())
    torch.manual_seed(pack_length)
    episodes, data = [], []
    for prompt, completion in pairs:
        near = [
            plain_logprobs(reference, prompt, completion).detach() + 0.4 * torch.randn(len(completion))
            for _ in range(3)
        ]
        mask = (torch.rand(len(completion)) < 0.8).index_fill(0, torch.tensor(0), True)
        inputs = dict(zip(("sampler_logprobs", "old_logprobs", "reference_logprobs"), near, strict=True))
        inputs["advantages"] = torch.randn(1).expand(len(completion))
        arrays = {name: values.numpy() for name, values in inputs.items()}
        data.append(Datum.of(prompt, completion, len(episodes)).with_inputs(**arrays, mask=mask.numpy()))
        episodes.append(SimpleNamespace(prompt=prompt, completion=completion, loss_mask=mask, **inputs))
    options = AlgorithmSettings(loss_fn=loss_fn, loss_denominator=denominator, beta=0.3, kl_estimator=estimator, **rho)
    model.zero_grad()
    reference.zero_grad()
    objective = PolicyGradient(options, Averaging(options, denominator))
    metrics = Learner(model, pack_length).forward_backward(objective.weigh(data, data), objective).metrics
    expected = literal_loss(reference, episodes, options)
    expected.backward()
    assert metrics["loss/total_avg"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(
        gradients_of(model), {name: value.grad for name, value in reference.named_parameters()}, atol=2e-5, rtol=1e-4
    )


def test_reinforce_pp_whitens_over_the_batchs_tokens_and_needs_no_group(fit):
    shape = {"num_samples_per_prompt_rollout": 1, "num_unique_prompts_rollout": 9, "stop_strings": list("123")}
    samples = traces_of(fit(advantage_estimator="reinforce_pp", num_training_steps=1, **shape).output_dir, 1)
    by_token = [sample["reward"] for sample in samples for _ in sample["completion_tokens"]]
    expected = [(sample["reward"] - statistics.mean(by_token)) / statistics.pstdev(by_token) for sample in samples]
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected, abs=1e-6)


def test_the_entropy_metric_is_the_policys(fit, tiny_model):
    result = fit(record_entropy=True, temperature=0.5, num_training_steps=1)
    model = load_reference(tiny_model())
    entropies = []
    for sample in traces_of(result.output_dir, 1):
        logits = model(torch.tensor([sample["prompt_tokens"] + sample["completion_tokens"]])).logits[0]
        entropies += (
            torch.distributions.Categorical(logits=logits[len(sample["prompt_tokens"]) - 1 : -1] / 0.5)
            .entropy()
            .tolist()
        )
    assert result.metrics["policy/entropy_avg"] == pytest.approx(statistics.mean(entropies), abs=1e-4)


def test_mini_batches_and_epochs_take_their_updates_at_the_steps_rate(fit, tiny_model):
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "linear", "num_training_steps": 2, "max_grad_norm": None}
    result = fit(**settings, num_mini_batches=3, num_epochs=2, clip_lower=1, clip_higher=99)
    model = load_reference(tiny_model())
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step, rate in {1: 1e-3, 2: 0.5e-3}.items():
        optimizer.param_groups[0]["lr"], samples = rate, traces_of(result.output_dir, step)
        for part in [samples[:4], samples[4:8], samples[8:]] * 2:
            optimizer.zero_grad()
            ratios = [
                (plain_logprobs(model, s["prompt_tokens"], s["completion_tokens"]) - torch.tensor(s["logprobs"])).exp()
                for s in part
            ]
            (
                -sum(s["advantage"] * ratio.sum() for s, ratio in zip(part, ratios, strict=True))
                / sum(map(len, ratios))
            ).backward()
            optimizer.step()
    assert [(row["step"], row["lr"]) for row in metrics_of(result.output_dir)] == [(1, 1e-3), (2, 0.5e-3)]
    for name, value in weights_of(result.model_dir).items():
        torch.testing.assert_close(value, model.state_dict()[name], atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["policy, for a gradient"]),
        ({"num_epochs": 2}, ["policy", "policy, for a gradient", "policy, for a gradient"]),
        ({"beta": 0.1}, ["another", "policy, for a gradient"]),
    ],
)
def test_a_step_takes_only_the_passes_that_it_needs_and_beta_0_loads_no_reference(fit, settings, expected):
    def watch(trainer):
        def note(module, _):
            if isinstance(module, type(policy)):
                purpose = ", for a gradient" if torch.is_grad_enabled() else ""
                passes.append(("policy" if module is policy else "another") + purpose)

        policy = trainer.train_module.model
        assert (trainer.train_module.reference is not None) == ("beta" in settings)
        watching.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(note))

    passes = []
    with contextlib.ExitStack() as watching:  # It begins once the step is sampled, and all of the step fits one row.
        fit(**settings, num_training_steps=1, pack_length=999, callbacks={"watch": Hook("pre_step", watch)})
    assert passes == expected


@pytest.mark.parametrize("every", [None, 2])
def test_the_reference_starts_as_the_policy_moves_by_alpha_and_survives_a_resume(fit, tiny_model, tmp_path, every):
    moving = {"ref_policy_update_freq": every, "alpha": 0.25} if every else {}
    settings = {"beta": 0.5, "temperature": 0.5, "save_freq": 1, "filter_zero_std_samples": False, **moving}
    folder = fit(**settings).output_dir
    reference, policy = load_reference(tiny_model()), load_reference(folder / "hf_steps" / "step2")
    for held, trained in zip(reference.parameters(), policy.parameters(), strict=True):
        held.data += (0.25 if every else 0) * (trained.data - held.data)
    tokens = [(sample["prompt_tokens"], sample["completion_tokens"], 0.5) for sample in traces_of(folder, 3)]
    d = torch.cat([plain_logprobs(policy, *each) - plain_logprobs(reference, *each) for each in tokens])
    rows = metrics_of(folder)
    assert rows[0]["loss/kl_avg"] == 0 and rows[2]["loss/kl_avg"] == pytest.approx(
        0.5 * (torch.exp(-d) - 1 + d).mean().item(), rel=1e-3
    )
    fit(**settings, num_training_steps=2, output_dir=tmp_path / "resumed")
    assert same_weights(fit(**settings, output_dir=tmp_path / "resumed").model_dir, folder / "hf")


def test_a_reference_without_beta_shows_the_kl_and_changes_nothing(fit):
    watched, plain = fit(load_ref_policy=True), fit()
    assert watched.metrics["objective/kl_avg"] > 0 == plain.metrics["objective/kl_avg"]
    assert same_weights(watched.model_dir, plain.model_dir)


def test_a_users_own_loss(fit, tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def doubled(logprobs, advantages):\n    return -2 * advantages * logprobs\n"
        "def averaged(logprobs):\n    return logprobs.mean()\n"
        "def misnamed(logps):\n    pass\n"
    )
    gradients = Gradients()
    samples = traces_of(
        fit(loss_fn=f"{tmp_path}/mine.py:doubled", num_training_steps=1, callbacks={"g": gradients}).output_dir, 1
    )
    assert_same_gradient(
        gradients[1], {name: 2 * value for name, value in plain_gradient(load_reference(tiny_model()), samples).items()}
    )
    with pytest.raises(RunError, match="one loss for each token"):
        fit(loss_fn=f"{tmp_path}/mine.py:averaged")
    with pytest.raises(InputError, match="takes logps"):
        fit(loss_fn=f"{tmp_path}/mine.py:misnamed")


def test_solved_prompts_are_not_sampled_again_also_after_a_resume(fit, tmp_path):
    def solves_even(completions, ground_truth):
        return [float(int(ground_truth[0]) % 2 == 0 or number == 0) for number in range(len(completions))]

    settings = {
        "reward_fn": solves_even,
        "no_resampling_pass_rate": 0.9,
        "num_unique_prompts_rollout": 10,
        "output_dir": tmp_path / "run",
    }
    fit(**settings, num_training_steps=1)
    assert {sample["row"] for sample in traces_of(fit(**settings).output_dir, 2)} == {7, 8, 9}
    assert fit(**{**settings, "no_resampling_pass_rate": 0.25, "output_dir": tmp_path / "all"}).metrics["step"] == 1


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_after_first_case
def test_every_recipe_learns_a_toy_task(fit, tiny_model, recipe):
    batch = {"num_unique_prompts_rollout": 16, "num_samples_per_prompt_rollout": 1} if recipe == "ppo" else {}
    toy = {"model_name_or_path": tiny_model("olmo2"), "reward_fn": f"{REWARDS}:digits", "dataset_mixer_eval_list": []}
    rows = metrics_of(
        fit(recipe, **toy, **batch, response_length=8, num_training_steps=20, save_traces=False).output_dir
    )
    learned = [statistics.mean(row["objective/digits_reward"] for row in part) for part in (rows[:2], rows[-2:])]
    assert learned[1] > learned[0] + 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_fn": "ppo2"}, "dapo, cispo, gspo, sapo"),
        ({"loss_fn": "sapo", "clip_higher": 0.3}, "clip_higher has no effect"),
        ({"loss_denominator": "mean"}, "token, sequence, constant"),
        ({"beta": 0.1, "load_ref_policy": False}, "load_ref_policy"),
        ({"ref_policy_update_freq": 2}, "while beta is 0"),
        ({"use_vllm_logprobs": True, "use_rho_correction": True}, "already holds rho"),
        ({"rho_mask_lower_bound": 2}, "at most 1"),
        ({"critic_learning_rate": 1}, "without advantage_estimator gae"),
        ({"advantage_estimator": "rloo", "num_samples_per_prompt_rollout": 1}, "its own baseline"),
        (
            {"advantage_estimator": "gae", "num_samples_per_prompt_rollout": 1, "filter_zero_std_samples": True},
            "be filtered",
        ),
        ({"num_mini_batches": 13}, "more than a step's 12 samples"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(fit, settings, message):
    with pytest.raises(InputError, match=message):
        fit(**settings)


@pytest.mark.parametrize("masked", [1, 5])
def test_a_wholly_masked_episode_is_no_sequence(fit, tiny_model, masked):
    def mask(trainer):
        for episode in trainer.data_loader.batch["episodes"][:masked]:
            episode.loss_mask[:] = False

    gradients = Gradients()
    shape = {"num_training_steps": 1, "filter_zero_std_samples": False, "stop_strings": list("123")}
    callbacks = {"mask": Hook("pre_step", mask), "gradients": gradients}
    kept = traces_of(fit(loss_denominator="sequence", **shape, callbacks=callbacks).output_dir, 1)[masked:]
    model = load_reference(tiny_model())
    for sample in kept:
        logprobs = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
        (-sample["advantage"] * logprobs.mean() / len(kept)).backward()
    assert_same_gradient(gradients[1], text_gradients(model))
