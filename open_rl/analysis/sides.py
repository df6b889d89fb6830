"""Turns what the user has named (runs, `RUN@STEP`, files) into the sides that are compared."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_rl.analysis.stored_samples import StoredSample, eval_files, read_eval
from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.stored import effects
from open_rl.stored.config_file import resolved_settings
from open_rl.stored.folder import RunFolder


@dataclass(frozen=True)
class NamedEval:
    """One eval: a run's, or a file from `open-rl eval --samples`."""

    path: Path
    run: Path | None = None
    step: int | None = None
    is_step_given: bool = False

    @property
    def name(self) -> str:
        return f"{self.run}@{self.step}" if self.run else str(self.path)

    @functools.cached_property
    def samples(self) -> list[StoredSample]:
        samples = read_eval(self.path, with_completions=False)
        if not samples:
            raise InputError(f"{self.path} holds no samples. Write it again with `open-rl eval --samples`.")
        return samples

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return resolved_settings(RunFolder(self.run)) if self.run else {}

    @functools.cached_property
    def experiment(self) -> dict[str, Any] | None:
        """All that the run is made of, but for its seed, its names and its machines. None if that is unknown."""
        if not (self.run and self.settings):
            return None
        record = RunFolder(self.run).read_record()
        contents = {name: each.fingerprint for name, each in record.identity.contents.items()} if record else {}
        return {name: value for name, value in (self.settings | contents).items() if name not in effects.OF_REPEATS}

    def is_another_seed_of(self, other: "NamedEval") -> bool:
        if self.experiment is None or self.experiment != other.experiment:
            return False
        are_steps_alike = self.step == other.step or not (self.is_step_given or other.is_step_given)
        return are_steps_alike and self.settings.get(effects.SEED) != other.settings.get(effects.SEED)


Side = list[NamedEval]
"""One eval, or one for each seed."""


def split_step(text: str) -> tuple[Path, int | None]:
    """Splits `RUN@STEP` into a path and a step. A path that exists is taken whole, even with an @ in its name."""
    check_path(text, text)
    path = Path(text).expanduser()
    if path.exists():
        return path, None
    found = re.fullmatch(r"(.+)@(\d+)", text)
    if found and Path(found[1]).expanduser().is_dir():
        return Path(found[1]).expanduser(), int(found[2])
    raise InputError(f"There is no {text}. Give a run's output_dir, RUN@STEP with a step's number, or a file.")


def find_eval(text: str) -> NamedEval:
    """Returns the eval that `RUN`, `RUN@STEP` or a file names. `RUN` alone means its last eval."""
    path, step = split_step(text)
    if not path.is_dir():
        return NamedEval(path)
    files = eval_files(path)
    if not files:
        raise InputError(
            f"{path} holds no evals. Give the output_dir of a run with dataset_mixer_eval_list or holdout_share, "
            "or evaluate its model with `open-rl eval --samples FILE`."
        )
    if step is None:
        return NamedEval(files[max(files)], path, max(files))
    if step not in files:
        raise InputError(f"{path} has no eval of step {step}. It has steps {', '.join(map(str, files))}.")
    return NamedEval(files[step], path, step, is_step_given=True)


def sides_among(texts: list[str]) -> list[Side]:
    """Returns two sides or more. Among more than two evals, runs that differ only in their seed are one side."""
    evals = [find_eval(text) for text in texts]
    if len(evals) == 2:
        return [[each] for each in evals]
    sides: list[Side] = []
    for each in evals:
        side = next((side for side in sides if all(map(each.is_another_seed_of, side))), None)
        if side:
            side.append(each)
        else:
            sides.append([each])
    if len(sides) > 1:
        return sides
    # One run, or the seeds of one experiment, are compared with their own first evals.
    return [[_first_eval(each) for each in evals], evals]


def given_side(texts: list[str]) -> Side:
    side = [find_eval(text) for text in texts]
    if len({each.path.resolve() for each in side}) < len(side):
        raise InputError(f"One side names the same eval twice: {' '.join(texts)}. Give each seed once.")
    return side


def _first_eval(last: NamedEval) -> NamedEval:
    if last.run is None:
        raise InputError(f"{last.path} is a single eval. Give another to compare it with.")
    step, path = next(iter(eval_files(last.run).items()))
    if step == last.step:
        raise InputError(
            f"{last.run} has no eval before step {step}. Train with eval_on_step_0, or write the starting model's "
            f"samples with `open-rl eval {last.run}/config.yaml --samples FILE`, and compare FILE with the run."
        )
    return NamedEval(path, last.run, step, is_step_given=True)
