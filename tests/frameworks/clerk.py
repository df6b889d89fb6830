"""A tiny model under Qwen3's template that thinks, and then calls a tool or answers, as chance has it.

Each piece of text is one token, and mostly the last token decides which may follow. The weights are also random,
so that its log-probs depend on the whole prompt.
"""

import json

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM

from tests import talker, tiny

END = "<|im_end|>"
_HIDDEN = 64


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_clerk(folder, answers):
    """After its thinking it says one of `answers`. It also finishes a call among those that is begun for it."""
    start_of_a_call = '<tool_call>\n{"name":'
    thoughts = ["\nLet me see.\n", "\nWell now.\n"]
    follows = {
        "<think>": thoughts,
        **dict.fromkeys(thoughts, ("</think>",)),
        "</think>": [f"\n\n{answer}" for answer in answers],
        '{"name":': [each.removeprefix(start_of_a_call) for each in answers if each.startswith(start_of_a_call)],
    }
    follows = {last: words for last, words in follows.items() if words}
    last_words = [*follows["</think>"], *follows.get('{"name":', [])]
    tokenizer = talker.make_tokenizer(talker.published_template("qwen3"))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in (*follows, *last_words)])

    torch.manual_seed(0)
    shape = {**tiny.SHAPE, "hidden_size": _HIDDEN, "vocab_size": len(tokenizer), "max_position_embeddings": 16384}
    shape |= {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape)).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.add_(torch.randn_like(parameter) * 0.5 / _HIDDEN**0.5)

    # Each rule has a feature, which is large in the tokens that it is for, and which favours those that follow.
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    rules = [(None, ["<think>"]), (last_words, [END]), *(([last], words) for last, words in follows.items())]
    head[:, : len(rules)] = 0
    for feature, (lasts, words) in enumerate(rules):
        rows = slice(None) if lasts is None else tokenizer.convert_tokens_to_ids(lasts)
        embeddings[rows, : len(rules)] = 0
        embeddings[rows, feature] = _HIDDEN**0.5
        head[tokenizer.convert_tokens_to_ids(list(words)), feature] = 30 / _HIDDEN**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
