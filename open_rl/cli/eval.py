"""`open-rl eval`"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from open_rl.cli.flags import config_from, describe_settings, split_flags, take_path
from open_rl.config import PARTS
from open_rl.errors import InputError
from open_rl.files import write_file, write_jsonl
from open_rl.stored.folder import check_writable

if TYPE_CHECKING:
    from open_rl.run.plan import Plan
    from open_rl.types import Group


def describe_options() -> str:
    own = (
        "  --samples FILE\n      Also write every sample, with its text and reward, as JSON Lines.\n"
        "  --rows FILE\n      Also write each input row with its pass_rate, as .jsonl, .json or .parquet.\n\n"
    )
    return own + describe_settings(
        PARTS[name] for name in ("model", "data", "rollout", "engine", "episodes", "reward", "eval")
    )


def run(arguments: list[str]) -> None:
    arguments, samples_file = take_path(arguments, "samples")
    arguments, rows_file = take_path(arguments, "rows")
    config = config_from(arguments)
    inputs = list(_paths_among([split_flags(arguments)[0], config.values()]))
    for flag, path in (("--samples", samples_file), ("--rows", rows_file)):
        if path:
            _check_output(path, flag, inputs)
    if samples_file and rows_file and samples_file.resolve() == rows_file.resolve():
        raise InputError("--samples and --rows name the same file. Give each its own.")
    rows = _RowsFile(rows_file) if rows_file else None

    from open_rl.run.evaluating import evaluate_model
    from open_rl.tasks.evaluation import eval_rows

    groups, metrics = evaluate_model(config, after_planning=rows.prepare if rows else None)
    if samples_file:
        write_jsonl(samples_file, eval_rows(groups))
    if rows:
        rows.write(groups)
    print(json.dumps(metrics, indent=2))


class _RowsFile:
    """What `--rows` writes. All that can be wrong with it is found before any sampling."""

    def __init__(self, path: Path) -> None:
        from open_rl.data.writing import ENDINGS

        if path.suffix.lower() not in ENDINGS:
            raise InputError(f"The name of the file for --rows must end in one of {', '.join(ENDINGS)}, but is {path}.")
        self._path = path

    def prepare(self, plan: "Plan") -> None:
        from open_rl.data.writing import file_content
        from open_rl.tasks.pass_rates import InputRows

        self._rows = InputRows(plan.eval_prompts.sets)
        file_content(self._rows.with_pass_rates([]), self._path)  # Refuses rows that the format cannot hold.

    def write(self, groups: list["Group"]) -> None:
        from open_rl.data.writing import file_content
        from open_rl.tasks.pass_rates import PASS_RATE
        from open_rl.tasks.sample_fields import has_verdict

        rows = self._rows.with_pass_rates(groups)
        write_file(self._path, file_content(rows, self._path))
        if count := sum(row[PASS_RATE] is None for row in rows):
            print(
                f"{count} of {len(rows)} rows were left out or unscored, so their pass_rate is null.", file=sys.stderr
            )
        scores = [sample.score for group in groups for sample in group.samples]
        if any(score.reward not in (None, 0, 1) and not (has_verdict(score) or score.failure) for score in scores):
            print(
                "No verifier or `correct` value says which answers are right, so pass_rate goes by a reward of at "
                "least 1. If that is not what you mean, return `correct` beside `score` from a reward function.",
                file=sys.stderr,
            )


def _check_output(path: Path, flag: str, inputs: list[Path]) -> None:
    check_writable(path.parent, flag)
    if path.is_dir():
        raise InputError(f"{flag} takes a file's name, but {path} is a folder.")
    if not path.exists():
        return
    for given in inputs:
        if path.samefile(given) or path.absolute().parent.resolve().is_relative_to(given.resolve()):
            raise InputError(f"{flag} would overwrite {path}, which is an input, or within one. Give another name.")


def _paths_among(value: Any, name: str = "") -> Iterator[Path]:
    """Yields the files and folders that settings name, such as the file of `reward.py:score`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _paths_among(item, name if name.startswith("dataset_mixer") else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _paths_among(item, name)
    elif isinstance(value, str | Path):
        # Any other setting's folder, such as output_dir, may well hold an earlier result.
        is_read_whole = name.startswith("dataset_mixer") or name.endswith(("name_or_path", "model_path"))
        for text in {str(value), str(value).rpartition(":")[0]}:
            path = os.path.expanduser(text)
            if os.path.isfile(path) or (is_read_whole and os.path.isdir(path)):
                yield Path(path)
