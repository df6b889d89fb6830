"""What recurrent layers have in place of keys and values: a state of fixed size for each running sample."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.model.delta_net import state_bytes
from open_rl.model.families import recurrent_layers
from open_rl.model.recurrence import Advance, Inputs, State, TreeScan
from open_rl.model.tree import PrefixTree


def recurrent_bytes_per_sample(config: PreTrainedConfig) -> int:
    return sum(state_bytes(config) for _ in recurrent_layers(config))


class RecurrentCache:
    """The running samples' states, and each prompt's from its prefill until its last sample has started."""

    def __init__(self, tree: PrefixTree, slots: int, device: torch.device) -> None:
        leaves = {int(path[-1]) for path in tree.paths if len(path)}
        self._scans: dict[int, TreeScan] = defaultdict(lambda: TreeScan(tree.subtree_end, leaves))
        self._slots = slots
        self._states: dict[int, State] = {}
        """By layer, with a row for each slot and then a spare one."""
        self._is_rehearsal = torch.zeros((), dtype=torch.bool, device=device)
        """On the device, where a CUDA graph can read it."""

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Within it, decoding leaves the slots' states as they are, so that the same step can be taken again."""
        before = self._is_rehearsal.clone()
        self._is_rehearsal.fill_(True)
        try:
            yield
        finally:
            self._is_rehearsal.copy_(before)

    def prefill(self, layer: int, start: int, inputs: Inputs, advance: Advance) -> Tensor:
        return self._scans[layer].run(start, inputs, advance)

    def start(self, slot: int, leaf: int) -> None:
        """Gives a slot the state after the token `leaf`, which is -1 for none. Samples start in the order of those."""
        for state in self._states.values():
            for tensor in state:
                tensor[slot] = 0
        for layer, scan in self._scans.items():
            scan.kept = {token: state for token, state in scan.kept.items() if token >= leaf}
            if leaf >= 0:
                for held, tensor in zip(self._held(layer, scan.kept[leaf]), scan.kept[leaf], strict=True):
                    held[slot] = tensor[0]

    def decode(self, layer: int, inputs: Inputs, advance: Advance, slots: Tensor | None = None) -> Tensor:
        """Takes each of these slots one token further. Unless they are given, they are the first ones."""
        count = len(inputs[0])
        chosen = slice(count) if slots is None else slots
        before = tuple(tensor[chosen] for tensor in self._states[layer]) if layer in self._states else None
        outputs, after = advance(tuple(tensor[:, None] for tensor in inputs), before)
        if slots is None:
            slots = torch.arange(count, device=outputs.device)
        written = slots.masked_fill(self._is_rehearsal, self._slots)
        for held, tensor in zip(self._held(layer, after), after, strict=True):
            held.index_copy_(0, written, tensor.to(held.dtype))
        return outputs[:, 0]

    def move(self, source: int, target: int) -> None:
        for state in self._states.values():
            for tensor in state:
                tensor[target] = tensor[source]

    def _held(self, layer: int, example: State) -> State:
        if layer not in self._states:
            self._states[layer] = tuple(tensor.new_zeros(self._slots + 1, *tensor.shape[1:]) for tensor in example)
        return self._states[layer]
