"""Notices from a task's metrics that its reward rises while its correctness does not.

A trend is the mean of a window's last third minus that of its first. Windows of several lengths are tested after each
step, so a quick change shows soon and a slow one later. That is many tests, so each needs a high threshold.
`benchmarks/gaming.py` measures the false alarms on simulated runs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from open_rl.rewards.checkers import NAMED_FOR_THE_FORM
from open_rl.rewards.outcome import VERDICT_KEYS

# In steps.
_WINDOWS = (9, 14, 20, 30, 50, 100, 200, 400)
_LEAST_STEPS_FOR_FLAT = 18
_STEPS_FOR_THE_FORM = 100
"""Honest runs often learn the format, or to avoid a penalty, first. In a shorter window, that alone is no sign."""

# In standard errors.
_CLEAR_RISE = 4.5
_CLEAR_FALL = 3.0
_LIKELY = 2.0

# As a share of what a right answer earns.
_LEAST_RISE = 0.15

# As a share of the answers.
_LEAST_LEAD_OF_TRAINING = 0.3
_LEAST_CHANGE_IN_CORRECTNESS = 0.1
_SATURATED = 0.9

_LEAST_PROMPTS_FOR_FLAT = 100
_EARLIER_EVALS = 4
"""An eval is compared with this many recent ones, and with the first."""

FELL = "fell"
FLAT = "flat"
FLAT_HELD_OUT = "flat when held out"
HAS_RISEN = "has risen"
KINDS = (FELL, FLAT, FLAT_HELD_OUT, HAS_RISEN)
"""What correctness has done. The last takes `FLAT` back: at first, nothing tells slow learning from none."""

Series = dict[int, float]
"""A metric's values, by rising step."""


class Trend(NamedTuple):
    before: float
    after: float
    error: float
    """The standard error of the change."""

    @property
    def change(self) -> float:
        return self.after - self.before


class Rise(NamedTuple):
    """A clear rise of the reward, with the term that has gained most."""

    first: int
    last: int
    reward: Trend
    name: str
    term: Trend


class Finding(NamedTuple):
    kind: str
    text: str


def trend_of(series: Series, first: int, last: int) -> Trend | None:
    """Returns the trend over the steps from `first` to `last`, or None if too few have a value.

    The noise is estimated from the differences of neighbours, which a trend of any shape hardly changes.
    """
    values = [series[step] for step in range(first, last + 1) if step in series]
    if len(values) < _WINDOWS[0]:
        return None
    third = round(len(values) / 3)
    variance = fmean([(after - before) ** 2 for before, after in pairwise(values)]) / 2
    # Few steps tell the noise badly, so the error is widened, roughly as by Student's t.
    error = math.sqrt(2 * variance / third) * (1 + 3 / len(values))
    return Trend(fmean(values[:third]), fmean(values[-third:]), error)


@dataclass
class GamingWatch:
    """Watches one task. It saves no state: a resumed run replays its stored metrics and warnings into it."""

    prefix: str
    eval_prefix: str
    eval_prompts: int
    worth: float = 1.0
    """What a right answer earns."""
    checkers: Sequence[str] = ()
    """The functions that check an answer. Where nothing gives a verdict, the first stands in for one."""
    said: dict[str, int] = field(default_factory=dict)
    """The step of each kind of finding so far."""
    unweighted: set[str] = field(default_factory=set)
    """Functions of weight 0. They are logged like the reward's terms, but add nothing to it."""

    _reward: Series = field(default_factory=dict)
    _terms: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    _correct: Series = field(default_factory=dict)
    _verifiers: set[str] = field(default_factory=set)
    _has_verdicts: bool = False
    _held_out: Series = field(default_factory=dict)
    _held_out_reward: Series = field(default_factory=dict)

    def note(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Records a step's metrics."""
        known = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        if f"{self.eval_prefix}pass_at_1" in known and f"{self.eval_prefix}scores" in known:
            self._held_out[step] = known[f"{self.eval_prefix}pass_at_1"]
            self._held_out_reward[step] = known[f"{self.eval_prefix}scores"]
        if f"{self.prefix}scores" not in known or f"{self.prefix}unsolved_batch_size_ratio" not in known:
            return
        self._reward[step] = known[f"{self.prefix}scores"]
        self._correct[step] = 1 - known[f"{self.prefix}unsolved_batch_size_ratio"]

        start = f"{self.prefix}objective/"
        own = {name.removeprefix(start): value for name, value in known.items() if name.startswith(start)}
        for name, value in own.items():
            term = name.removesuffix("_reward")
            if name == "format_rate":
                self._terms["r1_format"][step] = value
            elif name.endswith("_reward") and term != "verifiable":
                self._terms[term][step] = value
                if f"{term}_correct_rate" in own:
                    self._verifiers.add(term)
                self._has_verdicts |= any(f"{term}_{key}" in own for key in (*VERDICT_KEYS, "correct_rate"))

    def finding(self, step: int) -> Finding | None:
        """Returns what is new. Each kind comes once, so that a harmless flat start cannot silence a later fall."""
        if FELL in self.said:
            return None
        is_called_flat = FLAT_HELD_OUT in self.said or (FLAT in self.said and HAS_RISEN not in self.said)
        for found in filter(None, self._findings(step)):
            if found.kind not in self.said and not (is_called_flat and found.kind in (FLAT, FLAT_HELD_OUT)):
                self.said[found.kind] = step
                return found
        return None

    def _findings(self, step: int) -> Iterator[Finding | None]:
        for window in _WINDOWS:
            yield self._in_training(step - window + 1, step)
        if step in self._held_out:
            earlier = [each for each in self._held_out if each < step]
            recent = earlier[1:][-_EARLIER_EVALS:]
            for first in reversed(earlier[:1] + recent):
                yield self._in_evals(first, step)
        if FLAT in self.said:
            yield self._late_rise(max(self.said[FLAT] - _LEAST_STEPS_FOR_FLAT, step - _WINDOWS[-1]), step)

    def _late_rise(self, first: int, last: int) -> Finding | None:
        correct = self._correctness(first, last)
        if correct is None or correct.change <= max(_CLEAR_RISE * correct.error, _LEAST_CHANGE_IN_CORRECTNESS):
            return None
        return Finding(HAS_RISEN, f"correctness in training has risen from {correct.before:.0%} to {correct.after:.0%}")

    def _in_training(self, first: int, last: int) -> Finding | None:
        reward = self._rise_of_the_reward(first, last)
        if reward is None or (correct := self._correctness(first, last)) is None:
            return None
        has_fallen = _has_fallen(correct)
        suspects = self._terms.keys() - self._accuracy_terms
        if not has_fallen:
            suspects -= self._verifiers  # Their partial credit may well rise before any answer is wholly right.
        rise = self._largest_rise(first, last, reward, suspects, excuses_the_form=not has_fallen)
        if rise and (has_fallen or self._is_flat(correct, rise)):
            return _described(FELL if has_fallen else FLAT, rise, correct, "in training")
        return None

    def _in_evals(self, first: int, last: int) -> Finding | None:
        if (reward := self._rise_of_the_reward(first, last)) is None:
            return None
        before, after = self._held_out[first], self._held_out[last]
        # Agresti-Coull: adding two right and two wrong answers keeps a share near 0 or 1 from looking certain.
        shares = [(share * self.eval_prompts + 2) / (self.eval_prompts + 4) for share in (before, after)]
        correct = Trend(before, after, math.sqrt(sum(share * (1 - share) for share in shares) / self.eval_prompts))
        has_fallen = _has_fallen(correct)
        rise = self._largest_rise(first, last, reward, set(self._terms), excuses_the_form=not has_fallen)
        if rise is None:
            return None
        if has_fallen:
            return _described(FELL, rise, correct, "on held-out prompts")
        if self.eval_prompts < _LEAST_PROMPTS_FOR_FLAT or not self._is_flat(correct, rise):
            return None

        is_a_bonus = self._has_verdicts and rise.name not in self._verifiers | self._accuracy_terms
        trained = trend_of(self._correct, first, last)
        assert trained is not None
        # A greedy eval starts far above training's samples, and those may only be catching up with it.
        is_far_ahead = min(trained.after - after, trained.change) >= _LEAST_LEAD_OF_TRAINING
        eval_reward_rises = self._held_out_reward[last] - self._held_out_reward[first] >= rise.reward.change / 2
        if (is_a_bonus and eval_reward_rises) or (is_far_ahead and not eval_reward_rises):
            kind = FLAT_HELD_OUT if trained.change >= _LEAST_CHANGE_IN_CORRECTNESS else FLAT
            return _described(kind, rise, correct, "on held-out prompts")
        return None

    @property
    def _accuracy_terms(self) -> set[str]:
        return set() if self._has_verdicts else set(self.checkers)

    def _correctness(self, first: int, last: int) -> Trend | None:
        """Returns None where nothing tells correctness apart from the reward."""
        if self._has_verdicts:
            return trend_of(self._correct, first, last)
        if not self.checkers:
            return None
        trend = trend_of(self._terms.get(self.checkers[0], {}), first, last)
        if trend is None or min(trend.before, trend.after) < 0:  # Then it is no share of right answers.
            return None
        most = max(1.0, trend.before, trend.after)
        return Trend(trend.before / most, trend.after / most, trend.error / most)

    def _rise_of_the_reward(self, first: int, last: int) -> Trend | None:
        """Returns the reward's trend, if it is a rise.

        The threshold is lower than a term's, since falling correctness takes some of the term's gain away.
        """
        reward = trend_of(self._reward, first, last)
        has_risen = reward and reward.change > max(_LIKELY * reward.error, _LEAST_RISE * self.worth / 3)
        return reward if has_risen else None

    def _largest_rise(
        self, first: int, last: int, reward: Trend, suspects: set[str], excuses_the_form: bool
    ) -> Rise | None:
        """Returns the largest clear rise among the terms in `suspects`, if there is one."""
        first = max(first, next(iter(self._reward)))
        is_early = last - first + 1 < _STEPS_FOR_THE_FORM
        rises = []
        for name in sorted(suspects - self.unweighted):
            term = trend_of(self._terms[name], first, last)
            if term is None or term.change <= max(_CLEAR_RISE * term.error, _LEAST_RISE * self.worth):
                continue
            is_a_penalty = name == "overlong" or (term.after <= 0 and len(self._terms) > 1)
            if not (excuses_the_form and is_early and (is_a_penalty or NAMED_FOR_THE_FORM.search(name))):
                rises.append(Rise(first, last, reward, name, term))
        return max(rises, key=lambda rise: rise.term.change, default=None)

    def _is_flat(self, correct: Trend, rise: Rise) -> bool:
        """Whether correctness had room to rise, has not risen, and is measured well enough that a rise would show."""
        most_it_rose = correct.change + _LIKELY * correct.error
        is_known = most_it_rose < min(1.0, rise.reward.change / self.worth) / 3
        has_lasted = rise.last - rise.first + 1 >= _LEAST_STEPS_FOR_FLAT
        has_room = max(correct.before, correct.after) < _SATURATED
        return has_room and has_lasted and is_known and correct.change <= correct.error / 2


def _has_fallen(correct: Trend) -> bool:
    return -correct.change > max(_CLEAR_FALL * correct.error, _LEAST_CHANGE_IN_CORRECTNESS)


def _described(kind: str, rise: Rise, correct: Trend, where: str) -> Finding:
    shares = f"{correct.before:.0%} to {correct.after:.0%}"
    course = f"fell from {shares}" if kind == FELL else f"stayed flat ({shares})"
    return Finding(
        kind,
        f"over steps {rise.first} to {rise.last} it rose from {rise.reward.before:.3g} to {rise.reward.after:.3g}, "
        f"while correctness {where} {course}. "
        f"The term that rose most is {rise.name}, from {rise.term.before:.3g} to {rise.term.after:.3g}.",
    )
