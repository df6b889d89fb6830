"""A training row: samples packed as one prefix tree, with the places at which their completions are predicted."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from open_rl.model.attention import TreeLayout
from open_rl.model.blocks import Layout
from open_rl.model.flex_attention import FlexLayout
from open_rl.model.logprobs import token_logprobs
from open_rl.model.transformer import TreeTransformer
from open_rl.model.tree import PrefixTree, build_tree, split_into_rows

Pair = tuple[list[int], list[int]]
"""A prompt and its completion."""


def _inputs(pairs: Sequence[Pair]) -> list[list[int]]:
    # Nothing is predicted from a completion's last token.
    return [prompt + completion[:-1] for prompt, completion in pairs]


def pack(pairs: Sequence[Pair], pack_length: int, ranks: int = 1) -> list[list[int]]:
    """The indices of the pairs that go into each row."""
    return split_into_rows(_inputs(pairs), pack_length, ranks)


def build_layout(tree: PrefixTree, device: torch.device) -> Layout:
    return TreeLayout(tree, device) if device.type == "cpu" else FlexLayout(tree, device)


class Row:
    """Per-token results hold each completion's tokens in turn, in the order of `pairs`."""

    def __init__(self, pairs: Sequence[Pair], device: torch.device) -> None:
        tree = build_tree(_inputs(pairs))
        self.layout = build_layout(tree, device)
        self._length = len(tree)
        predictors = [path[len(prompt) - 1 :] for path, (prompt, _) in zip(tree.paths, pairs, strict=True)]
        self._predictors = torch.from_numpy(np.concatenate(predictors)).to(device)
        self._targets = torch.tensor([token for _, completion in pairs for token in completion], device=device)

    def __len__(self) -> int:
        return self._length

    def logprobs(self, model: TreeTransformer, temperature: float) -> Tensor:
        return model(self.layout, lambda hidden, head: self._read(hidden, head, temperature, False)[0])

    def logprobs_and_entropy(self, model: TreeTransformer, temperature: float) -> tuple[Tensor, Tensor]:
        return model(self.layout, lambda hidden, head: self._read(hidden, head, temperature, True))

    def values(self, critic: TreeTransformer) -> Tensor:
        """Of the state before each token."""

        def readout(hidden: Tensor, head: nn.Linear) -> Tensor:
            # Not a matrix product, which autocast would round to bfloat16.
            return (hidden.index_select(0, self._predictors).float() * head.weight.float()).sum(-1) + head.bias.float()

        return critic(self.layout, readout)

    def _read(self, hidden: Tensor, head: nn.Linear, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor]:
        return token_logprobs(hidden, head.weight, self._predictors, self._targets, temperature, with_entropy)
