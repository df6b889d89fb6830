"""Plays the kind of episode that the user has written, `environment_kind`, and guards the run against its mistakes."""

import asyncio
import copy
import inspect
import time
import traceback
from typing import Any

from open_rl.data.prompts import Prompt
from open_rl.environments.policy import Policy
from open_rl.environments.results import EpisodeFailed
from open_rl.errors import InputError, RunError
from open_rl.files.lookup import load_object
from open_rl.processes.suspects import Suspect, cause_of, retry_after, suspect_of
from open_rl.types import Sample, Score

_CHECKS_PER_TIMEOUT = 8


def load_kind(given: Any) -> Any:
    """Returns the class or the object that the setting gives, once it is seen to fit the protocol."""
    kind = load_object(given, "environment_kind") if isinstance(given, str) else given
    name = getattr(kind, "__name__", type(kind).__name__)
    is_class = isinstance(kind, type)
    play = getattr(kind, "play", None)
    arguments = ["self", "prompt", "policy"] if is_class else ["prompt", "policy"]
    if not (inspect.iscoroutinefunction(play) and _accepts(play, arguments)):
        other = " A class with reset is an environment_factory." if hasattr(kind, "reset") else ""
        raise InputError(f"environment_kind: {name} needs the method `async def play(self, prompt, policy)`.{other}")
    if is_class and not _accepts(kind, []):
        raise InputError(f"environment_kind: {name} is built without arguments. Give them defaults, or name an object.")
    return kind


def _accepts(function: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


class OwnKind:
    """The environment of `environment_kind`.

    A class gets a new instance for each episode, so that episodes share nothing by accident. An object plays them all.
    """

    def __init__(self, kind: Any, timeout: float) -> None:
        self._kind = kind
        self._timeout = timeout

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        started = time.perf_counter()
        # The samples of a group share one prompt, and it is natural to append to its messages.
        playing = asyncio.create_task(self._call(_copy_of(prompt), policy))
        try:
            await self._watch(playing, policy)
        finally:
            playing.cancel()
        returned, failure = playing.result()
        if failure:
            raise failure
        if policy.error:
            raise policy.error
        _check_returned(returned, policy)
        await policy.end()
        if not len(policy.turns):
            raise EpisodeFailed("no_turn", "play sampled no turn", is_settled=True)
        policy.record.tool_seconds = time.perf_counter() - started - policy.sampling_seconds
        return returned

    async def _call(self, prompt: Prompt, policy: Policy) -> tuple[Any, EpisodeFailed | None]:
        """Returns what `play` returns, or its failure. A `SystemExit` that left a task would end the whole loop."""
        try:
            environment = self._kind() if isinstance(self._kind, type) else self._kind
            return await environment.play(prompt, policy), None
        except EpisodeFailed as failure:
            return None, failure
        except BaseException as error:
            suspect = suspect_of(error)
            detail = traceback.format_exc().strip()
            return None, EpisodeFailed(cause_of(suspect), detail, suspect, retry_after=retry_after(error))

    async def _watch(self, playing: asyncio.Task, policy: Policy) -> None:
        """Waits for the episode's end. The embedded engine waits for every episode, so none may be idle for ever.

        Checks are counted, and not seconds, so that other episodes' hold on the loop is not charged to this one.
        """
        idle_checks = 0
        turns_seen = 0
        while idle_checks < _CHECKS_PER_TIMEOUT:
            await asyncio.wait([playing], timeout=self._timeout / _CHECKS_PER_TIMEOUT)
            if playing.done():
                return
            is_idle = not policy.is_sampling and len(policy.turns) == turns_seen
            idle_checks = idle_checks + 1 if is_idle else 0
            turns_seen = len(policy.turns)
        raise EpisodeFailed(
            "timeout",
            f"play neither sampled nor returned for {self._timeout:g} s (tool_timeout). "
            "If it waits for another episode's turn, such as on a shared lock, use pool_size instead",
            Suspect.PROBABLY_MODEL,
        )


def _copy_of(prompt: Prompt) -> Prompt:
    own = copy.copy(prompt)
    own.tokens = list(prompt.tokens)
    own.token_array = prompt.token_array.copy()
    own.example = copy.deepcopy(prompt.example)
    return own


def _check_returned(returned: Any, policy: Policy) -> None:
    """Ends the run unless `play` has returned what `policy.finish` made. Such a mistake would be in every episode."""
    if not (isinstance(returned, Sample) and returned.interaction is policy.record):
        shown = "a Sample of its own" if isinstance(returned, Sample) else f"{returned!r:.80}"
        raise RunError(f"environment_kind: play returned {shown}. End it with `return policy.finish(reward)`.")
    if policy.is_sampling:
        raise RunError("environment_kind: play returned while a turn was still sampled. Await every turn.")
    if returned.score != Score():
        raise RunError("environment_kind: play set the sample's score. Give the reward to `policy.finish`.")
    if len(policy.turns) and not policy.turns.holds_exactly(returned.turns):
        raise RunError(
            "environment_kind: play returned other turns than it sampled, and only those can be trained on. "
            "Call `policy.finish` last, and return its Sample as it is."
        )
