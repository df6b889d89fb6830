"""The tasks that another library's environment brings, as the rows of the source `builtin:environment`."""

import functools
from contextlib import closing
from typing import Any

from open_rl.data.examples import Examples
from open_rl.data.settings import OWN_TASKS
from open_rl.environments.settings import OPENENV, TASK_INDEX, VERIFIERS, EpisodeSettings
from open_rl.environments.verifiers_env import Bridge
from open_rl.errors import InputError
from open_rl.processes.ranks import from_first_rank
from open_rl.terminal.display import Activity

_ROWS_FOR_OPENENV = 1000
"""OpenEnv's servers list no tasks. They draw one from the group's seed, so each epoch has new ones."""


class OwnTasks:
    """Lists an environment's own tasks, loading it at most once. Every rank must make the same calls."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self._settings = settings

    def rows(self) -> list[dict[str, Any]]:
        if self._settings.library == OPENENV:
            return [{TASK_INDEX: index} for index in range(_ROWS_FOR_OPENENV)]
        if self._settings.library == VERIFIERS:
            # With the digest, a run notices that the tasks have changed.
            return [{TASK_INDEX: index, "task_digest": digest} for index, digest in enumerate(self._digests)]
        raise InputError(f"The source {OWN_TASKS} needs an environment_factory of {OPENENV}URL or {VERIFIERS}ID.")

    def check(self, parts: list[Examples]) -> None:
        """Refuses rows that name none of a taskset's tasks."""
        if self._settings.library != VERIFIERS:
            return
        indices = {str(index) for index in range(len(self._digests))}
        for part in parts:
            for place, row in part.source.rows():
                if not isinstance(row, dict) or str(row.get(TASK_INDEX)) not in indices:
                    raise InputError(
                        f"{place} names no task of {self._settings.environment_factory}. Use the source {OWN_TASKS}, "
                        f"or give each row a {TASK_INDEX} from 0 to {len(indices) - 1}."
                    )

    @functools.cached_property
    def _digests(self) -> list[str]:
        def ask() -> list[str]:
            with Activity("Loading the environment's tasks", None), closing(Bridge(self._settings)) as bridge:
                return bridge.tasks

        return from_first_rank(ask)
