"""All that `open-rl compare` finds about two sides."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from open_rl.analysis.caveats import caveats
from open_rl.analysis.intervals import Difference
from open_rl.analysis.pairing import PairedPrompt, Pairing, pair, reward
from open_rl.analysis.sides import Side
from open_rl.analysis.stored_samples import StoredSample
from open_rl.errors import InputError

_ONE_POINT = 0.01
# A smaller eval may well miss the one prompt in a hundred that has changed wholly, however alike the others are.
_ENOUGH_FOR_SAME = 381
_PARTS: dict[str, Callable[[StoredSample], str]] = {
    "task": lambda sample: sample.task,
    "source": lambda sample: sample.dataset,
    "data_source": lambda sample: sample.data_source,
}


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    pairing: Pairing
    correct: Difference
    reward: Difference
    parts: dict[str, dict[str, Difference]]
    """The share correct by task, source and data_source, and within each by name."""
    won: list[PairedPrompt]
    """The prompts that b has right more often than a, from the largest change down."""
    lost: list[PairedPrompt]
    warnings: list[str]

    @property
    def verdict(self) -> str:
        if self.correct.is_clear:
            return "better" if self.correct.difference > 0 else "worse"
        if max(-self.correct.low, self.correct.high) < _ONE_POINT and self.correct.prompts >= _ENOUGH_FOR_SAME:
            return "same"
        return "too_few_prompts" if self.correct.prompts_needed(self.wanted) else "too_few_seeds"

    @property
    def wanted(self) -> float:
        """The difference for which the needed prompts are counted: the one that was seen.

        If that is under a point, it is one point, unless the eval could show that much already.
        """
        seen = abs(round(self.correct.difference, 12))
        if seen >= _ONE_POINT:
            return seen
        if seen == 0 or self.correct.prompts < _ENOUGH_FOR_SAME:
            return _ONE_POINT
        needed = self.correct.prompts_needed(_ONE_POINT) or math.inf
        return seen if needed <= self.correct.prompts else _ONE_POINT

    @property
    def prompts_needed(self) -> int | None:
        """How many prompts would settle the verdict, or None if it is settled.

        With too few seeds, it is the number that would do with very many seeds.
        """
        if not self.verdict.startswith("too_few"):
            return None
        with_many_seeds = dataclasses.replace(self.correct, seed_margin=0.0)
        needed = self.correct.prompts_needed(self.wanted) or with_many_seeds.prompts_needed(self.wanted)
        assert needed is not None
        if self.verdict == "too_few_seeds":
            return needed
        return max(needed, self.correct.prompts + 1, _ENOUGH_FOR_SAME if self.wanted <= _ONE_POINT else 0)

    def as_json(self) -> dict[str, Any]:
        return {
            **_numbers(self.correct),
            "verdict": self.verdict,
            "prompts_needed": self.prompts_needed,
            "evals": {"a": [each.name for each in self.a], "b": [each.name for each in self.b]},
            "samples": dict(zip("ab", self.pairing.sample_counts, strict=True)),
            "warnings": self.warnings,
            "reward": _numbers(self.reward),
            **{f"by_{kind}": {name: _numbers(own) for name, own in part.items()} for kind, part in self.parts.items()},
            "won": list(map(_prompt_fields, self.won)),
            "lost": list(map(_prompt_fields, self.lost)),
        }


def compare(a: Side, b: Side) -> Comparison:
    pairing = pair([each.samples for each in a], [each.samples for each in b])
    if not pairing.prompts:
        names = " and ".join(each.name for each in [*a, *b])
        if pairing.unscored:
            raise InputError(f"No prompt has a scored sample in each of {names}. Mend the reward, and evaluate again.")
        raise InputError(
            f"{names} have no prompt in common, so they cannot be compared. Evaluate each model on the same rows, "
            "with `open-rl eval --samples FILE`."
        )
    changes = sorted(((prompt.change(), prompt) for prompt in pairing.prompts), key=lambda each: -abs(each[0]))
    parts = {}
    for kind, name_of in _PARTS.items():
        parts[kind] = {name: part.difference() for name, part in pairing.split_by(name_of).items()}
    return Comparison(
        a=a,
        b=b,
        pairing=pairing,
        correct=pairing.difference(),
        reward=pairing.difference(reward),
        parts=parts,
        won=[prompt for change, prompt in changes if change > 0],
        lost=[prompt for change, prompt in changes if change < 0],
        warnings=caveats(a, b, pairing),
    )


def _numbers(found: Difference) -> dict[str, float]:
    return {name: getattr(found, name) for name in ("prompts", "a", "b", "difference", "low", "high")}


def _prompt_fields(prompt: PairedPrompt) -> dict[str, Any]:
    a, b = prompt.means()
    first = prompt.first
    return {
        "task": first.task,
        "row": first.row,
        "prompt": first.prompt,
        "ground_truth": first.ground_truth,
        "a": fmean(a),
        "b": fmean(b),
    }
