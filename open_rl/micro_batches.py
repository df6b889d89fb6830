"""Deals a batch's episodes out to the ranks, as rows."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.model.rows import Row, pack
from open_rl.rollout.batch import Episode

# FSDP needs every rank in every forward and backward pass, so a rank without a row of its own computes this one.
_FILLER = Episode([0], [0], torch.zeros(1, dtype=torch.bool), torch.zeros(1), torch.zeros(1))


class MicroBatch:
    """One row. Tensors have an entry for each completion token."""

    def __init__(self, episodes: list[Episode], members: list[int], device: torch.device) -> None:
        self.members = members
        packed = [episodes[index] for index in members] or [_FILLER]
        self.row = Row([(episode.prompt, episode.completion) for episode in packed], device)
        self.lengths = [len(episode.completion) for episode in packed]
        self.sequence = torch.repeat_interleave(torch.tensor(self.lengths)).to(device)
        self.mask, self.sampler_logprobs, self.advantages = (
            torch.cat([getattr(episode, name) for episode in packed]).to(device)
            for name in ("loss_mask", "sampler_logprobs", "advantages")
        )


def micro_batches(
    episodes: list[Episode], pack_length: int, group: dist.ProcessGroup | None, device: torch.device
) -> Iterator[MicroBatch]:
    """This rank's rows. Every rank gets equally many."""
    ranks = get_world_size(group)
    rows = pack([(episode.prompt, episode.completion) for episode in episodes], pack_length, ranks)
    rows += [[]] * (-len(rows) % ranks)
    return (MicroBatch(episodes, members, device) for members in rows[get_rank(group) :: ranks])
