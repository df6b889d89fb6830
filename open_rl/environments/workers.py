"""The workers that run a task's tools, environments and agent."""

import contextlib
import logging
import pickle
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager

from open_rl.environments.proxies import no_proxy_variables
from open_rl.environments.results import EpisodeFailed
from open_rl.environments.user_code import Description, EpisodeRecipe
from open_rl.errors import InputError
from open_rl.processes.messages import HostOptions
from open_rl.processes.network import LOOPBACK, spare_files
from open_rl.processes.pool import CannotBeSent, LentWorker, WorkerFailed, WorkerPool
from open_rl.processes.sharing import SharedWorkers

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 10
"""How long an environment may take to close once its episode has been given up."""


class EpisodeWorkers:
    """Lends workers that have loaded `UserCode`."""

    def __init__(self, recipe: EpisodeRecipe) -> None:
        spare_files()
        options = HostOptions(_CLOSING_SECONDS, always_forks=True, variables=no_proxy_variables(LOOPBACK))
        try:
            self._pool = WorkerPool(recipe, recipe.objects, options)
        except CannotBeSent as error:
            raise InputError(
                f"Tools, environments and agents run in other processes, and one cannot be sent there ({error}). "
                "Give it by name, as file.py:name."
            ) from error
        self._shared = SharedWorkers(self._pool)
        self._obstacles_told: set[str] = set()
        try:
            self.description: Description = pickle.loads(self._pool.description)
        except BaseException:
            self.close()
            raise
        if self.description.has_left_a_connection:
            self._pool.end_idle_workers()
        limits = {name: each.most_places for name, each in self.description.environments.items() if each.most_places}
        self._free_places = {name: list(range(limit)) for name, limit in limits.items()}
        self.most_episodes = min(limits.values(), default=None)
        """How many may be under way at one time, if an environment has only so many servers."""

    def close(self) -> None:
        """Returns once every environment is closed, or has had its time for that."""
        self._pool.close()

    @contextlib.contextmanager
    def place_in(self, name: str) -> Iterator[int | None]:
        """Gives an episode a number that no other has meanwhile, if this environment has only so many servers."""
        if name not in self._free_places:
            yield None
            return
        place = self._free_places[name].pop(0)
        try:
            yield place
        finally:
            self._free_places[name].append(place)

    def lend_to_agent(self, is_replay: bool) -> AbstractAsyncContextManager[LentWorker]:
        return self._lend_to_episode(None, self.description.has_async_agent, is_replay)

    def lend_to_environment(self, name: str, is_replay: bool) -> AbstractAsyncContextManager[LentWorker]:
        return self._lend_to_episode(name, self.description.environments[name].is_async, is_replay)

    def _lend_to_episode(
        self, name: str | None, is_async: bool, is_replay: bool
    ) -> AbstractAsyncContextManager[LentWorker]:
        """Lends a share of a worker where the code allows that, and else a whole one.

        A shared worker's failure leaves the block as `SharedWorkerFailed`, and the episode is then replayed.
        """
        obstacle = self.description.obstacles[name]
        if is_async and obstacle and obstacle not in self._obstacles_told:
            self._obstacles_told.add(obstacle)
            log.info(
                "Each episode of %s gets a process of its own, which takes more memory than sharing one: %s.",
                "agent_fn" if name is None else name or "environment_factory",
                obstacle,
            )
        if is_async and not obstacle and not is_replay and self._shared.is_worthwhile:
            return self._shared.lend()
        return self.lend()

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[LentWorker]:
        """Lends a whole worker. A request that fails leaves this block as `EpisodeFailed`."""
        try:
            async with self._pool.lend() as worker:
                yield worker
        except WorkerFailed as error:
            detail = f"{error} (tool_timeout)" if error.cause == "timeout" else str(error)
            raise EpisodeFailed(error.cause, detail, error.suspect, retry_after=error.retry_after) from None
