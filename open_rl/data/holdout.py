"""Holds a share of the training prompts out, for eval."""

import logging

import numpy as np

from open_rl.data.examples import Examples
from open_rl.data.sources import short_name
from open_rl.errors import InputError

log = logging.getLogger(__name__)


def hold_out(parts: list[Examples], share: float | None) -> list[Examples]:
    """Takes the share out of each training source, and returns what it took as eval sources.

    The choice follows a hash of each prompt's text, over the whole source. So it is the same for any seed, model, order
    of rows or amount, and all copies of a prompt go the same way, also those in another source.
    """
    if share is None:
        return []
    held_digests = np.concatenate([_lowest_digests(part, share) for part in parts])
    held = []
    for part in parts:
        wanted = np.isin(part.column("prompt_digest"), held_digests) & part.kept
        if not wanted.any():
            raise InputError(f"holdout_share {share:g} holds out none of the rows of {part.name}. Raise it.")
        if wanted.sum() == part.kept.sum():
            raise InputError(f"holdout_share {share:g} leaves nothing of {part.name} to train on. Lower it.")
        held.append(part.split_off(wanted, "held_out" if len(parts) == 1 else f"held_out_{short_name(part.name)}"))
        log.info("%d rows of %s are held out for eval.", len(held[-1].rows), part.name)
    return held


def _lowest_digests(part: Examples, share: float) -> np.ndarray:
    distinct = np.unique(part.table["prompt_digest"].to_numpy())
    return distinct[: round(share * len(distinct))]
