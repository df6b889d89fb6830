"""Deals an update's episodes out to the ranks as rows, and adds up what the rows give."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_rank, get_world_size
from torch import Tensor

from open_rl.model.parallel import reduce_across_replicas, reshard
from open_rl.model.products import accumulating_in_place
from open_rl.model.rows import Row, pack
from open_rl.model.transformer import TreeTransformer
from open_rl.rollout.batch import Episode


class MicroBatch:
    """One row. Tensors have an entry for each completion token.

    FSDP needs every rank in every pass, so a rank without a row of its own gets a filler: one masked token.
    """

    def __init__(self, episodes: list[Episode], device: torch.device) -> None:
        self.episodes, self._device = episodes, device
        self.row = Row([(episode.prompt, episode.completion) for episode in episodes] or [([0], [0])], device)
        self.lengths = [len(episode.completion) for episode in episodes]
        self.sequence = torch.repeat_interleave(torch.tensor(self.lengths or [1])).to(device)
        self.mask = self["loss_mask"].bool()

    def __getitem__(self, field: str) -> Tensor:
        return torch.cat([getattr(episode, field) for episode in self.episodes] or [torch.zeros(1)]).to(self._device)


Terms = tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]
"""By token: the loss; metrics to average like the loss; and metrics to average over tokens."""


@dataclass
class Dealer:
    pack_length: int
    group: dist.ProcessGroup | None
    device: torch.device
    denominator: str | float

    def _rows(self, episodes: list[Episode]) -> list[list[int]]:
        """Returns the indices of the episodes in each of this rank's rows. Every rank gets equally many rows."""
        ranks = get_world_size(self.group)
        rows = pack([(episode.prompt, episode.completion) for episode in episodes], self.pack_length, ranks)
        rows += [[]] * (-len(rows) % ranks)
        return rows[get_rank(self.group) :: ranks]

    @torch.no_grad()
    def compute(self, episodes: list[Episode], model: TreeTransformer, read: Callable[[Row], Tensor]) -> list[Tensor]:
        """Each episode's share of what `read` gives for the rows, on every rank."""
        found: dict[int, Tensor] = {}
        for members in self._rows(episodes):
            micro = MicroBatch([episodes[index] for index in members], self.device)
            pieces = read(micro.row).cpu().split(micro.lengths or [1])
            found |= {index: piece.clone() for index, piece in zip(members, pieces, strict=False)}
        reshard(model)
        found = {index: piece for share in all_gather_object(found, self.group) for index, piece in share.items()}
        return [found[index] for index in range(len(episodes))]

    def accumulate(
        self, episodes: list[Episode], terms_of: Callable[[MicroBatch], Terms], model: TreeTransformer | None = None
    ) -> dict[str, float]:
        """Adds the gradient of the episodes' loss, which no split into rows or ranks changes. Returns the metrics.

        Given the `model` that `terms_of` runs, its replicas all-reduce after the last row only.
        """
        tokens = sum(int(episode.loss_mask.sum()) for episode in episodes)
        sums: defaultdict[str, float] = defaultdict(float)
        rows = self._rows(episodes)
        for number, members in enumerate(rows, 1):
            micro = MicroBatch([episodes[index] for index in members], self.device)
            reduce_across_replicas(model, number == len(rows))
            losses, like_loss, by_token = terms_of(micro)
            if self.denominator == "sequence":
                lengths = torch.bincount(micro.sequence, micro.mask.float())[micro.sequence]
                divisor = (lengths * len(episodes))[micro.mask]
            else:
                divisor = torch.tensor(tokens if self.denominator == "token" else float(self.denominator))
            loss = (losses[micro.mask] / divisor).sum() * get_world_size(self.group)  # FSDP averages over ranks.
            with accumulating_in_place():
                loss.backward()
            for name, values in like_loss.items():
                sums[name] += (values.detach()[micro.mask] / divisor).sum().item()
            for name, values in by_token.items():
                sums[name] += values.detach()[micro.mask].sum().item() / tokens
            sums["batch/packed_tokens"] += len(micro.row) if micro.episodes else 0
        shares = all_gather_object(dict(sums), self.group)
        return {name: sum(share[name] for share in shares) for name in sums}
