"""Moves weights between Hugging Face files and the model, one tensor at a time.

OLMo-core's converters need the whole state at once and have no names for Qwen2's biases, hence the table here.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from olmo_core.distributed.utils import get_full_tensor
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from open_rl.errors import InputError, first_line
from open_rl.model.architecture import build_transformer
from open_rl.model.checkpoint_files import stored_tensors
from open_rl.model.kernels.cpu_layers import use_cpu_kernels
from open_rl.model.source import ModelSource
from open_rl.model.transformer import TreeTransformer

_TOP_NAMES = {"embeddings": "model.embed_tokens", "lm_head.norm": "model.norm", "lm_head.w_out": "lm_head"}
_BLOCK_NAMES = {
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
}
_OLMO_NORMS = {"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}
_FAMILY_NAMES = {
    "olmo2": _OLMO_NORMS,
    "olmo3": _OLMO_NORMS,
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "post_feed_forward_norm": "post_feedforward_layernorm",
    },
}


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by OLMo-core's names, whatever wraps the blocks. A tied output layer is not listed."""
    return {name.replace("._checkpoint_wrapped_module", ""): value for name, value in model.named_parameters()}


def hf_name(name: str, family: str) -> str:
    module, _, kind = name.rpartition(".")
    if module in _TOP_NAMES:
        return f"{_TOP_NAMES[module]}.{kind}"
    _, layer, module = module.split(".", 2)
    return f"model.layers.{layer}.{(_BLOCK_NAMES | _FAMILY_NAMES.get(family, {}))[module]}.{kind}"


def _offset(name: str, family: str) -> float:
    """Gemma stores a norm's gain minus one."""
    return 1.0 if family == "gemma3_text" and name.endswith("norm.weight") else 0.0


def load_model(
    source: ModelSource,
    device: torch.device,
    compute_dtype: torch.dtype,
    prepare: Callable[[TreeTransformer], None] | None = None,
    as_critic: bool = False,
) -> TreeTransformer:
    """`prepare` may shard the model before it has any memory. Each rank then keeps only its share of each tensor."""
    model = build_transformer(source.config, compute_dtype, as_critic)
    if device.type == "cpu":
        use_cpu_kernels(model)
    if prepare:
        prepare(model)
    stored = _open_weights(source)
    if as_critic:
        _use_value_head(stored, source)
    _load_weights(model, stored, source, device)
    return model


def _use_value_head(stored: dict[str, Any], source: ModelSource) -> None:
    """A classifier's head becomes the output layer. A language model's gives way to one that starts at zero."""
    if "model.embed_tokens.weight" not in stored and "lm_head.weight" in stored:
        stored["model.embed_tokens.weight"] = stored["lm_head.weight"]
    stored["lm_head.weight"] = stored.pop("score.weight", torch.zeros(1, source.config.hidden_size))
    stored["lm_head.bias"] = stored.pop("score.bias", torch.zeros(1))
    if (outputs := len(stored["lm_head.weight"][:])) != 1:
        raise InputError(f"{source.name} has {outputs} outputs, and a critic has one. Use a model with num_labels 1.")


@torch.no_grad()
def _load_weights(model: TreeTransformer, stored: dict[str, Any], source: ModelSource, device: torch.device) -> None:
    """Fills a model from the meta device with the source's weights, in float32."""
    family = source.config.model_type
    model.to_empty(device=device)
    model._device = device
    if model.tie_word_embeddings:
        model._tie_weights()  # `to_empty` unties them.
        head = stored.pop("lm_head.weight", None)
        if head is not None and not torch.equal(head[:], stored.setdefault("model.embed_tokens.weight", head)[:]):
            raise InputError(
                f"{source.name} sets tie_word_embeddings, but its lm_head differs from its embeddings. "
                "Set tie_word_embeddings to false in its config.json."
            )
    parameters = {hf_name(name, family): value for name, value in named_parameters(model).items()}
    mismatch = f"The weights of {source.name} do not fit its config.json"
    if differing := sorted(name for name in stored.keys() ^ parameters.keys() if "rotary_emb" not in name):
        raise InputError(f"{mismatch}: {differing[0]} is {'unexpected' if differing[0] in stored else 'missing'}.")
    for name, parameter in parameters.items():
        tensor = stored[name]
        shape = tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())
        if shape != parameter.shape:
            raise InputError(f"{mismatch}: {name} has shape {shape}, not {tuple(parameter.shape)}.")
        fill(parameter, tensor[:].float() + (0.0 if source.checkpoint else _offset(name, family)))


@torch.no_grad()
def fill(parameter: Tensor, whole: Tensor) -> None:
    if isinstance(parameter, DTensor):
        whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(whole)


def _open_weights(source: ModelSource) -> dict[str, Any]:
    """Every stored tensor by name, read only when sliced."""
    if source.checkpoint:
        try:
            family = source.config.model_type
            return {hf_name(name, family): tensor for name, tensor in stored_tensors(source.checkpoint).items()}
        except (KeyError, ValueError) as error:
            raise InputError(
                f"The weights of {source.name} do not fit its config.json: {error} is unexpected."
            ) from None
    stored: dict[str, Any] = {}
    for path in source.weight_files():
        try:
            if path.suffix == ".bin":
                stored |= torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            else:
                file = safe_open(path, "pt")
                stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"Cannot read {path} ({first_line(error)}). Fetch the model again.") from error
    return stored


def hf_tensors(
    tensors: Iterable[tuple[str, Tensor]], family: str, dtype: torch.dtype = torch.float32
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor whole, as Hugging Face names and stores it. With sharded tensors every rank must iterate."""
    for own_name, tensor in tensors:
        name = hf_name(own_name, family)
        tensor = tensor.detach()
        if offset := _offset(name, family):
            tensor = tensor - offset
        # Each rank casts its own piece first, so that bfloat16 halves what is gathered.
        yield name, get_full_tensor(tensor.to(dtype))


def hf_weights(model: TreeTransformer, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    return hf_tensors(named_parameters(model).items(), model.hf_config.model_type, dtype)
