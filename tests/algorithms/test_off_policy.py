"""Score centering, DPPO and the mask for samples that are too far off policy, against their formulas."""

import numpy as np
import pytest
import torch

from open_rl import InputError
from open_rl.algorithms.averaging import Averaging
from open_rl.algorithms.policy_gradient import PolicyGradient
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.config import load_config
from open_rl.learner.learner import Learner
from open_rl.types import IMPOSSIBLE, Datum
from tests.algorithms.literal import among, at_the_samples, clipped, gradient_of, kept_by, second_update, whole_logprobs
from tests.support import assert_same_gradient, both_models, gradients_of

WEIGHTS = {
    "cap": ({}, lambda x: min(x, 2)),
    "none": ({"use_rho_correction": False}, lambda x: 1),
    "mask": (
        {"rho_clamp_upper_bound": 0, "rho_mask_lower_bound": 0.5, "rho_mask_upper_bound": 5},
        lambda x: x if 0.5 <= x <= 5 else 0,
    ),
}


def centered_loss(logp, logq, token, advantage, count, w):
    """Of one position."""
    p, q = logp.detach().double().exp(), logq.double().exp()
    head = [v for v in q.topk(count).indices.tolist() if q[v] > 0]
    c = max(1 - q[head].sum(), 1e-6) / max(1 - p[head].sum(), 1e-6)
    correction = sum((q[v] * w(p[v] / q[v]) - c * w(1 / c) * p[v]) * logp[v] for v in head)
    return -advantage * (w(p[token] / q[token]) * logp[token] - correction)


@pytest.mark.parametrize(
    ("weight", "engine", "rule"),
    [
        *((weight, "embedded", {}) for weight in WEIGHTS),
        ("mask", "vLLM", {}),
        ("cap", "embedded", {"vllm_top_p": 0.6}),
        ("cap", "vLLM", {"vllm_top_p": 0.6}),
    ],
    ids=str,
)
def test_score_centering_is_its_formula(fit, server, weight, engine, rule):
    settings, w = WEIGHTS[weight]
    settings = {**settings, **rule, **({"vllm_server_urls": server.url} if engine == "vLLM" else {})}
    run = second_update(fit, server.folder, score_centering=8, learning_rate=5e-3, **settings)

    def losses(sample):
        start, now = whole_logprobs(run.start, sample), whole_logprobs(run.moved, sample)
        kept = kept_by(start, **rule)
        positions = zip(among(now, kept), among(start, kept), sample["completion_tokens"], strict=True)
        return torch.stack([centered_loss(*each, sample["advantage"], 8, w) for each in positions])

    assert_same_gradient(run.gradient, gradient_of(run.moved, run.samples, losses))
    assert weight == "none" or run.metrics["val/rho_clipfrac"] + run.metrics["val/rho_drop_frac"] > 0


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("count", [8, 63], ids=["the likeliest differ", "all differ"])
def test_under_a_constant_advantage_only_the_centered_gradient_averages_zero(tiny_model, weight, count):
    """The mean is exact: every token is a sample, and weighs as much as the sampler's probability of it."""
    model, reference = both_models(tiny_model())
    prompt = [5, 6, 7]
    with torch.no_grad():
        logits = reference(torch.tensor([prompt])).logits[0, -1]
        logits[logits.topk(count).indices] += 3 * torch.rand(count, generator=torch.Generator().manual_seed(0))
        logq = logits.log_softmax(-1)

    def norm_of_the_mean(count):
        options = AlgorithmSettings(score_centering=count, **WEIGHTS[weight][0])
        top = logq.topk(count)
        likeliest = {"likeliest_ids": top.indices[None], "likeliest_logprobs": top.values[None]} if count else {}
        data = [
            Datum.of(prompt, [token], token).with_inputs(
                sampler_logprobs=own, weights=own.exp(), token_weights=0, advantages=1.0, mask=True, **likeliest
            )
            for token, own in enumerate(logq)
        ]
        model.zero_grad()
        Learner(model, 100).forward_backward(data, PolicyGradient(options, Averaging(options, "token")))
        return torch.nn.utils.get_total_norm(gradients_of(model).values()).item()

    assert norm_of_the_mean(0) > 0.1 and norm_of_the_mean(count) < 1e-5


@pytest.mark.parametrize(("divergence", "threshold"), [("tv", 0.02), ("kl", 0.005)])
def test_dppo_is_its_formula(fit, tiny_model, divergence, threshold):
    settings = {"dppo_divergence": divergence, "dppo_threshold": threshold, "dppo_ratio_cap": 1.3}
    run = second_update(fit, tiny_model("olmo2"), loss_fn="dppo", **settings)

    def losses(sample):
        found, advantage = [], sample["advantage"]
        for logp, logo in zip(
            at_the_samples(whole_logprobs(run.moved, sample), sample), sample["logprobs"], strict=True
        ):
            p, o = logp.exp().item(), np.exp(logo)
            distance = abs(p - o) if divergence == "tv" else o * np.log(o / p) + (1 - o) * np.log((1 - o) / (1 - p))
            is_masked = distance > threshold and ((advantage > 0 and p > o) or (advantage < 0 and p < o))
            found.append(-advantage * (not is_masked) * min(p / o, 1.3) * logp)
        return torch.stack(found)

    assert_same_gradient(run.gradient, gradient_of(run.moved, run.samples, losses))
    assert 0.02 < run.metrics["policy/clipfrac_avg"] < 0.45


def test_a_sample_that_is_too_far_off_policy_is_not_pushed_further_down(fit, tiny_model):
    run = second_update(fit, tiny_model("olmo2"), off_policy_mask_threshold=0.5)
    dropped = []

    def losses(sample):
        d = at_the_samples(whole_logprobs(run.moved, sample), sample) - torch.tensor(sample["logprobs"])
        if sample["advantage"] < 0:
            dropped.append(-d.mean() > 0.5)
        return clipped(d.exp(), sample["advantage"]) * (sample["advantage"] >= 0 or not dropped[-1])

    assert_same_gradient(run.gradient, gradient_of(run.moved, run.samples, losses))
    assert any(dropped) and not all(dropped) and run.metrics["policy/off_policy_drop_avg"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score_centering": 8, "loss_fn": "gspo"}, "a loss of its own"),
        ({"score_centering": 8, "clip_higher": 0.3}, "clip_higher has no effect with score_centering"),
        ({"score_centering": 8, "use_vllm_logprobs": True}, "by its own rho"),
        ({"score_centering": 8, "top_k": 5, "replay_sampling_mask": False}, "needs replay_sampling_mask"),
        ({"dppo_threshold": 0.1}, "dppo_threshold has no effect with loss_fn dapo"),
        ({"loss_fn": "dppo", "clip_lower": 0.1}, "clip_lower has no effect with loss_fn dppo"),
        ({"loss_fn": "dppo", "dppo_divergence_threshold": 0.1}, "loss_fn dppo has dppo_divergence, dppo_threshold"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(base_settings, settings, message):
    with pytest.raises(InputError, match=message):
        load_config(None, {**base_settings, **settings}).check_training()


def test_a_derived_mask_keeps_what_the_sampler_has_reported(tiny_model):
    """The sampler's three likeliest tokens leave a tail, while the trainer's own rule keeps only two of them."""
    ours, theirs = both_models(tiny_model())
    prompt = [5, 6, 7]
    ranked = theirs(torch.tensor([prompt])).logits[0, -1].topk(4)
    datum = Datum.of(prompt, [int(ranked.indices[0])]).with_inputs(
        top_p=1.0,
        top_k=2,
        advantages=1.0,
        mask=True,
        sampler_logprobs=np.log([0.4]),
        likeliest_ids=ranked.indices[None].numpy(),
        likeliest_logprobs=np.array([[*np.log([0.4, 0.3, 0.2]), IMPOSSIBLE]]),
    )
    settings = AlgorithmSettings(score_centering=4, use_rho_correction=False)
    objective, learner = PolicyGradient(settings, Averaging(settings, "token")), Learner(ours, 64)
    learner.forward_backward(objective.weigh([datum], [datum]), objective)
    assert learner.gradient_norm() < 100
    assert learner.forward([datum])[0] == pytest.approx(ranked.values[:3].log_softmax(0)[0].item(), abs=1e-5)
