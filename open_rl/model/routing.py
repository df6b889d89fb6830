"""Router replay: the sampler notes which experts each token passes, and the trainer uses the same.

A router picks the few best of many experts, so a rounding error can swap one for another, and change a log-prob by far
more than rounding does. A routing is (tokens, blocks, experts per token). A block without experts has zeros.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from olmo_core.distributed.utils import get_world_size
from torch import Tensor, nn

OWN_CHOICE = -1
"""In a routing that is replayed, for a token that has none, such as padding."""


class Routers:
    """Records and replays the choices of a model's routers, through a hook on each.

    A router returns its logits, the gates of the experts that it has chosen, and their numbers.
    """

    def __init__(self, by_block: dict[int, nn.Module], blocks: int, experts: int, per_token: int) -> None:
        self.shape = (blocks, per_token)
        self.experts = experts
        self.replayed: Tensor | None = None
        """The routing of the current row. It stays set for the backward pass, which may compute the blocks again."""
        self._recorded: Tensor | None = None
        self._is_counting = False
        self._counts: Tensor | None = None
        for block, router in by_block.items():
            router.register_forward_hook(functools.partial(self._after_router, block))

    def zeros(self, tokens: int) -> np.ndarray:
        return np.zeros((tokens, *self.shape), np.min_scalar_type(self.experts - 1))

    @contextlib.contextmanager
    def recording(self, tokens: Tensor) -> Iterator[Tensor]:
        """Yields the routing of these tokens, which the forward pass fills in."""
        self._recorded = tokens.new_zeros(len(tokens), *self.shape, dtype=torch.int16)
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    def take_metrics(self, device: torch.device) -> dict[str, float]:
        """Returns how often the routers would have chosen otherwise, since the last call. Every rank must call this."""
        counts = torch.zeros(2, dtype=torch.int64, device=device) if self._counts is None else self._counts
        self._counts = None
        if get_world_size() > 1:
            dist.all_reduce(counts)
        differing, replayed = counts.tolist()
        return {"experts/rerouted_share": differing / replayed} if replayed else {}

    def _after_router(self, block: int, router: nn.Module, inputs: tuple[Tensor], output: tuple) -> tuple:
        own_logits, own_gates, own_choice = output
        if self._recorded is not None:
            self._recorded[:, block] = own_choice
        if self.replayed is None:
            return output
        given = self.replayed[:, block].long()
        is_given = given[:, 0] != OWN_CHOICE
        chosen = torch.where(is_given[:, None], given, own_choice)
        if self._is_counting:
            differs = (chosen.sort().values != own_choice.sort().values).any(1)
            counts = torch.stack([differs.sum(), is_given.sum()])
            self._counts = counts if self._counts is None else self._counts + counts

        # The gates are the trainer's own, so that the router still learns.
        logits = F.linear(inputs[0].flatten(0, -2), router.get_parameter("weight")).float()
        if getattr(router, "norm_topk_prob", True):
            gates = logits.gather(1, chosen).softmax(-1)
        else:
            gates = logits.softmax(-1).gather(1, chosen)
        return own_logits, gates.to(own_gates.dtype), chosen
