"""Computes the trunk, which is the tokens that all data start with, once for all of a rank's rows.

A first pass without gradients keeps the trunk's keys and values. Rows then leave the trunk out and attend to those,
which gather their gradient. The last row includes the trunk again, and takes that gradient on to the weights. So every
pass is an ordinary one, as FSDP and checkpointing need, and the result is that of rows which each hold the trunk.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from open_rl.learner.micro_batch import MicroBatch
from open_rl.model.families import kv_bytes_per_token, recurrent_layers
from open_rl.model.interface import TreeModel
from open_rl.model.rows import TrunkUse
from open_rl.types import Datum, shared_length

# Starting the first pass takes as long as training on about this many tokens.
_PASS_COST = 128
_GPU_PASS_COST = 4096
# For the keys and values and their gradients, in float32. What is shared beyond that stays in each row.
_MOST_BYTES = 2**29


def find_trunk(data: Sequence[Datum], rows_per_rank: int, model: TreeModel) -> np.ndarray | None:
    """Returns the trunk's tokens, unless it would save no time."""
    config = model.hf_config
    if rows_per_rank < 2 or recurrent_layers(config):
        return None
    trunk = data[0].tokens[: _MOST_BYTES // (2 * kv_bytes_per_token(config, torch.float32))]
    if len(in_pictures := np.flatnonzero(trunk < 0)):  # The first pass has no tower, and gives that no gradient.
        trunk = trunk[: in_pictures[0]]
    for datum in data:
        # Nothing can be predicted from a token that a row leaves out.
        trunk = trunk[: min(datum.positions.min(), shared_length(trunk, datum.tokens))]
    saved = (rows_per_rank - 1) * len(trunk)
    first_pass = len(trunk) / 3 + (_PASS_COST if model.device.type == "cpu" else _GPU_PASS_COST)
    return trunk if saved > first_pass else None


def micro_batches(rows: Sequence[list[Datum]], model: TreeModel, trunk: np.ndarray | None) -> Iterator[MicroBatch]:
    """Yields each row's micro-batch. Its backward pass, if any, must be done before the next is taken."""
    if trunk is None:
        yield from (MicroBatch(row, model) for row in rows)
        return
    states = _TrunkStates(len(trunk))
    routing = next((datum.routing[: len(trunk)] for row in rows for datum in row if datum.routing is not None), None)
    with torch.no_grad():
        # A datum's row holds the prompt and all but the last token of the completion, so this one is just the trunk.
        only_the_trunk = dataclasses.replace(Datum.of(trunk, [0]), routing=routing)
        MicroBatch([only_the_trunk], model, TrunkUse(0, states.keep)).run_blocks()
    model.reshard_all()

    filled = [row for row in rows if row]
    for row in rows:
        if not row:  # A filler has no trunk.
            yield MicroBatch(row, model)
        elif row is filled[-1]:
            yield MicroBatch(row, model, TrunkUse(0, states.pass_gradient_on))
        else:
            yield MicroBatch(row, model, TrunkUse(len(trunk), states.prepend))


class _TrunkStates:
    """The trunk's keys and values, and the gradient that the rows add up for them.

    Each method is given a layer's keys or values, (tokens, heads, head_dim), and returns what is attended to.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._kept: dict[tuple[int, str], Tensor] = {}

    def keep(self, layer: int, kind: str, states: Tensor) -> Tensor:
        # In float32, since many rows' gradients are added up. A GPU's row ends in padding.
        self._kept[layer, kind] = states[: self._length].to(torch.float32, copy=True).requires_grad_()
        return states

    def prepend(self, layer: int, kind: str, states: Tensor) -> Tensor:
        kept = self._kept[layer, kind]
        if not states.requires_grad:
            # Or FSDP would gather a frozen block for this row's backward pass, and not for the other ranks' rows.
            kept = kept.detach()
        return torch.cat([kept.to(states.dtype), states])

    def pass_gradient_on(self, layer: int, kind: str, states: Tensor) -> Tensor:
        gathered = self._kept[layer, kind].grad
        if gathered is None or not states.requires_grad:
            return states
        padding = (0, 0, 0, 0, 0, len(states) - self._length)
        states.register_hook(lambda own: (own + F.pad(gathered, padding)).to(own.dtype))
        return states
