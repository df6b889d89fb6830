"""Tries a failed call again until it works, or until it is known whose failure it is.

The model's failure makes its sample wrong, and the machinery's leaves it unscored. So the model must have no way to
pass one off as the other. Where a failure could be either, a *control* decides: an input that is known to be good. If
that still works, and the model's own input then fails once more, the failure is the model's.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from open_rl.processes.suspects import Suspect

PAUSES = [0.5, 1.0, 2.0]
"""Seconds before each further try."""
_LONGEST_PAUSE = 120.0
_CERTAIN = (None, Suspect.MODEL, Suspect.MACHINERY)


class Result(Protocol):
    """What one attempt has come to."""

    @property
    def suspect(self) -> Suspect | None:
        """None if it has worked."""

    @property
    def retry_after(self) -> float: ...


R = TypeVar("R", bound=Result)
Control = Callable[[], Awaitable[bool | None]]
"""Says whether a good input works now. It gives None if none is known yet."""


async def try_until_sure(
    attempt: Callable[[], Awaitable[R]], control: Control, pauses: Sequence[float] = PAUSES
) -> tuple[R, Suspect | None]:
    """Returns the last result, and whose failure it is: `MODEL`, `MACHINERY`, or None if it has worked."""
    result = await outlasting_an_outage(attempt, pauses)
    if result.suspect in _CERTAIN:
        return result, result.suspect

    # The control comes first, or a service that has just come back would put the blame on the model.
    others_work = await control()
    result = await attempt()
    if result.suspect in _CERTAIN:
        return result, result.suspect
    if others_work is None:
        others_work = result.suspect is Suspect.PROBABLY_MODEL
    return result, Suspect.MODEL if others_work else Suspect.MACHINERY


async def outlasting_an_outage(attempt: Callable[[], Awaitable[R]], pauses: Sequence[float] = PAUSES) -> R:
    """Tries again after each pause, for as long as the failure may be the machinery's."""
    result = await attempt()
    for pause in pauses:
        if result.suspect not in (Suspect.MACHINERY, Suspect.EITHER):
            break
        await asyncio.sleep(max(pause, min(result.retry_after, _LONGEST_PAUSE)))
        result = await attempt()
    return result
