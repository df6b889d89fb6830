"""What recurrent layers have in place of keys and values: a state of fixed size for each running sample."""

from collections import defaultdict

from torch import Tensor
from transformers import PreTrainedConfig

from open_rl.model.delta_net import state_bytes
from open_rl.model.families import recurrent_layers
from open_rl.model.recurrence import Advance, Inputs, State, TreeScan
from open_rl.model.tree import PrefixTree


def recurrent_bytes_per_sample(config: PreTrainedConfig) -> int:
    return sum(state_bytes(config) for _ in recurrent_layers(config))


class RecurrentCache:
    """The state after a prompt is kept from its prefill until its last sample has started."""

    def __init__(self, tree: PrefixTree, slots: int) -> None:
        leaves = {int(path[-1]) for path in tree.paths if len(path)}
        self._scans: dict[int, TreeScan] = defaultdict(lambda: TreeScan(tree.subtree_end, leaves))
        self._slots = slots
        self._states: dict[int, State] = {}
        """By layer, with a row for each slot."""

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
                self._write(layer, slot, scan.kept[leaf])

    def decode(self, layer: int, inputs: Inputs, advance: Advance) -> Tensor:
        """Takes each of the first slots one token further."""
        count = len(inputs[0])
        before = tuple(tensor[:count] for tensor in self._states[layer]) if layer in self._states else None
        outputs, after = advance(tuple(tensor[:, None] for tensor in inputs), before)
        self._write(layer, 0, after)
        return outputs[:, 0]

    def move(self, source: int, target: int) -> None:
        for state in self._states.values():
            for tensor in state:
                tensor[target] = tensor[source]

    def _write(self, layer: int, first_slot: int, state: State) -> None:
        if layer not in self._states:
            self._states[layer] = tuple(tensor.new_zeros(self._slots, *tensor.shape[1:]) for tensor in state)
        for held, tensor in zip(self._states[layer], state, strict=True):
            held[first_slot : first_slot + len(tensor)] = tensor
