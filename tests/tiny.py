"""Tiny random models of the real architectures, with a tokenizer of one token per character."""

import json
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

EOS, BOS = 0, 1
CHARACTERS = string.digits + string.ascii_lowercase + " \n+-?:."
VOCAB = {token: number for number, token in enumerate(["<eos>", "<bos>", "<unk>", *CHARACTERS, "ab"])}
TEMPLATE = "{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}{{ ':' if add_generation_prompt }}"
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
    "pad_token_id": None,
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED = {"rope_theta": 1000.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {**_LLAMA3, **_SCALED}},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **_SCALED}},
    "olmo2": {},
    "olmo3": _MIXED,
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 24, **_MIXED},
}


def make_tokenizer(**options):
    """It has no pad token, and `a` then `b` re-encodes as the one token `ab`."""
    tokenizer = Tokenizer(models.BPE(VOCAB, [("a", "b")], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    special = {"eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(**{"tokenizer_object": tokenizer, **special, **options})


def save_model(folder, family="llama", seed=0, kind=AutoModelForCausalLM, spread=0.1, **overrides):
    torch.manual_seed(seed)
    model = kind.from_config(AutoConfig.for_model(family, **{**SHAPE, **FAMILIES[family], **overrides}))
    with torch.no_grad():
        for parameter in model.parameters():  # Norms and biases start at values that would hide a mix-up.
            parameter.add_(torch.randn_like(parameter) * spread)
    # Sampling settings that a trainer must not take over.
    model.generation_config = GenerationConfig(eos_token_id=EOS, do_sample=True, top_k=1, temperature=0.1)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def questions(numbers):
    return [{"question": f"answer with care. {n}+{n % 7}?", "answer": f"#### {(n + n % 7) % 10}"} for n in numbers]
