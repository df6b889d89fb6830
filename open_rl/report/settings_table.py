"""The runs' settings as the page lists them, and what tells several runs apart."""

import json
from collections import defaultdict
from typing import Any

from open_rl.stored.config_file import resolved_settings
from open_rl.stored.effects import OF_CONTENTS, READING, Effect, of_setting
from open_rl.stored.folder import RunFolder
from open_rl.stored.record import RunRecord

# Runs that differ only in these are drawn as one experiment. `open-rl compare` ignores more, such as settings of speed.
_NAMES_AND_SEED = ("exp_name", "run_name", "output_dir", "checkpoint_state_dir", "hf_repo_id", "seed")
_DIFFERING = "Settings that differ"
_CHANGED = "Changed from the defaults"
_IMPLIED = "Chosen for the machine"
_DEFAULTS = {
    Effect.FIXED: "Defaults: the model and the data",
    Effect.LEARNING: "Defaults: what is learned",
    Effect.RESULT: "Defaults: evals and uploads",
    Effect.NONE: "Defaults: files, speed, memory and limits",
}
_MOST_IN_A_LABEL = 3
_LONGEST_VALUE = 40


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns a run's settings, flat. A task's own are named `tasks.TASK.SETTING`."""
    settings = resolved_settings(folder)
    tasks = settings.pop("tasks", None) or {}
    return settings | {f"tasks.{task}.{name}": value for task, own in tasks.items() for name, value in own.items()}


def settings_table(runs: list[dict[str, Any]], record: RunRecord | None) -> dict[str, dict[str, list[str]]]:
    """Returns each setting's value in each run, under headings. `record` is the first run's."""
    table: dict[str, dict] = {heading: {} for heading in (_DIFFERING, _CHANGED, _IMPLIED, *_DEFAULTS.values())}
    for name, values in _spelt_out(runs).items():
        if len(set(values)) > 1:
            table[_DIFFERING][name] = values
        else:
            table[_heading(name, runs[0].get(name), record)][name] = values[:1]
    return {heading: rows for heading, rows in table.items() if rows}


def _heading(name: str, value: Any, record: RunRecord | None) -> str:
    if record and name in record.identity.implied:
        return _IMPLIED
    if not record or name not in record.identity.defaults or record.identity.defaults[name] != value:
        return _CHANGED
    if name in OF_CONTENTS or name in READING:
        return _DEFAULTS[Effect.FIXED]
    return _DEFAULTS.get(of_setting(name), _DEFAULTS[Effect.NONE])


def labels(runs: list[dict[str, Any]]) -> list[str]:
    """Returns for each run the first few settings in which the runs differ, but for names and the seed."""
    spelt = _spelt_out(runs)
    differing = [name for name, values in spelt.items() if len(set(values)) > 1 and name not in _NAMES_AND_SEED]
    # Settings that change what is learned come first.
    differing.sort(key=lambda name: of_setting(name) < Effect.LEARNING and name not in OF_CONTENTS)
    found = []
    for index in range(len(runs)):
        found.append(", ".join(f"{name} {_ending(spelt[name][index])}" for name in differing[:_MOST_IN_A_LABEL]))
    return found


def experiments(runs: list[dict[str, Any]]) -> list[list[int]]:
    """Returns the runs' indices, with those together that differ only in their seed."""
    spelt = _spelt_out(runs)
    alike = defaultdict(list)
    for index in range(len(runs)):
        experiment = tuple(values[index] for name, values in spelt.items() if name not in _NAMES_AND_SEED)
        alike[experiment].append(index)
    found = []
    for members in alike.values():
        has_seeds = len({str(runs[index].get("seed")) for index in members}) > 1
        found += [members] if has_seeds else [[index] for index in members]
    return found


def _spelt_out(runs: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Returns each setting's value in each run, spelt as in a config file."""

    def spelt(value: Any) -> str:
        return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False, default=str)

    names = dict.fromkeys(name for settings in runs for name in settings)
    return {name: [spelt(settings.get(name)) for settings in runs] for name in names}


def _ending(value: str) -> str:
    """Cuts a long value down to its end. Such values are mostly paths, which differ there."""
    return value if len(value) <= _LONGEST_VALUE else f"…{value[-_LONGEST_VALUE:]}"
