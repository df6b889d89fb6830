"""Slow and literal computations on transformers, for the methods that need each position's whole vocabulary."""

from types import SimpleNamespace

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from open_rl.model.weights import hf_name
from tests.support import Gradients, Hook, load_reference, text_gradients, traces_of


def whole_logprobs(model, sample, prompt=None):
    """(sampled tokens, vocabulary), perhaps after another prompt."""
    prompt = prompt or sample["prompt_tokens"]
    logits = model(torch.tensor([prompt + sample["completion_tokens"]])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / sample["temperature"], -1)


def at_the_samples(logprobs, sample):
    return logprobs[torch.arange(len(logprobs)), sample["completion_tokens"]]


def kept_by(logprobs, vllm_top_p=1.0, top_k=0):
    scores = logprobs.detach()
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    return TopPLogitsWarper(vllm_top_p)(None, scores).isfinite()


def among(logprobs, kept):
    return logprobs.masked_fill(~kept, -torch.inf).log_softmax(-1)


def gradient_of(model, samples, losses_of):
    """Of the mean over all tokens of `losses_of(sample)`."""
    model.zero_grad()
    tokens = sum(len(sample["completion_tokens"]) for sample in samples)
    for sample in samples:
        (losses_of(sample).sum() / tokens).backward()
    return text_gradients(model)


def clipped(ratio, advantage):
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.272))


def second_update(fit, folder, **settings):
    """Takes a step of two epochs on an OLMo 2, so that the last gradient is far off policy."""

    def note_weights(trainer):
        parameters = trainer.train_module.policy.parameters
        weights.update({hf_name(name, "olmo2"): value.detach().clone() for name, value in parameters.items()})

    gradients, weights = Gradients(), {}
    common = {"model_name_or_path": folder, "temperature": 0.7, "stop_strings": list("123"), "pack_length": 60}
    common |= {"num_training_steps": 1, "num_epochs": 2, "learning_rate": 2e-3, "filter_zero_std_samples": False}
    result = fit(**common | settings, callbacks={"g": gradients, "weights": Hook("pre_optim_step", note_weights)})
    moved = load_reference(folder)
    moved.load_state_dict(weights)
    return SimpleNamespace(
        samples=traces_of(result.output_dir, 1),
        start=load_reference(folder).requires_grad_(False),
        moved=moved,
        weights=weights,
        gradient=gradients[1],
        metrics=result.metrics,
    )


def on_policy_gradient(model, samples, rule_of):
    """Under the top-p and top-k that `rule_of(sample)` gives. It checks the sampler's log-probs on the way."""

    def losses(sample):
        whole = whole_logprobs(model, sample)
        logprobs = at_the_samples(among(whole, kept_by(whole, **rule_of(sample))), sample)
        torch.testing.assert_close(logprobs, torch.tensor(sample["logprobs"]), atol=1e-4, rtol=0)
        return -sample["advantage"] * logprobs

    return gradient_of(model, samples, losses)
