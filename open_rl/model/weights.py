"""Moves weights between Hugging Face files and the model, one tensor at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from olmo_core.distributed.utils import get_full_tensor
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from open_rl.errors import InputError, first_line
from open_rl.model.architecture import build_transformer
from open_rl.model.checkpoint_files import load_tensors, stored_tensors
from open_rl.model.delta_net import warn_of_slow_kernels
from open_rl.model.interface import TreeModel
from open_rl.model.kernels.cpu_layers import use_cpu_kernels
from open_rl.model.lora import Adapter
from open_rl.model.names import EMBEDDINGS, hf_name, named_parameters, norm_offset
from open_rl.model.self_check import check_against_transformers
from open_rl.model.source import ModelSource
from open_rl.model.stored_form import UNTRAINED_FILE, as_parameters
from open_rl.model.vision import VisionTower
from open_rl.model.wrapped import WrappedModel


def load_model(
    source: ModelSource,
    device: torch.device,
    compute_dtype: torch.dtype,
    prepare: Callable[[TreeModel], None] | None = None,
    as_critic: bool = False,
    as_base: bool = False,
) -> TreeModel:
    """Builds the model, and fills it with the source's weights.

    `prepare` may shard the model before it has any memory. Each rank then keeps only its share of each tensor.

    The base of adapters is frozen, and holds its matrices in `compute_dtype`. Any other model holds float32, and has
    the source's adapter, if there is one, merged into it.
    """
    stored = open_weights(source)
    adapter = source.adapter.load(torch.device("cpu")) if source.adapter and not as_base else None
    if adapter and adapter.spec.has_head:
        source = source.as_merged()
        stored.setdefault("lm_head.weight", stored[EMBEDDINGS])
    model = build_transformer(source.config, compute_dtype, as_critic)
    if as_base:
        model.requires_grad_(False)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.data.to(compute_dtype)
    if device.type == "cpu":
        use_cpu_kernels(model)
    warn_of_slow_kernels(source.config, device)
    if prepare:
        prepare(model)
    if as_critic:
        _use_value_head(stored, source)
    _load_weights(model, stored, source, device, adapter)
    if isinstance(model, WrappedModel) and not as_critic:
        check_against_transformers(model, source.name)
    if source.processor:
        model.vision = VisionTower(source.processor, lambda: _with_untrained(source), device, compute_dtype)
    return model


def _with_untrained(source: ModelSource) -> dict[str, Any]:
    """Returns all stored tensors. A checkpoint holds only the trained ones, and the rest is among its model files."""
    untrained = source.folder / UNTRAINED_FILE
    return (load_file(untrained) if source.checkpoint and untrained.is_file() else {}) | open_files(source)


def _use_value_head(stored: dict[str, Any], source: ModelSource) -> None:
    """A classifier's head becomes the output layer. A language model's gives way to one that starts at zero."""
    stored["lm_head.weight"] = stored.pop("score.weight", torch.zeros(1, source.config.hidden_size))
    stored["lm_head.bias"] = stored.pop("score.bias", torch.zeros(1))
    if (outputs := len(stored["lm_head.weight"][:])) != 1:
        raise InputError(f"{source.name} has {outputs} outputs, and a critic has one. Use a model with num_labels 1.")


@torch.no_grad()
def _load_weights(
    model: TreeModel, stored: dict[str, Any], source: ModelSource, device: torch.device, adapter: Adapter | None
) -> None:
    """Fills a model from the meta device with the source's weights."""
    family = source.config.model_type
    model.to_empty(device=device)
    model.settle_on(device)
    if model.tie_word_embeddings:
        head = stored.pop("lm_head.weight", None)
        if head is not None and not torch.equal(head[:], stored[EMBEDDINGS][:]):
            raise InputError(
                f"{source.name} sets tie_word_embeddings, but its lm_head differs from its embeddings. "
                "Set tie_word_embeddings to false in its config.json."
            )
    parameters = {hf_name(name, family): value for name, value in named_parameters(model).items()}
    mismatch = f"The weights of {source.name} do not fit its config.json"
    if differing := sorted(name for name in stored.keys() ^ parameters.keys() if "rotary_emb" not in name):
        raise InputError(f"{mismatch}: {differing[0]} is {'unexpected' if differing[0] in stored else 'missing'}.")
    for name, parameter in parameters.items():
        whole = stored[name][:].float()
        if whole.shape != parameter.shape:
            raise InputError(f"{mismatch}: {name} has shape {tuple(whole.shape)}, not {tuple(parameter.shape)}.")
        if not source.checkpoint and (offset := norm_offset(name, family)):
            whole = whole + offset
        is_value_head = name == "lm_head.weight" and len(whole) == 1
        fill(parameter, adapter.merged(name, whole) if adapter and not is_value_head else whole)


@torch.no_grad()
def fill(parameter: Tensor, whole: Tensor) -> None:
    if isinstance(parameter, DTensor):
        whole = distribute_tensor(
            whole.to(parameter.dtype), parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    parameter.copy_(whole)


def open_weights(source: ModelSource) -> dict[str, Any]:
    """Returns each parameter by its name in transformers. It is read only when it is sliced."""
    stored = as_parameters(open_files(source))
    if source.config.tie_word_embeddings and "lm_head.weight" in stored:
        stored.setdefault(EMBEDDINGS, stored["lm_head.weight"])
    if source.adapter:
        source.adapter.check_base(stored)
    return stored


def source_weights(source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of the source's files in float32, as Hugging Face stores them, without any adapter."""
    for name, tensor in open_weights(source).items():
        is_tied_head = name == "lm_head.weight" and source.config.tie_word_embeddings
        if "rotary_emb" in name or is_tied_head:
            continue
        offset = norm_offset(name, source.config.model_type) if source.checkpoint else 0.0
        yield name, tensor[:].float() - offset


def open_files(source: ModelSource) -> dict[str, Any]:
    """Returns the tensors as the files name them. A checkpoint's get the names that they have in transformers."""
    if source.checkpoint:
        try:
            family = source.config.model_type
            return {hf_name(name, family): tensor for name, tensor in stored_tensors(source.checkpoint).items()}
        except InputError:
            raise
        except (KeyError, ValueError) as error:
            raise InputError(
                f"The weights of {source.name} do not fit its config.json: {error} is unexpected."
            ) from None
    stored: dict[str, Any] = {}
    for path in source.weight_files():
        try:
            if path.suffix == ".bin":
                stored |= load_tensors(path)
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
        if offset := norm_offset(name, family):
            tensor = tensor - offset
        # Each rank casts its own piece first, so that bfloat16 halves what is gathered.
        yield name, get_full_tensor(tensor.to(dtype))


def hf_weights(model: TreeModel, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    return hf_tensors(named_parameters(model).items(), model.hf_config.model_type, dtype)
