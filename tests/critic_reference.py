"""PPO's critic, computed by transformers' token classifier one sequence at a time."""

import torch
from transformers import AutoModelForTokenClassification

from tests import tiny
from tests.support import assert_same_gradient

PPO = {"advantage_estimator": "gae", "gamma": 0.9, "gae_lambda": 0.8, "num_training_steps": 1}


def save_critic(folder, family="llama"):
    return tiny.save_model(folder, family, seed=7, kind=AutoModelForTokenClassification, num_labels=1)


def assert_critic_matches(folder, samples, values, gradients):
    """Returns each sample's advantages before whitening, and its returns."""
    model = AutoModelForTokenClassification.from_pretrained(folder, attn_implementation="eager").eval()
    tokens, advantages, returns = sum(len(sample["completion_tokens"]) for sample in samples), [], []
    for sample, found in zip(samples, values, strict=True):
        own = model(torch.tensor([sample["prompt_tokens"] + sample["completion_tokens"]])).logits[
            0, len(sample["prompt_tokens"]) - 1 : -1, 0
        ]
        torch.testing.assert_close(found, own.detach(), atol=1e-4, rtol=0)
        errors = torch.cat([0.9 * own[1:], torch.tensor([sample["reward"]])]).detach() - own.detach()
        advantages.append(
            torch.stack([sum(0.72**k * error for k, error in enumerate(errors[t:])) for t in range(len(own))])
        )
        returns.append(advantages[-1] + own.detach())
        (((own - returns[-1]) ** 2).sum() / 2 / tokens).backward()
    expected = {name.replace("score.", "lm_head."): value.grad for name, value in model.named_parameters()}
    assert_same_gradient(gradients, expected, 1e-4)
    return advantages, returns
