"""One step of decoding: a new token for each running sample.

The plain step runs anywhere. On a GPU, launching its thousands of kernels would take far longer than they run, so there
a step of fixed shapes is recorded as a CUDA graph and replayed: one upload, one launch and one download a token.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_rl.devices.device import upload
from open_rl.devices.graphs import GraphRecorder
from open_rl.engines.embedded.kv_cache import KVCache
from open_rl.engines.embedded.layouts import DecodeLayout
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.engines.embedded.samples import RunningSample
from open_rl.model.experts import has_grouped_kernel
from open_rl.model.interface import PictureInputs, TreeModel
from open_rl.model.recurrence import Advance, Inputs
from open_rl.types import Sampling

_FEWEST_ROWS = 8


class Drawn(NamedTuple):
    """A step's result, on the device. Filler rows may follow those of the samples."""

    logits: Tensor
    choices: Tensor
    """As `draw_tokens` returns them."""
    routing: Tensor | None = None


def recording_routing(model: TreeModel, sampling: Sampling, tokens: Tensor) -> AbstractContextManager[Tensor | None]:
    return model.routers.recording(tokens) if model.routers and sampling.reports_routing else nullcontext()


class PlainStep:
    """Runs torch's operations one by one, for just the samples and tokens that are there."""

    def __init__(self, model: TreeModel, cache: KVCache, sampling: Sampling, has_rotary_shifts: bool = False) -> None:
        self.model = model
        self.cache = cache
        self.sampling = sampling
        self._has_rotary_shifts = has_rotary_shifts

    def __call__(self, running: list[RunningSample], uniforms: np.ndarray) -> Drawn:
        """Sample `i` is in slot `i`. Doing a step again gives the same result, if the first was a rehearsal."""
        device = self.cache.device
        shifts = upload(np.array([sample.rotary_shift for sample in running]), device)
        return self.draw(DecodeLayout(self.cache, running), upload(uniforms, device), shifts)

    def draw(self, layout: "DecodeLayout | _PagedLayout", uniforms: Tensor, rotary_shifts: Tensor) -> Drawn:
        pictures = None
        if self._has_rotary_shifts:
            pictures = PictureInputs(rotary_positions=(layout.positions + rotary_shifts.long()).expand(3, -1))
        with recording_routing(self.model, self.sampling, layout.tokens) as routing:
            logits = self.model(layout, lambda hidden, output_layer: output_layer(hidden), pictures)
        return Drawn(logits, draw_tokens(logits, uniforms.float(), self.sampling), routing)


class _PagedLayout:
    """One new token for each of a fixed number of rows. All that varies is in tensors on the device."""

    def __init__(self, cache: KVCache, places: Tensor, tokens: Tensor, positions: Tensor, rows: Tensor) -> None:
        self.tokens = tokens
        self.positions = positions
        self._cache = cache
        self._places = places
        self._rows = rows

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        from open_rl.model.kernels.paged_attention import paged_attention  # A CPU's torch comes without Triton.

        states = self._cache.states[layer]
        return paged_attention(q, k, v, states, self._places, self._rows, self.positions, scale, window)

    def recur(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        return self._cache.recurrent.decode(layer, inputs, advance, self._rows)


class _Graph(NamedTuple):
    inputs: Tensor
    """(5, rows): each row's token, position, slot, uniform number and rotary shift. float64 holds each exactly."""
    replay: Callable[[], Drawn]


def graph_rows(samples: int) -> int:
    """Returns the rows of the graph that decodes this many samples: the next power of two."""
    return max(_FEWEST_ROWS, 1 << (samples - 1).bit_length())


class ReplayedStep:
    """Replays a graph with at least a row for each sample. Filler rows read and write the cache's spare ones."""

    def __init__(self, plain: PlainStep, compiles: bool) -> None:
        self._plain = plain
        self._compiles = compiles
        self._cache = cache = plain.cache
        width = max(map(len, cache.tree.paths)) + cache.slot_tokens
        self._places = torch.full((cache.slots + 1, width), cache.spare_place, dtype=torch.int32, device=cache.device)
        """For each slot, the places of its sample's tokens. The last row is the fillers'."""
        self._slot_owners: list[RunningSample | None] = [None] * cache.slots
        self._recorder = GraphRecorder()
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, running: list[RunningSample], uniforms: np.ndarray) -> Drawn:
        count = len(running)
        rows = graph_rows(count)
        inputs = np.zeros((5, rows))
        inputs[0, :count] = [sample.last_token for sample in running]
        inputs[1, :count] = [sample.position for sample in running]
        inputs[2] = np.where(np.arange(rows) < count, np.arange(rows), self._cache.slots)
        inputs[3, :count] = uniforms
        inputs[4, :count] = [sample.rotary_shift for sample in running]
        for slot, sample in enumerate(running):
            if self._slot_owners[slot] is not sample:
                self._write_places(slot, sample)
        if rows not in self._graphs:
            self._graphs[rows] = self._record(upload(inputs, self._cache.device))
        graph = self._graphs[rows]
        graph.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        return graph.replay()

    def _write_places(self, slot: int, sample: RunningSample) -> None:
        own = self._cache.slot_start(slot) + sample.copied + np.arange(sample.max_tokens)
        places = np.concatenate([self._cache.prompt_places(sample.path), own], dtype=np.int32, casting="same_kind")
        self._places[slot, : len(places)].copy_(torch.from_numpy(places), non_blocking=True)
        self._slot_owners[slot] = sample

    def _record(self, inputs: Tensor) -> _Graph:
        model = self._plain.model

        def step() -> Drawn:
            model.compile_blocks(self._compiles)
            try:
                return self._plain.draw(_PagedLayout(self._cache, self._places, *inputs[:3].long()), *inputs[3:])
            finally:
                model.compile_blocks(False)  # Prefilling and the plain step must not depend on the compiler.

        if model.expert_load and not has_grouped_kernel(model.device, model.compute_dtype):
            return _Graph(inputs, step)  # It still spares the plain step's launches for each page of the prompts.
        with self._cache.recurrent.rehearsing():
            return _Graph(inputs, self._recorder.record(step))
