"""PEFT on transformers, as the reference for adapters."""

import peft
import torch

from tests.support import load_reference, plain_logprobs

EVERY_LAYER = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def save_peft_adapter(base, folder, **options):
    """Both A and B are random, so that both get a gradient."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(load_reference(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for name, value in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(value, std=0.1)
    model.save_pretrained(folder)
    return folder


def load_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter, is_trainable=True)


def peft_gradients(model):
    """By our names."""
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): value.grad.clone()
        for name, value in model.named_parameters()
        if value.requires_grad
    }


def peft_policy_gradient(model, samples):
    model.zero_grad()
    tokens = sum(len(sample["completion_tokens"]) for sample in samples)
    for sample in samples:
        logprobs = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"])
        (-(sample["advantage"] * logprobs).sum() / tokens).backward()
    return peft_gradients(model)


def largest_gap(model, samples):
    """Between the sampler's log-probs and the model's."""
    with torch.no_grad():
        expected = [plain_logprobs(model, s["prompt_tokens"], s["completion_tokens"]) for s in samples]
    return (torch.cat(expected) - torch.tensor([each for s in samples for each in s["logprobs"]])).abs().max().item()
