"""Keeps what is evaluated on out of what is trained on."""

import logging
from collections import Counter
from collections.abc import Callable

import numpy as np

from open_rl.data.examples import Examples
from open_rl.data.mixer import mixers_of
from open_rl.data.sameness import RowUse
from open_rl.data.settings import OWN_TASKS, DataSettings
from open_rl.data.sources import GivenRows, short_name
from open_rl.errors import InputError

log = logging.getLogger(__name__)

_Digests = Callable[[Examples], np.ndarray]
"""Gives a digest for each of a part's rows. Rows that share one are the same."""


def read_parts(
    settings: DataSettings, with_training: bool = True, own_tasks: Callable[[], list[dict]] | None = None
) -> tuple[list[Examples], list[Examples]]:
    """Returns the training sources and the eval sources. Parts of one source are disjoint, as far as they fit.

    `own_tasks` gives the rows of the source that stands for an environment's tasks.
    """
    mix, eval_mix = mixers_of(settings)
    for ingredient in mix + eval_mix:
        if own_tasks and isinstance(ingredient.source, str) and ingredient.source == OWN_TASKS:
            ingredient.source = GivenRows(OWN_TASKS, own_tasks)
    taken: Counter[str] | None = Counter() if settings.hold_out_eval else None
    # The eval chooses first, so that it is the same benchmark whatever is trained on.
    eval_parts = [Examples(each, settings, taken, is_eval=True) for each in eval_mix]
    return [Examples(each, settings, taken) for each in mix if with_training], eval_parts


def hold_out(
    parts: list[Examples], eval_parts: list[Examples], settings: DataSettings, use: RowUse, for_training: bool = True
) -> list[Examples]:
    """Takes the eval's rows out of the training `parts`. Returns the further eval sources of `holdout_share`.

    Two rows are the same if they are written alike, or if the run makes the same of both. The share is chosen by the
    first alone, so that it does not depend on the model.
    """
    same_by = "row_digest" if use.are_played else "prompt_digest"
    written = _as_written(use.are_played)
    given = _as_given(use, use.are_played)
    benchmarks = []
    if settings.hold_out_eval and parts:
        benchmarks = _benchmarks(parts, eval_parts, (written, written), (given, given))
    _give_up_shared_rows(parts, benchmarks, written, written)
    held = _split_off_share(parts, settings.holdout_share, same_by) if settings.holdout_share and parts else []
    if settings.hold_out_eval and for_training:
        _give_up_shared_rows(parts, benchmarks + held, given, given)
    return held


def leave_to_another_task(parts: list[Examples], use: RowUse, eval_parts: list[Examples], eval_use: RowUse) -> None:
    """Takes the rows of one task's eval out of the training `parts` of another."""
    if not parts:
        return
    with_columns = use.are_played or eval_use.are_played
    written = _as_written(with_columns)
    ways = [(written, written), (_as_given(use, with_columns), _as_given(eval_use, with_columns))]
    benchmarks = _benchmarks(parts, eval_parts, *ways)
    for of_training, of_eval in ways:
        _give_up_shared_rows(parts, benchmarks, of_training, of_eval)


def _as_written(with_columns: bool) -> _Digests:
    """Compares rows by what the source has."""
    return lambda part: part.column("row_digest" if with_columns else "prompt_digest")


def _as_given(use: RowUse, with_columns: bool) -> _Digests:
    """Compares rows by what the run makes of them, such as their tokens."""
    return lambda part: use.digests(part, with_columns)


def _distinct(parts: list[Examples], digests: _Digests) -> np.ndarray:
    return np.unique(np.concatenate([digests(part)[part.kept] for part in parts]))


def _benchmarks(parts: list[Examples], eval_parts: list[Examples], *ways: tuple[_Digests, _Digests]) -> list[Examples]:
    """Returns the eval's sources but those that are the whole training set, which is evidently meant.

    Each of the `ways` to compare rows has the digests for training rows, and those for eval rows.
    """
    others = eval_parts
    for of_training, of_eval in ways:
        if not others:
            break
        trained = _distinct(parts, of_training)
        others = [part for part in others if not np.array_equal(_distinct([part], of_eval), trained)]
        if others and np.array_equal(_distinct(others, of_eval), trained):
            others = []
    if len(others) < len(eval_parts):
        log.info("The eval includes the whole training set, so that much of it is not held out.")
    return others


def _give_up_shared_rows(
    parts: list[Examples], eval_parts: list[Examples], of_training: _Digests, of_eval: _Digests
) -> None:
    if not eval_parts:
        return
    evaluated = _distinct(eval_parts, of_eval)
    for part in parts:
        shared = np.isin(of_training(part), evaluated) & part.kept
        if shared.sum() == part.kept.sum():
            raise InputError(
                f"Every training row of {part.name} is in the eval too. Give the eval an amount or other rows, or use "
                "holdout_share. To evaluate on rows that are trained on, set hold_out_eval false."
            )
        if shared.any():
            part.give_up(shared)
            log.info("%d rows of %s are in the eval too, so they are not trained on.", shared.sum(), part.name)


def _split_off_share(parts: list[Examples], share: float, same_by: str) -> list[Examples]:
    """Takes `share` of each part out of training, and returns those rows as eval sources.

    The choice follows a hash of each row, over the whole source. So it is the same for any seed, model, order of rows
    or amount, and all copies of a row go the same way, also those in another source.
    """
    held_digests = np.concatenate([_lowest_digests(part, share, same_by) for part in parts])
    held = []
    for part in parts:
        wanted = np.isin(part.column(same_by), held_digests) & part.kept
        if not wanted.any():
            raise InputError(f"holdout_share {share:g} holds out none of the rows of {part.name}. Raise it.")
        if wanted.sum() == part.kept.sum():
            raise InputError(f"holdout_share {share:g} leaves nothing of {part.name} to train on. Lower it.")
        held.append(part.split_off(wanted, "held_out" if len(parts) == 1 else f"held_out_{short_name(part.name)}"))
        log.info("%d rows of %s are held out for eval.", len(held[-1].rows), part.name)
    return held


def _lowest_digests(part: Examples, share: float, same_by: str) -> np.ndarray:
    distinct, firsts = np.unique(part.table[same_by].to_numpy(), return_index=True)
    texts = part.table["text_digest"].to_numpy()[firsts]
    # Where the text alone tells the rows apart it gives the order, so that a further column changes no choice.
    if len(np.unique(texts)) == len(distinct):
        distinct = distinct[np.argsort(texts)]
    else:
        part.remarks.add("rows share a text")
    return distinct[: round(share * len(distinct))]
