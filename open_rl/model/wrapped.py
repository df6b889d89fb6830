"""transformers' own modules, reading a layout. This is how the families run that OLMo-core cannot express.

The layout reaches every layer as a keyword argument, and an attention function of ours hands it the work.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig

from open_rl.errors import InputError
from open_rl.model import experts
from open_rl.model.compiled_parts import compile_parts
from open_rl.model.delta_net import use_tree_delta_nets
from open_rl.model.divided_experts import divide
from open_rl.model.families import WITH_EXPERTS, attention_layers, head_dim, recurrent_layers, window_of
from open_rl.model.interface import Layout, PictureInputs, Readout, TreeModel, without_autocast
from open_rl.model.routing import Routers

_ATTENTION = "open_rl"
# They are passed to every attention function, and say nothing that the layout does not.
_WITHOUT_EFFECT = ("position_ids", "use_cache", "cache_position")


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors come as (1, heads, tokens, head_dim). What would be left out is refused, since no error would follow."""
    config = module.config
    for name, value in {"attention_mask": attention_mask, **others}.items():
        if name not in _WITHOUT_EFFECT and (isinstance(value, Tensor) or value):
            raise InputError(f"its attention takes the argument {name}, which is not supported")
    if sliding_window != window_of(config, module.layer_idx):
        raise InputError(f"its attention gets the window {sliding_window}, which is not what its config says")
    if k.shape != v.shape or (k.shape[1], k.shape[3]) != (config.num_key_value_heads, head_dim(config)):
        raise InputError("its keys and values have other shapes than num_key_value_heads and head_dim give")
    layer = attention_layers(config).index(module.layer_idx)
    q, k, v = (tensor[0].transpose(0, 1).to(v.dtype) for tensor in (q, k, v))
    with without_autocast(q.device):
        return layout.attend(layer, q, k, v, scaling or q.shape[-1] ** -0.5, sliding_window)[None], None


AttentionInterface.register(_ATTENTION, _attend)


class WrappedModel(TreeModel):
    """A model made of transformers' own modules. Its parameters keep transformers' names."""

    model: Any

    def __init__(self, config: PreTrainedConfig, compute_dtype: torch.dtype, as_critic: bool) -> None:
        super().__init__()
        self.hf_config = config
        self.compute_dtype = compute_dtype
        self.vocab_size = config.vocab_size
        self.tie_word_embeddings = config.tie_word_embeddings and not as_critic

        own_config = copy.deepcopy(config)
        own_config.output_router_logits = False  # Only a balancing loss would read them, and there is none.
        with torch.device("meta"):
            whole: Any = AutoModelForCausalLM.from_config(own_config, dtype=torch.float32, attn_implementation="eager")
            if {name for name, _ in whole.named_children()} != {"model", "lm_head"} or whole.lm_head.bias is not None:
                raise InputError(f"{config.model_type} is not supported: it is not built like a Llama in transformers.")
            self.model = whole.eval().model
            self.lm_head = nn.Linear(config.hidden_size, 1) if as_critic else whole.lm_head
        vars(self)["_whole"] = whole  # Not as a submodule, which would give each parameter a second name.

        if use_tree_delta_nets(self) != len(recurrent_layers(config)):
            raise InputError(f"The linear attention of {config.model_type} is not supported.")
        if layers := [module for name, module in self.named_modules() if name.endswith(".experts")]:
            self.expert_load = experts.ExpertLoad(layers, len(next(layers[0].parameters())))
        if config.model_type in WITH_EXPERTS and self.expert_load:
            blocks = self.model.layers
            routers = {number: block.mlp.gate for number, block in enumerate(blocks) if hasattr(block.mlp, "gate")}
            self.routers = Routers(routers, len(blocks), self.expert_load.experts, config.num_experts_per_tok)
        self._has_divided_experts = False
        self._set_implementations(_ATTENTION, experts.IMPLEMENTATION)

    def forward(self, layout: Layout, readout: Readout, pictures: PictureInputs | None = None) -> Any:
        with self.autocast():
            inputs = {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}
            if pictures:
                embeddings = self.model.get_input_embeddings()(inputs.pop("input_ids").clamp(min=0))
                inputs["inputs_embeds"] = pictures.put_into(embeddings)
            if pictures and pictures.rotary_positions is not None:
                # transformers takes the plain positions first, and then the three of M-RoPE.
                inputs["position_ids"] = torch.cat([layout.positions[None], pictures.rotary_positions])[:, None]
            output = self.model(**inputs, use_cache=False, layout=layout)
            return readout(output.last_hidden_state[0], self.lm_head)

    def plain_logits(self, tokens: Tensor) -> Tensor:
        """Returns what transformers makes of one sequence, with the same weights and with none of our parts."""
        was_compiled = self.is_compiled
        self._set_implementations("eager", experts.IMPLEMENTATION if self._has_divided_experts else "eager")
        self.compile_blocks(False)
        try:
            with self.autocast():
                return self._whole(input_ids=tokens[None], use_cache=False).logits[0]  # type: ignore[operator]
        finally:
            self._set_implementations(_ATTENTION, experts.IMPLEMENTATION)
            self.compile_blocks(was_compiled)

    def compile_blocks(self, enabled: bool) -> None:
        self.is_compiled = enabled
        compile_parts(self.model.layers, enabled)

    def block_list(self) -> list[nn.Module]:
        return list(self.model.layers)

    def checkpoint_blocks(self, enabled: bool, memory_budget: float) -> None:
        if enabled:
            self.model.layers = nn.ModuleList(
                checkpoint_wrapper(each, preserve_rng_state=False) for each in self.model.layers
            )

    def divide_experts(self, mesh: DeviceMesh) -> None:
        for name, module in self.named_modules():
            if self.routers and name.endswith(".experts"):
                divide(module, mesh, self._precision)
                self._has_divided_experts = True

    @property
    def _precision(self) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(param_dtype=self.compute_dtype, reduce_dtype=torch.float32)

    def shard(self, mesh: DeviceMesh) -> None:
        apart = [] if self.tie_word_embeddings else [self.model.get_input_embeddings()]
        for module in [*apart, *self.model.layers, self]:
            fully_shard(module, mesh=mesh, mp_policy=self._precision)
        register_fsdp_forward_method(self, "plain_logits")

    def settle_on(self, device: torch.device) -> None:
        self._device = device
        if self.tie_word_embeddings:
            self.lm_head.weight = self.model.get_input_embeddings().weight
        # No file holds buffers such as RoPE's frequencies. transformers computes them in this way after loading.
        for module in self.model.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                if any(True for _ in module.parameters(recurse=False)):
                    raise InputError(f"{type(module).__name__} is not supported: it has buffers beside its weights.")
                for name, buffer in buffers.items():
                    setattr(module, name, torch.empty_like(buffer, device=device))
                self.model._init_weights(module)

    def _set_implementations(self, attention: str, for_experts: str) -> None:
        self.model.config._attn_implementation = attention
        self.model.config._experts_implementation = for_experts
