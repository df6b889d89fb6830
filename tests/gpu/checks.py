"""What the checks of a GPU share. The expected values come from transformers, in float32 on the CPU."""

import random

import torch

from tests import tiny
from tests.support import relative_error

# The largest error of a log-prob, and the largest relative error of a parameter's gradient.
TOLERANCES = {torch.float32: (2e-4, 1e-3), torch.bfloat16: (0.15, 0.08)}
# Heads of a real size, so that the kernels get the tiles that they get in a real run.
_SHAPE = {"head_dim": 128, "num_key_value_heads": 1, "max_position_embeddings": 2048}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 150, "use_sliding_window": True}
# Every token gets every expert, since rounding would otherwise send some tokens to other ones.
_EXPERTS = {"num_experts_per_tok": 4}
MODELS = {
    "qwen3": {**_SHAPE, **_WINDOWS, "rope_parameters": None},
    "olmo3": {"hidden_size": 256, "max_position_embeddings": 2048, "sliding_window": 150},
    "gemma3_text": {**_SHAPE, "sliding_window": 150},
    "qwen3_moe": {**_SHAPE, **_EXPERTS},
    "qwen3_5_text": {"max_position_embeddings": 2048},
}
"""One family for each kind of block: norms before, after and on both sides, experts, and linear attention."""


def save_model(folder, family, **overrides):
    return tiny.save_model(folder, family, spread=0.05, **MODELS[family] | overrides)


def words(count, seed):
    return random.Random(seed).choices(range(3, 60), k=count)


def assert_close_gradient(found, expected, dtype=torch.bfloat16):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name].cpu(), expected[name]) for name in expected}
    assert not {name: error for name, error in errors.items() if not error < TOLERANCES[dtype][1]}
