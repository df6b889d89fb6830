"""transformers' gated delta nets, the linear attention of Qwen3.5 and OLMo-hybrid, over our layouts.

Two parts of such a layer cross tokens: a short convolution, and the delta rule. Its state holds what both need.
"""

import functools
import inspect
import logging
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from open_rl.model.families import recurrent_layers
from open_rl.model.interface import without_autocast
from open_rl.model.recurrence import Inputs, RecurrentLayout, State

log = logging.getLogger(__name__)


class _Names(NamedTuple):
    """What a family calls the layer's parts."""

    qkv: tuple[str, ...]
    decay: str
    strength: str
    gate: str
    norm: str
    output: str


_QWEN = _Names(("in_proj_qkv",), "in_proj_a", "in_proj_b", "in_proj_z", "norm", "out_proj")
_LAYERS = {
    "Qwen3_5GatedDeltaNet": _QWEN,
    "Qwen3_5MoeGatedDeltaNet": _QWEN,
    "OlmoHybridGatedDeltaNet": _Names(("q_proj", "k_proj", "v_proj"), "a_proj", "b_proj", "g_proj", "o_norm", "o_proj"),
}


def state_bytes(config: PreTrainedConfig) -> int:
    """Returns the size of one layer's state for one sample."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return 4 * (values * config.linear_key_head_dim + (config.linear_conv_kernel_dim - 1) * (2 * keys + values))


class _TreeDeltaNet(nn.Module):
    """A mixin for transformers' class, whose own `forward` still runs where no layout is given."""

    names: _Names
    rules: Any
    """The module of transformers that has the delta rule. Where fla is installed, it hands the rule to that."""

    def forward(self: Any, hidden_states: Tensor, layout: RecurrentLayout | None = None, **options: Any) -> Tensor:
        if layout is None:
            return super().forward(hidden_states, **options)
        x = hidden_states[0]
        names = self.names
        part = self.get_submodule
        qkv = torch.cat([part(name)(x) for name in names.qkv], dim=-1)
        log_decay = -self.A_log.float().exp() * F.softplus(part(names.decay)(x).float() + self.dt_bias)
        strength = part(names.strength)(x).sigmoid() * (2 if getattr(self, "allow_neg_eigval", False) else 1)
        with without_autocast(x.device):
            mixed = layout.recur(self.layer_idx, (qkv, log_decay, strength), self._advance)
        gate = part(names.gate)(x)
        gated = part(names.norm)(mixed.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return part(names.output)(gated.view(1, len(x), -1))

    def _advance(self: Any, inputs: Inputs, state: State | None) -> tuple[Tensor, State]:
        qkv, log_decay, strength = inputs
        sequences, length, channels = qkv.shape
        kernel = self.conv1d.weight[:, 0].float().unbind(-1)
        recent, memory = state or (qkv.new_zeros(sequences, len(kernel) - 1, channels), None)
        window = torch.cat([recent, qkv], dim=1)
        convolved = sum(window[:, shift : shift + length] * weight for shift, weight in enumerate(kernel))
        activated = ACT2FN[self.activation](convolved).to(qkv.dtype)

        q, k, v = activated.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        repeats = self.num_v_heads // self.num_k_heads
        q, k = (x.unflatten(-1, (self.num_k_heads, -1)).repeat_interleave(repeats, dim=2) for x in (q, k))
        v = v.unflatten(-1, (self.num_v_heads, -1)).contiguous()
        is_decoding = length == 1 and not torch.is_grad_enabled()  # fla's kernel for that has no backward pass.
        rule = self.rules.torch_recurrent_gated_delta_rule if is_decoding else self.rules.torch_chunk_gated_delta_rule
        if qkv.is_cpu:
            rule = inspect.unwrap(rule)  # Torch's own operations, since fla needs a GPU.
        output, memory = rule(
            q,
            k,
            v,
            g=log_decay,
            beta=strength,
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return output.flatten(2), (window[:, length:].clone(), memory)


@functools.cache
def _over_trees(original: type) -> type:
    fields = {"names": _LAYERS[original.__name__], "rules": sys.modules[original.__module__]}
    return type(f"Tree{original.__name__}", (_TreeDeltaNet, original), fields)


def use_tree_delta_nets(model: nn.Module) -> int:
    """Has the model's delta nets read layouts, and returns how many there are."""
    layers = [module for module in model.modules() if type(module).__name__ in _LAYERS]
    for layer in layers:
        original: type = type(layer)
        layer.__class__ = _over_trees(original)
    return len(layers)


def warn_of_slow_kernels(config: PreTrainedConfig, device: torch.device) -> None:
    if device.type == "cuda" and recurrent_layers(config) and find_spec("fla") is None:
        log.warning(
            "The linear attention of %s runs as a loop of small operations, which makes long rows very slow. "
            "Install open-rl's hybrid extra for its kernels.",
            config.model_type,
        )
