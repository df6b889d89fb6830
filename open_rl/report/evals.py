"""A run's first and last eval, side by side."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from open_rl.analysis.intervals import Difference
from open_rl.analysis.pairing import Measure, PairedPrompt, Pairing, correctness, pair, reward
from open_rl.analysis.stored_samples import StoredSample, read_eval, read_samples
from open_rl.data.sources import distinct_short_names
from open_rl.report.samples import Line, group_of, size_of

_MOST_PROMPTS = 300
_MOST_SAMPLES = 4
"""The most that are shown of one prompt in one eval."""


@dataclass(frozen=True)
class EvalFile:
    step: int
    path: Path
    written: tuple[int, int]
    """The file's time and size, so that a cache notices when it is written again."""

    @classmethod
    def of(cls, step: int, path: Path) -> "EvalFile":
        status = path.stat()
        return cls(step, path, (status.st_mtime_ns, status.st_size))


class Part(NamedTuple):
    """A task, set or source of the evals."""

    name: str
    is_judged: bool
    change: Difference
    """In correctness if the part is judged, and otherwise in the reward."""


class Evals:
    """Pairs the prompts of a run's first and last eval.

    With only one eval, or two that share no prompt, the last stands on both sides and `are_two` is False.
    """

    def __init__(self, first: EvalFile, last: EvalFile, logs_verdicts: bool) -> None:
        """`logs_verdicts` is for samples that do not say whether they were called right or wrong."""
        self.first = first
        self.last = last
        self.after = _read(last.path)
        self.before = self.after if first == last else _read(first.path)
        self.pairing = pair([self.before], [self.after])
        self.are_two = first != last and bool(self.pairing.prompts)
        if first != last and not self.are_two:
            self.pairing = pair([self.after], [self.after])
        # A sample that has failed has no verdict, so this goes by its whole set.
        self._judged_sets = set()
        for sample in self.before + self.after:
            has_verdict = logs_verdicts if sample.has_verdict is None else sample.has_verdict
            if has_verdict:
                self._judged_sets.add((sample.task, sample.dataset))

    def is_judged(self, prompt: PairedPrompt) -> bool:
        """Whether its answers are right or wrong, and do not only have a reward."""
        return (prompt.first.task, prompt.first.dataset) in self._judged_sets

    @functools.cached_property
    def judged(self) -> list[PairedPrompt]:
        return [prompt for prompt in self.pairing.prompts if self.is_judged(prompt)]

    @functools.cached_property
    def parts(self) -> tuple[str, list[Part]]:
        """The first of "task", "set" and "source" of which the evals have several, and those parts."""
        short_names = distinct_short_names({sample.dataset for sample in self.before + self.after})
        kinds: dict[str, Callable[[StoredSample], str]] = {
            "task": lambda sample: sample.task,
            "set": lambda sample: short_names[sample.dataset],
            "source": lambda sample: sample.data_source or "no source",
        }
        for kind, name_of in kinds.items():
            by_name = self.pairing.split_by(name_of)
            if len(by_name) > 1:
                return kind, [self._part(name, pairing) for name, pairing in by_name.items()]
        return "", []

    def _part(self, name: str, pairing: Pairing) -> Part:
        is_judged = all(map(self.is_judged, pairing.prompts))
        return Part(name, is_judged, pairing.difference(correctness if is_judged else reward))

    def outcome_of(self, prompt: PairedPrompt) -> str:
        measure: Measure = correctness if self.is_judged(prompt) else reward
        change = prompt.change(measure)
        return "better" if change > 0 else "worse" if change < 0 else "same"


def _read(path: Path) -> list[StoredSample]:
    """Reads an eval. An episode's completion keeps only the model's turns, so that no phrase comes from a tool."""
    samples = read_eval(path)
    if any(sample.is_episode for sample in samples):
        for index, (_, line, _) in enumerate(itertools.islice(read_samples(path), len(samples))):
            if "conversation" in line:
                own_turns = [message["sampled"] for message in line["conversation"] if "sampled" in message]
                samples[index] = replace(samples[index], completion="\n".join(own_turns))
    return samples


def shown_prompts(evals: Evals, most_characters: int) -> list[dict[str, Any]]:
    """Returns some prompts, each with its outcome and a group of samples from either eval."""
    chosen = _interleaved(evals)[:_MOST_PROMPTS]
    sides = {"after": _groups(evals.last, evals.after, [prompt.b[0] for prompt in chosen])}
    if evals.are_two:
        sides["before"] = _groups(evals.first, evals.before, [prompt.a[0] for prompt in chosen])
    shown: list[dict[str, Any]] = []
    characters = 0
    for index, prompt in enumerate(chosen):
        groups = {side: own[index] | {"judged": evals.is_judged(prompt)} for side, own in sides.items()}
        shown.append({"outcome": evals.outcome_of(prompt), **groups})
        characters += size_of(shown[-1])
        if characters > most_characters:
            break
    return shown


def _interleaved(evals: Evals) -> list[PairedPrompt]:
    """Orders the prompts so that outcomes, tasks and sets take turns. The few that were lost then come early."""
    by_kind = defaultdict(list)
    for prompt in evals.pairing.prompts:
        rank = ("better", "worse", "same").index(evals.outcome_of(prompt))
        by_kind[rank, prompt.first.task, prompt.first.dataset].append(prompt)
    kinds = [by_kind[kind] for kind in sorted(by_kind)]
    prompts = []
    for one_of_each in itertools.zip_longest(*kinds):
        prompts += [prompt for prompt in one_of_each if prompt is not None]
    return prompts


def _groups(file: EvalFile, in_file: list[StoredSample], by_prompt: list[list[StoredSample]]) -> list[dict[str, Any]]:
    """Returns a group for the page for each list in `by_prompt`. `in_file` has all the file's samples, in order.

    The file is read again, for the conversations and roles that a `StoredSample` leaves out.
    """
    wanted = {id(sample): index for index, samples in enumerate(by_prompt) for sample in samples[:_MOST_SAMPLES]}
    lines: list[list[Line]] = [[] for _ in by_prompt]
    for sample, (_, line, _) in zip(in_file, read_samples(file.path), strict=False):
        if id(sample) in wanted:
            without_tokens = {name: value for name, value in line.items() if not name.endswith(("_tokens", "turns"))}
            lines[wanted[id(sample)]].append(without_tokens | {"length": sample.length})
    groups = []
    for own, samples in zip(lines, by_prompt, strict=True):
        counts = {"count": len(samples), "right": sum(bool(sample.correct) for sample in samples)}
        groups.append(group_of(own, file.step, {}) | counts | {"is_eval": True})
    return groups
