"""Finds the same prompts in several evals.

A prompt is known by its messages, so the order of the rows, their file's name and the tokenizer do not matter. Rows
that repeat a prompt are one prompt with more samples: counted apart, they would make the interval too narrow.
"""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from open_rl.analysis.intervals import Difference, paired_difference
from open_rl.analysis.stored_samples import StoredSample

Eval = Sequence[StoredSample]
Measure = Callable[[StoredSample], float | None]


def correctness(sample: StoredSample) -> float:
    return float(bool(sample.correct))


def reward(sample: StoredSample) -> float | None:
    return sample.reward


@dataclass(frozen=True)
class PairedPrompt:
    """One prompt's scored samples: for each side, a list from each of its evals. None of the lists is empty."""

    a: list[list[StoredSample]]
    b: list[list[StoredSample]]

    @property
    def first(self) -> StoredSample:
        """A sample that stands for the prompt: its text, ground truth, task and source, as side b has them."""
        return self.b[0][0]

    @property
    def by_eval(self) -> list[list[StoredSample]]:
        return [*self.a, *self.b]

    def means(self, measure: Measure = correctness) -> tuple[list[float], list[float]]:
        """Returns each side's mean in each of its evals. A sample that `measure` gives None for counts as 0."""

        def mean(samples: list[StoredSample]) -> float:
            return fmean([measure(sample) or 0.0 for sample in samples])

        return [mean(samples) for samples in self.a], [mean(samples) for samples in self.b]

    def change(self, measure: Measure = correctness) -> float:
        a, b = self.means(measure)
        return round(fmean(b) - fmean(a), 12)  # Equal shares that were summed in another order stay equal.


@dataclass(frozen=True)
class Pairing:
    """The prompts that every eval of two sides has scored."""

    prompts: list[PairedPrompt]
    unshared: int = 0
    """How many prompts are left out since some eval lacks them."""
    unscored: int = 0
    """How many are left out since some eval has only unscored samples of them."""

    @functools.cached_property
    def by_eval(self) -> list[list[StoredSample]]:
        """The samples that are compared, for each eval of side a and then of side b."""
        of_each_prompt = zip(*(prompt.by_eval for prompt in self.prompts), strict=True)
        return [list(itertools.chain.from_iterable(lists)) for lists in of_each_prompt]

    @property
    def sample_counts(self) -> tuple[int, int]:
        """How many samples each side has."""
        a = sum(len(samples) for prompt in self.prompts for samples in prompt.a)
        return a, sum(map(len, self.by_eval)) - a

    def split_by(self, name_of: Callable[[StoredSample], str]) -> dict[str, "Pairing"]:
        """Splits the prompts by a name, such as their task's. Where the sides' names differ, side b's counts."""

        def named(samples: list[StoredSample], name: str) -> list[StoredSample]:
            return [sample for sample in samples if name_of(sample) == name] or samples

        parts = defaultdict(list)
        for prompt in self.prompts:
            for name in set(map(name_of, prompt.b[0])) - {""}:  # Two tasks may share a prompt.
                a = [named(samples, name) for samples in prompt.a]
                b = [named(samples, name) for samples in prompt.b]
                parts[name].append(PairedPrompt(a, b))
        return {name: Pairing(parts[name]) for name in sorted(parts)}

    def difference(self, measure: Measure = correctness) -> Difference:
        """Returns how the sides differ in `measure`, with the interval. There must be at least one prompt."""
        means = [prompt.means(measure) for prompt in self.prompts]
        return paired_difference(np.transpose([a for a, _ in means]), np.transpose([b for _, b in means]))


def pair(a: Sequence[Eval], b: Sequence[Eval]) -> Pairing:
    """Matches the prompts of two sides, without unscored samples. A side has one eval, or one for each seed."""
    evals = [*a, *b]
    identify = _identifier(evals)
    by_prompt: dict[Hashable, list[list[StoredSample]]] = defaultdict(lambda: [[] for _ in evals])
    for number, samples in enumerate(evals):
        for sample in samples:
            by_prompt[identify(sample)][number].append(sample)

    shared = [by_eval for by_eval in by_prompt.values() if all(by_eval)]
    prompts = []
    for by_eval in shared:
        scored = [[sample for sample in samples if sample.reward is not None] for samples in by_eval]
        if all(scored):
            prompts.append(PairedPrompt(scored[: len(a)], scored[len(a) :]))
    return Pairing(prompts, unshared=len(by_prompt) - len(shared), unscored=len(shared) - len(prompts))


def _identifier(evals: Sequence[Eval]) -> Callable[[StoredSample], Hashable]:
    """Returns a function that gives the same value for samples of the same prompt.

    Rows can share their messages and still differ: in the ground truth, or in a column that only an environment reads,
    such as a game's seed. Only for such messages is the rest of the row looked at.
    """
    episodes = [sample for samples in evals for sample in samples if sample.is_episode]
    knows_columns = all(sample.columns_digest for sample in episodes)
    # If all of a task's rows are the same, its environment draws the problems, each from its row's number.
    rows_by_task = defaultdict(set)
    for sample in episodes:
        rows_by_task[sample.task].add((sample.messages_digest, sample.columns_digest))

    def rest_of_row(sample: StoredSample) -> Hashable:
        truth = json.dumps(sample.ground_truth, sort_keys=True)
        if not sample.is_episode:
            return truth
        if knows_columns and len(rows_by_task[sample.task]) > 1:
            return truth, sample.columns_digest
        columns = sample.columns_digest if knows_columns else None
        return truth, columns, sample.row

    ambiguous = set()
    for samples in evals:
        first_rest: dict[str, Hashable] = {}
        for sample in samples:
            rest = rest_of_row(sample)
            if first_rest.setdefault(sample.messages_digest, rest) != rest:
                ambiguous.add(sample.messages_digest)

    def identify(sample: StoredSample) -> Hashable:
        rest = rest_of_row(sample) if sample.messages_digest in ambiguous else None
        return sample.messages_digest, rest

    return identify
