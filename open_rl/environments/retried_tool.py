"""Calls a tool again after a failure that may be the machinery's, so that the model gets only its own errors."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from open_rl.environments.results import ToolResult
from open_rl.processes.retrying import PAUSES, try_until_sure
from open_rl.processes.suspects import Suspect

Arguments = dict[str, Any]


class RetriedTool:
    """A tool that belongs to no environment. Repeating the last call that worked shows whether the tool still does."""

    def __init__(self, call: Callable[[Arguments, int], Awaitable[ToolResult]], pauses: Sequence[float] = PAUSES):
        """`call` takes the arguments and a seed."""
        self._call = call
        self._pauses = pauses
        self._last_good: tuple[Arguments, int] | None = None

    async def __call__(self, arguments: Arguments, seed: int) -> ToolResult:
        """Calls the tool until it works, or the blame is clear: the result's suspect is `MODEL` or `MACHINERY`."""
        result, culprit = await try_until_sure(
            lambda: self._call(arguments, seed), self._takes_a_good_call, self._pauses
        )
        if culprit is None:
            self._last_good = arguments, seed
            return result
        # The blame has moved to the model because the last good call still works, so the arguments are at fault.
        is_shown = culprit is Suspect.MODEL and result.suspect is not Suspect.MODEL and self._last_good is not None
        return dataclasses.replace(result, suspect=culprit, is_over_arguments=result.is_over_arguments or is_shown)

    async def _takes_a_good_call(self) -> bool | None:
        if self._last_good is None:
            return None
        # It may refuse to do the same thing twice, which shows just as well that it is there.
        return (await self._call(*self._last_good)).suspect in (None, Suspect.MODEL)
