"""Splits a change in correctness by what the wrong answers were like.

Set each of a prompt's earlier samples against each of its later ones. A wrong one against a right one is a gain, and
the reverse is a loss. Either is booked on the kind of the wrong sample. The kinds' sums add up to the whole change.
Since losses count too, a kind's sum is about 0 where two evals differ only by chance.
"""

from statistics import fmean
from typing import NamedTuple

from open_rl.analysis.pairing import PairedPrompt
from open_rl.analysis.stored_samples import StoredSample


class Breakdown(NamedTuple):
    """Shares of all prompts, which add up to the change."""

    cut_off: float
    malformed: float
    other: float


def break_down(prompts: list[PairedPrompt]) -> Breakdown:
    sums = dict.fromkeys(Breakdown._fields, 0.0)
    for prompt in prompts:
        (before,), (after,) = prompt.a, prompt.b
        for sign, samples, opposite in ((1, before, after), (-1, after, before)):
            right_opposite = fmean(bool(sample.correct) for sample in opposite)
            for sample in samples:
                if not sample.correct:
                    sums[_kind_of_wrong(sample)] += sign * right_opposite / len(samples) / len(prompts)
    return Breakdown(**sums)


def _kind_of_wrong(sample: StoredSample) -> str:
    if sample.is_cut_off:
        return "cut_off"
    return "malformed" if sample.is_malformed else "other"
