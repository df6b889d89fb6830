"""Tiny models that always say the same, since each token has one successor."""

from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny


def save_scripted(folder, tokenizer, script):
    """After each token of `script`, the model says the next."""
    config = AutoConfig.for_model("llama", **tiny.SHAPE | {"hidden_size": 64}, tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(float("norm" in name))
    model.model.embed_tokens.weight += torch.eye(64)
    for token, successor in pairwise(tokenizer.convert_tokens_to_ids(script)):
        model.lm_head.weight[successor, token] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
