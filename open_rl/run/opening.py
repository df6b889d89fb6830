"""Plans a run, and finds its folder and where in it to start."""

import dataclasses
import logging
from contextlib import ExitStack
from typing import Any, NamedTuple

from open_rl.algorithms.supervised_settings import RL
from open_rl.config import Config
from open_rl.errors import InputError
from open_rl.model.fingerprint import check_stored_model
from open_rl.processes.launcher import is_first_rank
from open_rl.processes.ranks import from_first_rank
from open_rl.rewards.scorer import Scorer
from open_rl.run.identity import remembering_objects, request_of
from open_rl.run.plan import Plan
from open_rl.run.planning import make_plan
from open_rl.stored import siblings
from open_rl.stored.changes import listed
from open_rl.stored.checkpoints import owner
from open_rl.stored.effects import REFERENCE, Effect, of_setting
from open_rl.stored.folder import RunFolder, locked_run
from open_rl.stored.record import RunRecord
from open_rl.stored.restoring import restore
from open_rl.stored.resume import Request, Start, begun_run, find_checkpoint, find_start, refuse_missing_mount
from open_rl.stored.shared_reading import Checksums, reading_together
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)


class OpenRun(NamedTuple):
    plan: Plan
    scorers: dict[str, Scorer]
    """By task, on the first rank."""
    start: Start


def open_run(config: Config, stack: ExitStack) -> OpenRun:
    """Plans the run, and locks its folder. Every rank must call this. Scorers and locks last until `stack` closes."""
    if url := config.checkpoint.remote_checkpoint_dir:
        folder = RunFolder(config.run.folder)
        from_first_rank(lambda: restore(url, folder, config.checkpoint.checkpoint_state_dir))
    stored = from_first_rank(lambda: with_stored_settings(config).stored)
    config = dataclasses.replace(config, stored=stored)
    # A stored run keeps its own defaults, so only a plan that has those can tell whether this is that run.
    for kept in from_first_rank(lambda: _defaults_of_siblings(config)):
        try:
            plan = make_plan(config.with_defaults(kept))
        except InputError:
            continue
        if run := _open(plan, stack, kept, may_be_new=False):
            return run
    kept = from_first_rank(lambda: kept_defaults(config))
    run = _open(make_plan(config.with_defaults(kept)), stack, kept, may_be_new=True)
    assert run is not None
    return run


def with_stored_settings(config: Config) -> Config:
    """Marks the settings whose values are those of a run that this one may continue."""
    records = [record for _, record in _stored_runs(config)] if _has_siblings(config) else []
    records += filter(None, [_run_in_output_dir(config) or _run_branched_off(config)])
    stored = set(config.stored)
    for name, value in config.values_to_store().items():
        if any(record.identity.settings.get(name) == value for record in records):
            stored.add(name)
    return dataclasses.replace(config, stored=frozenset(stored))


def kept_defaults(config: Config) -> dict[str, Any]:
    """Returns the earlier defaults of the run in `output_dir`, or else of the one that this run branches off."""
    if record := _run_in_output_dir(config):
        return _earlier_defaults(config, record)
    if stage := _run_branched_off(config):
        return _earlier_defaults(config, stage) | _earlier_reference(config, stage)
    return {}


def _run_in_output_dir(config: Config) -> RunRecord | None:
    if _has_siblings(config):
        return None
    folder = RunFolder(config.run.folder)
    return begun_run(folder, folder.checkpoints(config.checkpoint.checkpoint_state_dir))


def _run_branched_off(config: Config) -> RunRecord | None:
    given = config.checkpoint.resume_from_checkpoint
    checkpoint = find_checkpoint(given) if given else None
    return owner(checkpoint) if checkpoint else None


def _earlier_reference(config: Config, stage: RunRecord) -> dict[str, Any]:
    """Returns the earlier stage's KL reference as a default, if this stage names none."""
    content = stage.identity.contents[REFERENCE]
    if REFERENCE not in config.defaults or not content.fingerprint:
        return {}
    name = stage.identity.settings.get(REFERENCE) or content.description
    return config.variables.expand({REFERENCE: name}, None)


def _has_siblings(config: Config) -> bool:
    """Whether the run may choose among runs/NAME, runs/NAME-2 and so on.

    A node without a learner could not be told which folder the first rank has chosen.
    """
    return not config.run.output_dir and all(config.learner.learners_by_node)


def _earlier_defaults(config: Config, record: RunRecord) -> dict[str, Any]:
    """Returns the settings that neither start has given, and whose default has changed between the two."""
    settings = record.identity.settings
    if (settings.get("like"), settings.get("objective", RL)) != (config.run.like, config.supervised.objective):
        return {}
    stored = record.identity.defaults
    return {name: stored[name] for name, default in config.defaults.items() if stored.get(name, default) != default}


def _defaults_of_siblings(config: Config) -> list[dict[str, Any]]:
    """Returns each distinct set of earlier defaults among the stored runs that this one may be."""
    if not _has_siblings(config):
        return []
    given = {}
    for name, value in config.values_to_store().items():
        if name not in config.defaults and isinstance(value, int | float) and of_setting(name) >= Effect.LEARNING:
            given[name] = value
    found: list[dict[str, Any]] = []
    for _, record in _stored_runs(config):
        may_be_it = all(record.identity.settings.get(name, value) == value for name, value in given.items())
        if may_be_it and (kept := _earlier_defaults(config, record)) and kept not in found:
            found.append(kept)
    return found


def _stored_runs(config: Config) -> list[tuple[RunFolder, RunRecord]]:
    return siblings.stored_runs(config.run.folder, config.run.name, config.checkpoint.checkpoint_state_dir)


def _open(plan: Plan, stack: ExitStack, kept: dict[str, Any], may_be_new: bool) -> OpenRun | None:
    """Starts the scorers and claims a folder. Returns None, with nothing left running, if `_claim` finds none."""
    with ExitStack() as attempt:
        scorers = plan.start_scorers(attempt) if is_first_rank() else {}
        start = reading_together(lambda read: _claim(plan, attempt, may_be_new, read))
        if start is None:
            return None
        stack.enter_context(attempt.pop_all())
    if is_first_rank():
        stack.enter_context(remembering_objects(plan.config))
    if kept:
        values = ", ".join(f"{name} {value}" for name, value in kept.items())
        log.info("This run keeps what it began with: %s.", values)
    return OpenRun(plan, scorers, start)


def _claim(plan: Plan, stack: ExitStack, may_be_new: bool, read: Checksums) -> Start | None:
    """Chooses the run's folder, and locks it. Without `may_be_new`, only a sibling that holds this run will do."""
    config = plan.config
    with Activity("Finding the weights and checkpoints", None):
        for source in plan.sources:
            check_stored_model(source)
        request = dataclasses.replace(request_of(plan), read_checksums=read)
        first = RunFolder(config.run.folder)
        if config.run.output_dir:
            return _start_in(first, request, stack)

        with siblings.choosing(first.path):
            runs = _stored_runs(config)
            folder = siblings.same_run(request, runs)
            if folder is None and not may_be_new:
                return None
            folder = folder or siblings.free_folder(first.path, request.checkpoint_state_dir)
            if folder.path != first.path:
                _tell_of_sibling(config, request, runs, folder)
            return _start_in(folder, request, stack)


def _tell_of_sibling(config: Config, request: Request, runs: list[tuple[RunFolder, RunRecord]], own: RunFolder) -> None:
    first = config.run.folder
    differences = []
    for folder, record in runs:
        if folder.path == first:
            differences = [change for change in request.changes_from(record) if change.effect >= Effect.REPAIR]
    taken = f"{first} holds another run" + (f" ({listed(differences[:3])})" if differences else "")
    if not _has_siblings(config):
        raise InputError(f"{taken}. Set output_dir.")
    log.info("%s, so this one is in %s.", taken, own.path)


def _start_in(folder: RunFolder, request: Request, stack: ExitStack) -> Start:
    checkpoint_dir = folder.checkpoints(request.checkpoint_state_dir)
    if request.checkpoint_state_dir:
        refuse_missing_mount(folder, checkpoint_dir)
    stack.enter_context(locked_run(folder, request.checkpoint_state_dir))
    is_new = begun_run(folder, checkpoint_dir) is None
    start = find_start(request, folder)
    if is_new:
        start.write()  # From here on, another command can see whose folder this is.
    return start
