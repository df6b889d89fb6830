"""A multimodal model's vision tower, with its projector. It turns a picture into embeddings for its tokens.

Like an adapter, it is no part of the sharded model. Every rank holds it whole, so a rank runs it just for the pictures
in its own rows. Each picture goes through it alone, so its embeddings never depend on what else is in the batch.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from open_rl.errors import InputError
from open_rl.model.kernels.cpu_layers import use_cpu_kernels
from open_rl.model.stored_form import VISION, tower_name
from open_rl.pictures.picture import Picture
from open_rl.pictures.processor import PictureProcessor

# In the host's memory. That holds a step of 256 pictures of 1,000 tokens each, for a 9B model in bfloat16.
_CACHE_BYTES = 2**31


def build_tower(processor: PictureProcessor) -> Any:
    """Returns transformers' model without its text part, on the meta device."""
    with torch.device("meta"):
        tower = AutoModelForImageTextToText.from_config(processor.config, dtype=torch.float32).model
    for name in ("language_model", "text_model"):
        if hasattr(tower, name):
            delattr(tower, name)
    return tower.eval().requires_grad_(False)


class VisionTower:
    """Computes and caches pictures' embeddings. It loads with the first picture, and is frozen until `train`."""

    def __init__(
        self,
        processor: PictureProcessor,
        open_tensors: Callable[[], dict[str, Any]],
        device: torch.device,
        compute_dtype: torch.dtype,
    ) -> None:
        """`open_tensors` gives the model's stored tensors, of which later ones win."""
        self.processor = processor
        self.trained: dict[str, nn.Parameter] = {}
        self.passes = 0
        self._open_tensors = open_tensors
        self._device = device
        self._dtype = compute_dtype
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._in_training: dict[str, tuple[Tensor, Tensor]] = {}
        """For each picture, the tower's output, and the copy of it in which its rows' gradients are added up."""

    def train(self, recomputes: bool) -> None:
        self._module.requires_grad_(True)
        self.trained = self._parameters()
        if recomputes:
            for part in self._module.children():
                if getattr(part, "supports_gradient_checkpointing", False):
                    part.train().gradient_checkpointing_enable({"use_reentrant": False})
                    part.disable_input_require_grads()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, value.detach()) for name, value in self._parameters().items())

    def embeddings(self, picture: Picture) -> Tensor:
        """Returns (tokens, d_model), for all of the picture's runs."""
        if self.trained and torch.is_grad_enabled():
            if picture.key not in self._in_training:
                output = self._run(picture)
                self._in_training[picture.key] = output, output.detach().requires_grad_()
            return self._in_training[picture.key][1]

        if picture.key not in self._cache:
            with torch.inference_mode(False), torch.no_grad():  # What sampling computes, training uses too.
                self._cache[picture.key] = self._run(picture).to("cpu", self._dtype)
            self._cached_bytes += self._cache[picture.key].nbytes
        self._cache.move_to_end(picture.key)
        while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[picture.key].to(self._device)

    def backward(self, still_needed: Collection[str] = ()) -> None:
        """Takes the gradient on into the tower, for the pictures that no later row has."""
        for key in [key for key in self._in_training if key not in still_needed]:
            output, copy = self._in_training.pop(key)
            if copy.grad is not None:
                output.backward(copy.grad)

    def note_an_update(self) -> None:
        if self.trained:
            self._cache.clear()
            self._cached_bytes = 0

    def _run(self, picture: Picture) -> Tensor:
        self.passes += 1
        pixels = {name: value.to(self._device) for name, value in self.processor.pixels_of(picture).items()}
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            output = self._module.get_image_features(**pixels, return_dict=True).pooler_output
        embeddings = torch.cat([each.flatten(0, -2) for each in output])
        if len(embeddings) != (tokens := sum(self.processor.run_lengths(picture))):
            raise InputError(
                f"The vision tower makes {len(embeddings)} tokens of a picture, and its processor {tokens}. "
                "Use the processor's files of the original model."
            )
        return embeddings

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {str(tower_name(name)): value for name, value in self._module.named_parameters()}

    @functools.cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _module(self) -> Any:
        tower = build_tower(self.processor).to_empty(device=self._device)
        # No file holds buffers such as RoPE's frequencies. transformers computes them in this way after loading.
        for part in tower.children():
            for module in part.modules():
                if any(True for _ in module.buffers(recurse=False)):
                    part._init_weights(module)

        stored = {tower_name(name): tensor for name, tensor in self._open_tensors().items()}
        for own_name, parameter in tower.named_parameters():
            name = str(tower_name(own_name))
            if name not in stored or (whole := stored[name][:]).shape != parameter.shape:
                raise InputError(
                    f"The weights in {self.processor.folder} do not fit its config.json: "
                    f"{name.removeprefix(VISION)} is missing, or has another shape."
                )
            parameter.copy_(whole)
        if self._device.type == "cpu":
            use_cpu_kernels(tower)
        return tower
