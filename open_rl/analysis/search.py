"""Searches a run's stored samples, one line at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from open_rl.analysis.stored_samples import StoredSample, read_samples
from open_rl.errors import InputError
from open_rl.settings import Settings, setting
from open_rl.stored.folder import RunFolder, numbered

_STEPS = re.compile(r"(\d+)|(\d*):(\d*)")


@dataclass(frozen=True)
class Query(Settings):
    """A sample must meet all of these that are given"""

    # These default to "", not None: an optional setting would read a search for `None` or `null` as no search.
    text: str = setting("", "Its prompt or its completion holds this text, in any letter case.")
    prompt: str = setting("", "Its prompt holds this text.")
    completion: str = setting("", "Its completion holds this text.")
    regex: bool = setting(False, "Read --text, --prompt and --completion as regular expressions.")
    task: str | None = setting(None, "It is of this task.")
    step: str | None = setting(None, "Its step: N, FIRST:LAST, FIRST: or last.")
    only: str | None = setting(None, "It is from the evals, or from training.", choices=("evals", "training"))
    min_reward: float | None = setting(None, "Its reward is at least this.")
    max_reward: float | None = setting(None, "Its reward is at most this.")
    correct: bool = setting(False, "It is correct.")
    wrong: bool = setting(False, "It is scored, and not correct.")
    failure: str = setting(
        "",
        "Its kind of failure: cut_off, malformed, unscored, model (the model's fault), machinery or any. "
        "Other text, such as timeout, is looked for in its failure's message.",
    )

    def check(self) -> None:
        if self.correct and self.wrong:
            raise InputError("No sample is both --correct and --wrong. Remove one of them.")
        if self.min_reward is not None and self.max_reward is not None and self.min_reward > self.max_reward:
            raise InputError("--min_reward is above --max_reward. Swap them.")
        if self.step not in (None, "last") and not _STEPS.fullmatch(str(self.step)):
            raise InputError(f"--step takes a number, FIRST:LAST or last, but got {self.step!r:.80}.")
        patterns = [pattern for pattern in (self.text, self.prompt, self.completion) if pattern]
        if self.regex and not patterns:
            raise InputError("--regex has no effect without --text, --prompt or --completion.")
        for pattern in patterns if self.regex else ():
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"{pattern!r:.80} is no regular expression: {error}. Mend it.") from None

    def find(self, pattern: str, text: str) -> re.Match | None:
        return re.search(pattern if self.regex else re.escape(pattern), text, re.IGNORECASE)

    def steps_among(self, steps: list[int]) -> list[int]:
        if self.step is None:
            return steps
        if self.step == "last":
            return steps[-1:]
        first, colon, last = self.step.partition(":")
        if not colon:
            last = first
        return [step for step in steps if step >= int(first or 0) and (not last or step <= int(last))]

    def matches(self, sample: StoredSample) -> bool:
        is_of_the_task = self.task in (None, sample.task)
        return (
            is_of_the_task
            and self._has_the_score(sample)
            and self._has_the_failure(sample)
            and self._has_the_texts(sample)
        )

    def _has_the_score(self, sample: StoredSample) -> bool:
        if sample.reward is None:
            return not (self.correct or self.wrong) and self.min_reward is None and self.max_reward is None
        if (self.correct and sample.correct is not True) or (self.wrong and sample.correct is not False):
            return False
        is_too_low = self.min_reward is not None and sample.reward < self.min_reward
        is_too_high = self.max_reward is not None and sample.reward > self.max_reward
        return not (is_too_low or is_too_high)

    def _has_the_failure(self, sample: StoredSample) -> bool:
        if not self.failure:
            return True
        kinds = {
            "cut_off": sample.is_cut_off,
            "malformed": sample.is_malformed,
            "unscored": sample.reward is None,
            "model": sample.blame == "model",
            "machinery": sample.blame == "machinery",
        }
        kinds["any"] = any(kinds.values()) or bool(sample.failure)
        return kinds.get(self.failure, self.failure.casefold() in (sample.failure or "").casefold())

    def _has_the_texts(self, sample: StoredSample) -> bool:
        wanted = [
            (self.prompt, [sample.prompt]),
            (self.completion, [sample.completion]),
            (self.text, [sample.prompt, sample.completion]),
        ]
        return all(not pattern or any(self.find(pattern, text) for text in texts) for pattern, texts in wanted)


class SampleFile(NamedTuple):
    path: Path
    step: int | None = None
    origin: str | None = None
    """`eval` or `training`. Like the step, it is unknown for a file outside a run."""
    is_excerpt: bool = False
    """Whether it holds only the few groups of a step that the report shows."""


class Found(NamedTuple):
    file: SampleFile
    line_number: int
    line: dict[str, Any]
    sample: StoredSample


def files_to_search(path: Path, query: Query) -> list[SampleFile]:
    """Returns the files of a run that the query asks for, in the order in which they were sampled."""
    if not path.is_dir():
        query_names = query.changed("step", "only")
        if query_names:
            raise InputError(f"--{query_names[0]} needs a run's folder, and {path} is a file. Remove it.")
        return [SampleFile(path)]

    folder = RunFolder(path)
    training: dict[int, SampleFile] = {}
    evals: dict[int, SampleFile] = {}
    if query.only != "evals":
        # Where a step has a trace, that replaces its excerpt.
        training = _by_step(folder.samples, "training", is_excerpt=True) | _by_step(folder.traces, "training")
    if query.only != "training":
        evals = _by_step(folder.evals, "eval")
    steps = sorted(training | evals)
    if not steps:
        raise InputError(
            f"{path} holds no samples{f' of {query.only}' if query.only else ''}. Give the output_dir of a run. "
            "It stores those of its evals, and with save_traces all of training's."
        )
    chosen = query.steps_among(steps)
    if not chosen:
        listed = ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-6:]]))
        raise InputError(f"{path} has no samples of step {query.step}. It has steps {listed}.")
    return [files[step] for step in chosen for files in (training, evals) if step in files]


def _by_step(folder: Path, origin: str, is_excerpt: bool = False) -> dict[int, SampleFile]:
    return {step: SampleFile(file, step, origin, is_excerpt) for step, file in numbered(folder).items()}


class Search:
    """Yields the samples that match, and counts what it has looked at on the way."""

    def __init__(self, files: list[SampleFile], query: Query) -> None:
        self._files = files
        self._query = query
        self.searched = 0
        self.without_correctness = 0
        self.tasks: set[str] = set()

    def __iter__(self) -> Iterator[Found]:
        for file in self._files:
            for number, line, sample in read_samples(file.path):
                self.searched += 1
                if sample.correct is None:
                    self.without_correctness += 1
                self.tasks.add(sample.task)
                if self._query.matches(sample):
                    yield Found(file, number, line, sample)
