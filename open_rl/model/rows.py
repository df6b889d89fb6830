"""A training row: data packed as one prefix tree, with the places at which their targets are predicted."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from open_rl.devices.device import upload
from open_rl.model.interface import Layout, Readout, TreeModel
from open_rl.model.kernels.cpu_attention import TreeLayout
from open_rl.model.kernels.flex_attention import FlexLayout
from open_rl.model.logprobs import token_logprobs
from open_rl.model.lora import low_rank_of
from open_rl.model.routing import OWN_CHOICE
from open_rl.model.tree import PrefixTree, build_tree
from open_rl.model.tree_pictures import TreePictures
from open_rl.model.vision import VisionTower
from open_rl.model.whole_logits import summarise_logits
from open_rl.types import Datum, pictures_of

TargetSummary = Callable[[Tensor, np.ndarray], Tensor]
"""Given the log-probs (targets, vocabulary) at some targets, and those targets' indices, returns (targets, numbers)."""


def build_layout(tree: PrefixTree, device: torch.device, skipped: int = 0) -> Layout:
    """Returns the device's layout. The first `skipped` tokens are only attended to: they have keys but no queries."""
    return (TreeLayout if device.type == "cpu" else FlexLayout)(tree, device, skipped)


class TrunkUse(NamedTuple):
    """What a row does about the tokens that it shares with the other rows."""

    skipped: int
    """How many of its first tokens it leaves out."""
    attended: Callable[[int, str, Tensor], Tensor]
    """Given the layer, "keys" or "values", and the row's own, returns those of the whole tree."""


class _TrunkLayout:
    """A layout whose keys and values go through a `TrunkUse`."""

    def __init__(self, inner: Layout, trunk: TrunkUse) -> None:
        self.tokens = inner.tokens
        self.positions = inner.positions
        self._inner = inner
        self._attended = trunk.attended

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        k = self._attended(layer, "keys", k)
        v = self._attended(layer, "values", v)
        return self._inner.attend(layer, q, k, v, scale, window)


def _routing_of(tree: PrefixTree, data: Sequence[Datum]) -> np.ndarray | None:
    given = [(path, datum.routing) for path, datum in zip(tree.paths, data, strict=True) if datum.routing is not None]
    if not given:
        return None
    routing = np.full((len(tree), *given[0][1].shape[1:]), OWN_CHOICE, np.int16)
    for path, own in given:
        routing[path] = own
    return routing


class Row:
    """Data that go through the model in one pass. Its results have an entry for each target, datum after datum."""

    def __init__(
        self,
        data: Sequence[Datum],
        device: torch.device,
        trunk: TrunkUse | None = None,
        tower: VisionTower | None = None,
    ) -> None:
        tree = build_tree([datum.tokens for datum in data])
        self._pictures = TreePictures.of(tree, pictures_of(data), tower)
        self._routing = _routing_of(tree, data)
        skipped = trunk.skipped if trunk else 0
        self.layout = build_layout(tree, device, skipped)
        if trunk:
            self.layout = _TrunkLayout(self.layout, trunk)
        self._length = len(tree) - skipped
        self._first_token = skipped
        """The index in the tree of the first token in this rank's layout."""
        self.own_length = self._length
        """The tokens of this rank's layout that are no padding."""
        # A target's predictor is the token whose hidden state gives its logits.
        predictors = np.concatenate([path[datum.positions] for path, datum in zip(tree.paths, data, strict=True)])
        targets = np.concatenate([datum.targets for datum in data], dtype=np.int64)
        predictors, self._own_targets = self._own_share(predictors - skipped)
        # Data that share a prefix may predict from the same token, which then goes through the vocabulary once.
        distinct, predictor_of_target = np.unique(predictors, return_inverse=True)
        self._predictors = upload(distinct, device)
        self._predictor_of_target = upload(predictor_of_target, device)
        self._targets = upload(targets[self._own_targets], device)

    def __len__(self) -> int:
        return self._length

    def run(self, model: TreeModel, readout: Readout) -> Any:
        if model.routers:
            model.routers.replayed = self._own_routing(model.device)
        if self._pictures is None:
            return model(self.layout, readout)
        indices = self._first_token + np.arange(len(self.layout.tokens))
        return model(self.layout, readout, self._pictures.inputs(indices, model.device))

    def logprobs(self, model: TreeModel, temperature: float | Tensor) -> Tensor:
        return self.run(model, lambda hidden, head: self._read(hidden, head, temperature, with_entropy=False)[0])

    def logprobs_and_entropy(self, model: TreeModel, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
        return self.run(model, lambda hidden, head: self._read(hidden, head, temperature, with_entropy=True))

    def summarise(self, model: TreeModel, temperature: float | Tensor, summary: TargetSummary) -> Tensor:
        """Returns `summary` of each target's log-probs, for what needs the whole vocabulary at once."""

        def of_logits(logits: Tensor, rows: slice) -> Tensor:
            return summary(logits.log_softmax(dim=-1), self._own_targets[rows])

        def readout(hidden: Tensor, head: nn.Linear) -> Tensor:
            states = hidden.index_select(0, self._predictors[self._predictor_of_target])
            states = states / (temperature[:, None] if isinstance(temperature, Tensor) else temperature)
            return summarise_logits(states, head.weight, low_rank_of(head), of_logits)

        return self.run(model, readout)

    def values(self, critic: TreeModel) -> Tensor:
        """Returns the value of the state before each target."""

        def readout(hidden: Tensor, head: nn.Linear) -> Tensor:
            states = hidden.index_select(0, self._predictors[self._predictor_of_target])
            # Not a matrix product, which autocast would round to bfloat16.
            return (states.float() * head.weight.float()).sum(-1) + head.bias.float()

        return self.run(critic, readout)

    def _own_routing(self, device: torch.device) -> Tensor | None:
        if self._routing is None:
            return None
        own = self._routing[self._first_token :][: len(self.layout.tokens)]
        padding = ((0, len(self.layout.tokens) - len(own)), (0, 0), (0, 0))
        return upload(np.pad(own, padding, constant_values=OWN_CHOICE), device)

    def _own_share(self, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns this rank's predictors, and the indices of their targets."""
        return predictors, np.arange(len(predictors))

    def _read(
        self, hidden: Tensor, head: nn.Linear, temperature: float | Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        states = hidden.index_select(0, self._predictors)
        index = self._predictor_of_target
        if isinstance(temperature, Tensor):  # One for each target, so targets cannot share a projection.
            states = states.index_select(0, index) / temperature[:, None]
            index = torch.arange(len(index), device=index.device)
            temperature = 1.0
        return token_logprobs(states, head.weight, index, self._targets, temperature, with_entropy, low_rank_of(head))
