"""Gives a small model longer training rows than the usual ones, with which its GPU would wait for the host."""

import dataclasses
from typing import TYPE_CHECKING

from open_rl.model.families import block_weights

if TYPE_CHECKING:
    from open_rl.run.plan import Plan

# The host takes about 5 ms to launch a block's forward and backward pass, in which time an H100 computes this much.
_BUSY_FLOP = 2e12
_LONGEST_ROW = 20_000
_MEMORY_SHARE = 0.5  # This leaves room for the estimate's error, and for an engine on the same GPU.


def with_longer_rows(plan: "Plan", gpu_bytes: int) -> "Plan":
    """Doubles `pack_length` until a row keeps the GPU busy, as far as its memory allows."""
    flop_per_token = 6 * block_weights(plan.source.config)
    busy_tokens = min(_BUSY_FLOP / flop_per_token, _LONGEST_ROW)
    while 0 < 2 * plan.row_tokens <= busy_tokens:
        doubled = 2 * (plan.config.learner.pack_length or 0)
        longer = dataclasses.replace(plan, config=plan.config.with_values(pack_length=doubled))
        if sum(longer.memory().values()) > _MEMORY_SHARE * gpu_bytes:
            break
        plan = longer
    return plan
