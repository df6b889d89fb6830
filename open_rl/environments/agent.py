"""Plays an episode with the user's own agent, which asks for each turn at an endpoint on loopback."""

import asyncio
import functools
import time

from open_rl.data.prompts import Prompt
from open_rl.environments.endpoint.episode import AgentEpisode
from open_rl.environments.endpoint.server import Endpoint
from open_rl.environments.policy import Policy
from open_rl.environments.results import EpisodeFailed, EpisodeResult
from open_rl.environments.workers import EpisodeWorkers
from open_rl.processes.idleness import IdleWatch
from open_rl.processes.pool import WorkerFailed
from open_rl.processes.suspects import Suspect
from open_rl.types import OUT_OF_BUDGET, Sample


class Agent:
    """The environment of `agent_fn`."""

    def __init__(self, workers: EpisodeWorkers, timeout: float, samples_in_rounds: bool = True) -> None:
        """`samples_in_rounds` says that the engine takes one turn of an episode at a time, and repeats exactly."""
        self._workers = workers
        self._timeout = timeout
        self._endpoint = Endpoint()
        self._watch = IdleWatch() if samples_in_rounds else None

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        episode = AgentEpisode(policy, turns_may_overlap=self._watch is None)
        try:
            async with self._endpoint.serving(episode) as (url, key):
                result = await self._run_agent(episode, prompt, url, key)
        except EpisodeFailed as error:
            if episode.is_spent and error.cause == "timeout" and not episode.error:
                raise _out_of_budget(error) from None
            raise episode.error or error from None
        if episode.error:
            raise episode.error
        if not len(policy.turns):
            policy.record.reward = result.reward
            raise EpisodeFailed(
                "no_turn", "the agent made no request to the base_url that it was given", is_settled=True
            )
        return policy.finish(result)

    async def _run_agent(self, episode: AgentEpisode, prompt: Prompt, url: str, key: str) -> EpisodeResult:
        policy = episode.policy
        async with self._workers.lend_to_agent(policy.is_replay) as worker:
            if self._watch:
                episode.line.until_all_are_sent = functools.partial(self._watch.until_idle, worker.pid)
            arguments = prompt.example.row, url, key, policy.seed_of("agent")
            running = asyncio.create_task(worker.ask("run_agent", *arguments, seconds=None))
            clock = worker.clock(self._timeout)
            served_at = episode.served_at
            try:
                while not (await asyncio.wait([running], timeout=clock.interval))[0]:
                    if episode.served_at != served_at:
                        served_at = episode.served_at
                        clock.restart()
                    elif not episode.line.is_busy:
                        clock.tick()
                    if clock.has_run_out:
                        detail = f"the agent made no valid request for {self._timeout:g} s"
                        raise WorkerFailed("timeout", detail, clock.suspect)
                policy.record.tool_seconds += time.monotonic() - episode.idle_since
                return running.result()
            except WorkerFailed as failure:
                if not (episode.is_spent and failure.cause == "exception"):
                    raise
                # It has let our refusal through. No neighbour is at fault, so a shared worker must not hear of it.
                refused = _out_of_budget(failure)
            finally:
                episode.end()
                running.cancel()
        raise refused


def _out_of_budget(error: Exception) -> EpisodeFailed:
    return EpisodeFailed(OUT_OF_BUDGET, str(error), Suspect.MODEL, is_settled=True)
