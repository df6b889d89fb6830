"""Runs inside vLLM's HTTP server: vLLM's route for token ids, with pictures as files.

That route takes either files, and then finds their places in the tokens itself, or finished pixels, which are tens of
megabytes for each sample. Here the trainer says where each picture is, and its own processor makes the pixels, once.
"""

import asyncio
import base64
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from starlette.requests import Request
from transformers import AutoConfig
from vllm.entrypoints.scale_out.token_in_token_out.api_router import generate
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItem

from open_rl.engines.vllm.wire import GENERATE_WITH_PICTURES
from open_rl.pictures.picture import Picture
from open_rl.pictures.processor import PROCESSORS, PictureProcessor, Pixels

_CACHE_BYTES = 2**30


class PictureRoute:
    """ASGI middleware that answers `GENERATE_WITH_PICTURES`, and passes all other requests on."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._processor: PictureProcessor | None = None
        self._tiles: OrderedDict[str, asyncio.Future[list[str]]] = OrderedDict()
        """For the latest pictures, each tile's pixels in vLLM's encoding."""

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["path"] != GENERATE_WITH_PICTURES:
            await self._app(scope, receive, send)
            return
        http = Request(scope, receive)
        self._processor = self._processor or _processor_of(http.app.state.engine_client)
        body = await http.json()
        runs = body.pop("runs")
        tiles = {key: await self._tiles_of(key, file) for key, file in body.pop("files").items()}
        # For vLLM each tile is a picture. Its prefix cache and its tower's go by these names.
        body["features"] = {
            "mm_hashes": {"image": [f"{key} {tile}" for _, _, key, tile in runs]},
            "mm_placeholders": {"image": [{"offset": start, "length": stop - start} for start, stop, _, _ in runs]},
            "kwargs_data": {"image": [tiles[key][tile] for _, _, key, tile in runs]},
        }
        if response := await generate(GenerateRequest.model_validate(body), http):  # None if the client has gone.
            await response(scope, receive, send)

    async def _tiles_of(self, key: str, file: str) -> list[str]:
        if key not in self._tiles:
            self._make_room()
            self._tiles[key] = asyncio.ensure_future(asyncio.to_thread(self._encode, file))
        self._tiles.move_to_end(key)
        return await asyncio.shield(self._tiles[key])

    def _make_room(self) -> None:
        """Forgets the pictures that have failed, and the oldest of those that do not fit the cache."""
        total = 0
        for key, tiles in reversed(list(self._tiles.items())):
            has_failed = tiles.done() and tiles.exception()
            if tiles.done() and not has_failed:
                total += sum(map(len, tiles.result()))
            if has_failed or total > _CACHE_BYTES:
                del self._tiles[key]

    def _encode(self, file: str) -> list[str]:
        assert self._processor is not None
        pixels = self._processor.pixels_of(Picture.of(base64.b64decode(file)))
        return [encode_mm_kwargs_item(_as_item(tile)) for tile in _by_tile(pixels)]


def _processor_of(engine: Any) -> PictureProcessor:
    folder = Path(engine.model_config.model)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return PROCESSORS[config.model_type](folder, config, engine.renderer.tokenizer, {})


def _by_tile(pixels: Pixels) -> list[Pixels]:
    """Returns each tile's inputs, under the names that vLLM's models have for them."""
    if "image_grid_thw" in pixels:
        return [pixels]
    tiles = pixels["pixel_values"].flatten(0, -4)
    by_tile = [{"pixel_values": tile[None], "num_patches": torch.ones(1, dtype=torch.long)} for tile in tiles]
    if "pixel_attention_mask" in pixels:
        for inputs, mask in zip(by_tile, pixels["pixel_attention_mask"].flatten(0, -3), strict=True):
            inputs["pixel_attention_mask"] = mask[None].bool()
    return by_tile


def _as_item(inputs: Pixels) -> MultiModalKwargsItem:
    """Pixels of several pictures are joined, and their sizes are stacked."""
    fields = {}
    for name, values in inputs.items():
        if name.startswith("pixel_"):
            kind = MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(values)]))
        else:
            kind = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
        (fields[name],) = kind.build_elems(name, values.contiguous())
    return MultiModalKwargsItem(fields)
