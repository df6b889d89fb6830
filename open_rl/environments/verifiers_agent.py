"""Keeps the process of a `verifiers` environment running while its episodes are played."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import tempfile

from open_rl.data.prompts import Prompt
from open_rl.environments.agent import Agent
from open_rl.environments.policy import Policy
from open_rl.environments.results import EpisodeFailed
from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.toolbox import Toolbox
from open_rl.environments.verifiers_env import Bridge, play_a_task
from open_rl.errors import InputError
from open_rl.types import Sample

log = logging.getLogger(__name__)


class VerifiersAgent:
    """The environment of `verifiers:ID`."""

    def __init__(self, settings: EpisodeSettings, samples_in_rounds: bool, stack: contextlib.ExitStack) -> None:
        """`stack` ends all that it starts."""
        self._settings = settings
        # Only our user can enter this folder, and so connect.
        self._socket = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="open-rl-")), "socket")
        self._bridge = Bridge(settings, self._socket)
        stack.callback(lambda: self._bridge.close())
        self._restarting = asyncio.Lock()
        agent_fn = functools.partial(play_a_task, self._socket)
        as_an_agent = dataclasses.replace(settings, environment_factory=None, agent_fn=agent_fn)
        toolbox = stack.enter_context(contextlib.closing(Toolbox(as_an_agent)))
        self._agent = Agent(toolbox.workers, settings.tool_timeout, samples_in_rounds)

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        async with self._restarting:
            if self._bridge.has_ended:
                log.warning("The process of %s has died, and is started again.", self._settings.environment_factory)
                self._bridge.close()
                try:
                    self._bridge = await asyncio.to_thread(Bridge, self._settings, self._socket)
                except InputError as error:
                    raise EpisodeFailed("service", str(error)) from None
        return await self._agent.play(prompt, policy)
