"""A training row: data packed as one prefix tree, with the places at which their targets are predicted."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from open_rl.devices.device import upload
from open_rl.model.interface import Layout, TreeModel
from open_rl.model.kernels.cpu_attention import TreeLayout
from open_rl.model.kernels.flex_attention import FlexLayout
from open_rl.model.logprobs import token_logprobs
from open_rl.model.lora import low_rank_of
from open_rl.model.tree import PrefixTree, build_tree
from open_rl.types import Datum


def build_layout(tree: PrefixTree, device: torch.device) -> Layout:
    return TreeLayout(tree, device) if device.type == "cpu" else FlexLayout(tree, device)


class Row:
    """Its results have an entry for each target, datum after datum."""

    def __init__(self, data: Sequence[Datum], device: torch.device) -> None:
        tree = build_tree([datum.tokens for datum in data])
        self.layout = build_layout(tree, device)
        self._length = len(tree)
        self.own_length = len(tree)
        """The tokens of this rank's layout that are no padding."""
        predictors = np.concatenate([path[datum.positions] for path, datum in zip(tree.paths, data, strict=True)])
        targets = np.concatenate([datum.targets for datum in data], dtype=np.int64)
        predictors, targets = self._own_share(predictors, targets)
        # Data that share a prefix may predict from the same token, which then goes through the vocabulary once.
        distinct, predictor_of_target = np.unique(predictors, return_inverse=True)
        self._predictors = upload(distinct, device)
        self._predictor_of_target = upload(predictor_of_target, device)
        self._targets = upload(targets, device)

    def __len__(self) -> int:
        return self._length

    def logprobs(self, model: TreeModel, temperature: float | Tensor) -> Tensor:
        return model(self.layout, lambda hidden, head: self._read(hidden, head, temperature, False)[0])

    def logprobs_and_entropy(self, model: TreeModel, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
        return model(self.layout, lambda hidden, head: self._read(hidden, head, temperature, True))

    def values(self, critic: TreeModel) -> Tensor:
        """Returns the value of the state before each target."""

        def readout(hidden: Tensor, head: nn.Linear) -> Tensor:
            states = hidden.index_select(0, self._predictors[self._predictor_of_target])
            # Not a matrix product, which autocast would round to bfloat16.
            return (states.float() * head.weight.float()).sum(-1) + head.bias.float()

        return critic(self.layout, readout)

    def _own_share(self, predictors: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return predictors, targets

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
