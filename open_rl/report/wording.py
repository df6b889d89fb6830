"""Puts numbers into words."""

import math
from typing import NamedTuple

from open_rl.analysis.intervals import Difference

_MOST_DECIMALS = 10


class Figures(NamedTuple):
    """A difference as text."""

    before: str
    after: str
    change: str
    interval: str


def share_figures(difference: Difference) -> Figures:
    interval = f"{100 * difference.low:+.1f} to {100 * difference.high:+.1f}"
    return Figures(percent(difference.a), percent(difference.b), f"{100 * difference.difference:+.1f} points", interval)


def number_figures(difference: Difference) -> Figures:
    """Spells a difference with as many decimals as its interval makes worth reading."""
    places = decimals_for((difference.high - difference.low) / 2)
    return Figures(
        before=f"{difference.a:,.{places}f}",
        after=f"{difference.b:,.{places}f}",
        change=f"{difference.difference:+,.{places}f}",
        interval=f"{difference.low:+,.{places}f} to {difference.high:+,.{places}f}",
    )


def decimals_for(size: float) -> int:
    """Returns enough decimals to show two digits of `size`, and at least three."""
    if not 0 < size < math.inf:
        return 3
    return min(max(3, 1 - math.floor(math.log10(size))), _MOST_DECIMALS)


def two_numbers(first: float, second: float) -> str:
    places = decimals_for(abs(second - first))
    return f"from {first:,.{places}f} to {second:,.{places}f}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(share: float) -> str:
    return f"{100 * abs(share):.1f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def direction_of(difference: Difference) -> str:
    if not difference.is_clear:
        return "did not clearly change"
    return "rose" if difference.low > 0 else "fell"
