"""Tiny random models of the real architectures, with a tokenizer of one token per character."""

import copy
import json
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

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
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # With narrower heads, rounding alone moves transformers' own gradients by 1e-5.
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_QWEN3_5 = {"head_dim": 16, "rope_parameters": _MROPE, **_HYBRID}
WRAPPED = {
    "mistral": {"sliding_window": 5},
    "olmo_hybrid": _HYBRID,
    "olmoe": {"clip_qkv": 1.0, **_EXPERTS},
    "qwen3_5_moe_text": {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24, **_EXPERTS, **_QWEN3_5},
    "qwen3_5_text": {"tie_word_embeddings": True, **_QWEN3_5},
    "qwen3_moe": {"moe_intermediate_size": 16, "mlp_only_layers": [0], "output_router_logits": True, **_EXPERTS},
    "smollm3": {"no_rope_layer_interval": 2},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": {"vision_config": {**_SIGLIP, "image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "qwen3_5": {"vision_config": {**_QWEN_VISION, "out_hidden_size": 32, "patch_size": 2}, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": {**_QWEN_VISION, "out_hidden_size": 32, "patch_size": 2}},
}


def make_config(family, **overrides):
    if family in MULTIMODAL:
        text = make_config(f"{family}_text", **overrides).to_dict()
        return AutoConfig.for_model(family, text_config=text, **copy.deepcopy(MULTIMODAL[family]))
    return AutoConfig.for_model(family, **copy.deepcopy({**SHAPE, **(FAMILIES | WRAPPED).get(family, {}), **overrides}))


def make_tokenizer(**options):
    """It has no pad token, and `a` then `b` re-encodes as the one token `ab`."""
    tokenizer = Tokenizer(models.BPE(VOCAB, [("a", "b")], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    special = {"eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(**{"tokenizer_object": tokenizer, **special, **options})


def save_model(folder, family="llama", seed=0, kind=AutoModelForCausalLM, spread=0.1, **overrides):
    torch.manual_seed(seed)
    model = (AutoModelForImageTextToText if family in MULTIMODAL else kind).from_config(
        make_config(family, **overrides)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # Norms and biases start at values that would hide a mix-up.
            if name.endswith(("A_log", "dt_bias")):  # At theirs, a recurrent layer forgets at once.
                parameter.fill_(-1)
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
