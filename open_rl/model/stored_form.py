"""How a model's files name and cut its weights, where that differs from the text model in transformers' memory.

A multimodal checkpoint has a prefix on the text model's names, and further tensors, such as its tower's. Experts are
stored one by one and computed as a stack. Exports undo all of this, so that they have the tensors of their source.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.errors import InputError
from open_rl.files import partial_file, read_json

FORM_FILE = "open_rl_tensors.json"
UNTRAINED_FILE = "open_rl_untrained.tensors"
VISION = "vision."
"""What the names of a vision tower's parameters begin with, in a Learner and in a checkpoint."""

# Vision towers and their projectors. Older files have one more level in Gemma's.
_TOWER = re.compile(
    r"(?:model\.|vision\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\.(?:vision_model\.)?"
)
_PREDICTS_SEVERAL_TOKENS = re.compile(r"(model\.)?mtp\.")
_RENAMED = {
    r"^(model\.language_model\.(model\.)?|language_model\.model\.|model\.text_model\.)": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.attention_layer_norm\.": ".input_layernorm.",
    r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
}
_EXPERT_PARTS = {"gate": ("gate_up_proj", 0), "up": ("gate_up_proj", 1), "down": ("down_proj", 0)}
_NO_EXPERT = -1


class _Place(NamedTuple):
    """Where a stored tensor lies in a parameter."""

    parameter: str
    expert: int = _NO_EXPERT
    """Its index in the stack, if there is one."""
    part: int = 0
    """Among tensors that are joined along their first dimension."""


def is_beside_the_text(stored_name: str) -> bool:
    """Whether the tensor is no part of the text model: a vision tower's, or one for multi-token prediction."""
    return bool(_TOWER.match(stored_name) or _PREDICTS_SEVERAL_TOKENS.match(stored_name))


def tower_name(stored_name: str) -> str | None:
    """Returns our name for a tensor of the vision tower, whichever version of transformers has named it."""
    match = _TOWER.match(stored_name)
    return f"{VISION}{match[1]}.{stored_name[match.end() :]}" if match else None


def text_prefix(family: str) -> str:
    """Returns what transformers and vLLM's loader call the text part of a multimodal model."""
    return "model.text_model." if family == "idefics3" else "model.language_model."


def text_name(stored_name: str) -> str:
    """Returns the name that a stored tensor has in the text model alone."""
    for pattern, replacement in _RENAMED.items():
        stored_name = re.sub(pattern, replacement, stored_name)
    return stored_name


def _place_of(stored_name: str) -> _Place:
    name = text_name(stored_name)
    if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
        parameter, part = _EXPERT_PARTS[match[3]]
        return _Place(f"{match[1]}.{parameter}", int(match[2]), part)
    if match := re.fullmatch(r"(.*)\.([qkv])_conv1d\.weight", name):
        return _Place(f"{match[1]}.conv1d.weight", part="qkv".index(match[2]))
    return _Place(name)


def _by_parameter(stored_names: Iterable[str]) -> dict[str, dict[int, list[str]]]:
    """Returns the stored names by parameter and expert, all in order."""
    found: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored_names, key=_place_of):
        if not is_beside_the_text(name):
            place = _place_of(name)
            found[place.parameter][place.expert].append(name)
    return found


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Returns the shape of a tensor, which may still be in its file."""
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())


class _Assembled:
    """A parameter that is stored in pieces. Like a slice of a safetensors file, it is read when it is indexed."""

    def __init__(self, pieces: dict[int, list[Any]]) -> None:
        self._pieces = pieces

    def __getitem__(self, index: slice) -> Tensor:
        joined = [torch.cat([piece[:] for piece in parts]) for parts in self._pieces.values()]
        return (joined[0] if _NO_EXPERT in self._pieces else torch.stack(joined))[index]


def as_parameters(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the files' tensors as the text model's parameters, still unread."""
    parameters = {}
    for parameter, names in _by_parameter(stored).items():
        pieces = {expert: [stored[name] for name in own] for expert, own in names.items()}
        if len({tuple(map(shape_of, parts)) for parts in pieces.values()}) > 1:
            raise InputError(f"The experts of {parameter} differ in their tensors or shapes. Fetch the model again.")
        is_stored_whole = len(pieces.get(_NO_EXPERT, ())) == 1
        parameters[parameter] = pieces[_NO_EXPERT][0] if is_stored_whole else _Assembled(pieces)
    return parameters


def write_form(stored: dict[str, Any], folder: Path) -> None:
    """Notes what `as_stored` needs, so that an export needs no source."""
    if all(_place_of(name) == _Place(name) and not is_beside_the_text(name) for name in stored):
        return
    rows = {name: shape_of(tensor)[0] for name, tensor in stored.items() if not is_beside_the_text(name)}
    (folder / FORM_FILE).write_text(json.dumps(rows))
    if untrained := {name: tensor[...].contiguous() for name, tensor in stored.items() if is_beside_the_text(name)}:
        _save_untrained(untrained, folder)


def keep_trained_tower(stored: dict[str, Any], folder: Path) -> None:
    """Where a run starts from a checkpoint whose tower was trained, that tower takes the place of the original."""
    if trained := {name: tensor[:] for name, tensor in stored.items() if name.startswith(VISION)}:
        _save_untrained(dict(_beside_the_text(folder, trained)), folder)


def _save_untrained(tensors: dict[str, Tensor], folder: Path) -> None:
    partial = partial_file(folder / UNTRAINED_FILE)  # The tensors may be mapped from the file that they replace.
    save_file(tensors, partial)
    share_like_its_folder(partial.replace(folder / UNTRAINED_FILE))


def share_like_its_folder(file: Path) -> None:
    """Lets those use the file who may use its folder. safetensors writes its files for the owner alone."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def _beside_the_text(model_files: Path, trained: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    if (model_files / UNTRAINED_FILE).exists():
        for name, tensor in load_file(model_files / UNTRAINED_FILE).items():
            yield name, trained.get(tower_name(name) or "", tensor)


def as_stored(parameters: Iterable[tuple[str, Tensor]], model_files: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters in the form that the model's source had, and then its other tensors."""
    rows = read_json(model_files / FORM_FILE) if (model_files / FORM_FILE).exists() else {}
    stored_names = _by_parameter(rows)
    trained_tower = {}
    for parameter, tensor in parameters:
        if parameter.startswith(VISION):
            trained_tower[parameter] = tensor
        elif parameter not in stored_names:
            yield parameter, tensor
        for expert, names in stored_names[parameter].items():
            pieces = (tensor if expert == _NO_EXPERT else tensor[expert]).split([rows[name] for name in names])
            # safetensors refuses tensors that share their memory.
            yield from ((name, piece.clone()) for name, piece in zip(names, pieces, strict=True))
    yield from _beside_the_text(model_files, trained_tower)


def as_vllm_reads(parameters: Iterable[tuple[str, Tensor]], config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters under names that vLLM loads. It takes experts as the stacks that they are."""
    for name, tensor in parameters:
        if config.model_type == "olmo_hybrid" and ".conv1d." in name:
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            for part, piece in zip("qkv", tensor.tensor_split([keys, 2 * keys]), strict=True):
                yield name.replace(".conv1d.", f".{part}_conv1d."), piece
        else:
            yield name, tensor
