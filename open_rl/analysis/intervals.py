"""The difference between two sides that have answered the same prompts, with its 95% interval.

The unit is the prompt, since a prompt's samples are not independent. The interval says what the difference would be
over all prompts of this kind, and where a side has several seeds, over all its seeds.

SciPy takes long to import, so that waits until an interval is needed.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_UPPER_TAIL = 0.975
_POWER = 0.8
_ROUNDING = 1e-9
# Two seeds often agree by luck, and then all of their spread would pass for noise. benchmarks/intervals.py measures it.
_NOISE_TAKEN_OFF_TWO_SEEDS = 2 / 3


@dataclass(frozen=True)
class Difference:
    """The means of two sides, and the 95% interval of b minus a."""

    prompts: int
    a: float
    b: float
    low: float
    high: float
    mean_square: float
    """The mean square of the prompts' changes. With one sample a prompt, the share that one side alone has right."""
    seed_margin: float
    """How far the interval would still reach to either side with endless prompts."""

    @property
    def difference(self) -> float:
        return self.b - self.a

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0

    def prompts_needed(self, wanted: float) -> int | None:
        """Returns how many such prompts show a true difference of `wanted` in the share correct, 4 times out of 5.

        None means that the seeds differ too much for any number to do. The formula is that for McNemar's test.
        """
        from scipy import stats

        z_interval, z_power = stats.norm.ppf([_UPPER_TAIL, _POWER])
        taken_by_seeds = self.seed_margin * (z_interval + z_power) / z_interval
        if taken_by_seeds >= abs(wanted):
            return None
        # Even if no prompt has changed so far, some must for there to be a difference.
        mean_square = max(self.mean_square, wanted**2) if self.mean_square > _ROUNDING else abs(wanted)
        spread = z_interval * math.sqrt(mean_square) + z_power * math.sqrt(mean_square - wanted**2)
        return math.ceil(spread**2 / (wanted**2 - taken_by_seeds**2))


def paired_difference(a: ArrayLike, b: ArrayLike) -> Difference:
    """Compares two sides. Each is its mean for each prompt: (prompts,), or with several seeds (seeds, prompts)."""
    a, b = np.atleast_2d(np.asarray(a, float)), np.atleast_2d(np.asarray(b, float))
    if a.shape[1] != b.shape[1] or not a.size or not b.size:
        raise ValueError(f"Both sides need the same prompts, and at least one, but have {a.shape} and {b.shape}.")
    changes = b.mean(axis=0) - a.mean(axis=0)
    seen = float(changes.mean())
    low, high = _over_prompts(changes)
    # The draw of the prompts and that of the seeds are independent, so their margins add up in squares.
    seed_margin = _seed_margin([side for side in (a, b) if len(side) > 1])
    return Difference(
        prompts=len(changes),
        a=float(a.mean()),
        b=float(b.mean()),
        low=seen - math.hypot(seen - low, seed_margin),
        high=seen + math.hypot(high - seen, seed_margin),
        mean_square=float(np.square(changes).mean()),
        seed_margin=seed_margin,
    )


def _over_prompts(changes: np.ndarray) -> tuple[float, float]:
    """Returns Tango's score interval for paired proportions, extended to changes of any size.

    The usual t interval has no width if no prompt has changed, and is too narrow if few have. This one holds each
    difference that is within 1.96 standard errors of what was seen, with the error that *that* difference would have.

    Tango counts prompts won and lost. Changes in between count as wins and losses of one typical size, which is chosen
    to keep their mean and variance: [0.5, 0.5, -0.5, 0] are two wins and a loss of size 0.5.
    """
    from scipy import optimize, stats

    count = len(changes)
    moved = float(np.abs(changes).sum())
    size = float(np.square(changes).sum()) / moved if moved > _ROUNDING else 1.0
    won = float(changes[changes > 0].sum()) / size
    lost = -float(changes[changes < 0].sum()) / size
    seen = (won - lost) / count
    is_size_known = math.isclose(size, 1.0)
    quantile = stats.norm.ppf(_UPPER_TAIL) if is_size_known else stats.t.ppf(_UPPER_TAIL, max(1, count - 1))

    def beyond_its_margin(difference: float) -> float:
        # The likeliest chance of a loss, if this were the true difference, is the root of a quadratic.
        linear = (2 * count - won + lost) * difference - won - lost
        constant = -lost * difference * (1 - difference)
        loss_chance = (math.sqrt(max(0.0, linear**2 - 8 * count * constant)) - linear) / (4 * count)
        variance = max(0.0, 2 * loss_chance + difference * (1 - difference))
        return abs(seen - difference) - quantile * math.sqrt(variance / count)

    def end_towards(limit: float) -> float:
        start = seen + limit * _ROUNDING
        if abs(limit - seen) < 1e-6 or beyond_its_margin(limit) <= 0:
            return limit
        return float(optimize.brentq(beyond_its_margin, start, limit))

    return size * end_towards(-1.0), size * end_towards(1.0)


def _seed_margin(sides: list[np.ndarray]) -> float:
    """Returns Welch's margin for the seeds' means. Each side is (seeds, prompts), with at least two seeds.

    Part of the seeds' spread is the noise of sampling. The interval over prompts has that already, so it is taken off.
    """
    from scipy import stats

    variances = [float(side.mean(axis=1).var(ddof=1)) / len(side) for side in sides]
    noise = sum(_noise_in_mean(side) * (_NOISE_TAKEN_OFF_TWO_SEEDS if len(side) == 2 else 1) for side in sides)
    beyond_noise = sum(variances) - noise
    if beyond_noise < _ROUNDING**2:
        return 0.0
    shares = [variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True)]
    degrees_of_freedom = sum(variances) ** 2 / sum(shares)
    return float(stats.t.ppf(_UPPER_TAIL, degrees_of_freedom)) * math.sqrt(beyond_noise)


def _noise_in_mean(side: np.ndarray) -> float:
    """Returns the variance of a side's mean that comes from neither a seed as a whole nor a prompt as a whole."""
    seeds, prompts = side.shape
    residuals = side - side.mean(axis=0) - side.mean(axis=1, keepdims=True) + side.mean()
    return float(np.square(residuals).sum()) / max(1, (seeds - 1) * (prompts - 1)) / side.size
