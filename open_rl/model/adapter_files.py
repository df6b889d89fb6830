"""Adapters on disk, in PEFT's format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.errors import InputError, first_line
from open_rl.files import read_json
from open_rl.model.architecture import build_transformer
from open_rl.model.lora import Adapter, AdapterSpec, choose_targets
from open_rl.model.names import EMBEDDINGS
from open_rl.model.stored_form import is_beside_the_text, share_like_its_folder, text_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_BASE_COPY = ".base_layer.weight"
# The fields that are read, those that the stored tensors answer, and those that only training or saving reads.
_KNOWN_FIELDS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "inference_mode", "lora_dropout", "auto_mapping", "peft_version", "megatron_core"),
    *("qalora_group_size", "eva_config", "runtime_config"),
}
# Other ways to start, such as PiSSA, also change the base model.
_PLAIN_VALUES: dict[str, list] = {"bias": ["none"], "init_lora_weights": [True, "gaussian", "eva", "orthogonal"]}
# For the task CAUSAL_LM, PEFT would load the text part alone, where the adapter's names match no layer.
_FOR_MULTIMODAL = {
    "task_type": None,
    "auto_mapping": {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"},
    "exclude_modules": ".*(visual|vision_tower|vision_model|connector).*",
}


@dataclass(frozen=True)
class BaseName:
    """The model that an adapter belongs to."""

    name_or_path: str
    revision: str | None = None
    text_prefix: str | None = None
    """What the names of a multimodal model's text part begin with."""

    def own_name(self, name: str) -> str:
        """Returns what the base calls a layer of its text part."""
        return re.sub(r"^model\.", self.text_prefix, name) if self.text_prefix else name


@dataclass(frozen=True)
class StoredAdapter:
    """A folder whose adapter is known to fit its base model."""

    folder: Path
    spec: AdapterSpec

    @classmethod
    def open(cls, folder: Path, base: PreTrainedConfig) -> "StoredAdapter":
        config = _read_config(folder)
        tensors = _factors(folder)
        model = build_transformer(base, torch.float32)
        rank = config["r"]
        alpha = config["lora_alpha"] * (rank**0.5 if config.get("use_rslora") else 1)
        misfit = f"The adapter in {folder} does not fit its base model"
        layers = sorted({name.rpartition(".lora_")[0] or name for name in tensors})
        try:
            spec = AdapterSpec(rank, float(alpha), choose_targets(model, layers))
        except InputError as error:
            raise InputError(f"{misfit}. {error}") from None
        shapes = {}
        for name, layer in spec.layers_of(model).items():
            shapes[f"{name}.lora_A.weight"] = (rank, layer.in_features)
            shapes[f"{name}.lora_B.weight"] = (layer.out_features, rank)
        for name in sorted(shapes.keys() | tensors.keys()):
            found = tuple(tensors[name].shape) if name in tensors else None
            if found != shapes.get(name):
                raise InputError(f"{misfit}: the shape of {name} is {found}, and should be {shapes.get(name)}.")
        return cls(folder, spec)

    def load(self, device: torch.device, is_trained: bool = False) -> Adapter:
        return Adapter(self.spec, _factors(self.folder)).copy_to(device, is_trained)

    def check_base(self, stored: dict[str, Any]) -> None:
        """Refuses an adapter whose copy of the output layer differs from the base's. PEFT saves one if it adapts it."""
        for name, copy in _read_tensors(self.folder).items():
            if name.endswith(_BASE_COPY):
                own = stored.get(name.replace(_BASE_COPY, ".weight"), stored[EMBEDDINGS])[:]
                if not torch.equal(own.to(copy.dtype), copy):
                    raise InputError(f"The adapter in {self.folder} also changes {name}. Merge it with PEFT first.")


def base_of(folder: Path) -> BaseName:
    config = _read_config(folder)
    if not config.get("base_model_name_or_path") or not isinstance(config["base_model_name_or_path"], str):
        raise InputError(f"{folder / ADAPTER_CONFIG} has no usable base_model_name_or_path. Add it.")
    return BaseName(config["base_model_name_or_path"], config.get("revision"))


def write_adapter(adapter: Adapter, base: BaseName, folder: Path) -> None:
    """Writes the two files into a folder that exists."""
    spec = adapter.spec
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name_or_path,
        "revision": base.revision,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": 0.0,
        "target_modules": [base.own_name(target) for target in spec.targets],
        "bias": "none",
        **(_FOR_MULTIMODAL if base.text_prefix else {}),
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    tensors = {_PREFIX + base.own_name(name): value.detach().cpu() for name, value in adapter.parameters.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    share_like_its_folder(folder / ADAPTER_WEIGHTS)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    config = read_json(path)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{path} has peft_type {config.get('peft_type')}, and only LORA works. Merge it with PEFT.")
    for field, value in config.items():
        if value and field not in _KNOWN_FIELDS and value not in _PLAIN_VALUES.get(field, []):
            raise InputError(f"{path} sets {field} to {value!r:.60}, which is not supported. Merge it with PEFT first.")
    for field, kind in (("r", int), ("lora_alpha", int | float)):
        if not config.get(field) or not isinstance(config[field], kind):
            raise InputError(f"{path} has no usable {field}. Add it.")
    return config


def _factors(folder: Path) -> dict[str, Tensor]:
    """Returns the matrices A and B of the text part."""
    factors = {}
    for name, tensor in _read_tensors(folder).items():
        if is_beside_the_text(name):
            # PEFT gives a vision tower's layers of the same names an adapter too. Training on text leaves its B zero.
            changes_nothing = ".lora_A." in name or (".lora_B." in name and not tensor.any())
            if not changes_nothing:
                raise InputError(
                    f"The adapter in {folder} changes {name}, outside the text part, and exports would lose that. "
                    "Merge it with PEFT first."
                )
        elif not name.endswith(_BASE_COPY):
            factors[name] = tensor
    if not factors:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no adapter. Save it again.")
    return factors


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        return {
            text_name(name.removeprefix(_PREFIX)): tensor
            for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()
        }
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {folder / ADAPTER_WEIGHTS} ({first_line(error)}). Save the adapter again, as safetensors."
        ) from error
