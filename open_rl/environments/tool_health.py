"""Notices a tool that always fails. Each of its errors looks like the model's mistake, and only their number tells."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from open_rl.environments.results import ToolResult
from open_rl.errors import RunError
from open_rl.secrecy import scrubbed

_MOST_IN_A_ROW = 16
_MOST_OVER_ARGUMENTS = 64
"""A weak model gets its arguments wrong many times. And once a tool has worked, such errors are not counted at all."""


@dataclass
class _Record:
    has_ever_worked: bool = False
    has_worked_since_the_check: bool = False
    failures: int = 0
    failures_over_arguments: int = 0
    last_error: str = ""


class ToolHealth:
    """Counts each tool's failures. It judges whole steps and evals, since failures come back sooner than results."""

    def __init__(self) -> None:
        self._records: defaultdict[str, _Record] = defaultdict(_Record)

    def note(self, name: str, arguments: dict[str, Any], result: ToolResult) -> None:
        record = self._records[name]
        if not result.failure:
            record.has_ever_worked = record.has_worked_since_the_check = True
            return
        record.last_error = result.text
        if not (result.is_over_arguments or _quotes_one(result.text, arguments)):
            record.failures += 1
        elif not record.has_ever_worked:
            record.failures_over_arguments += 1

    def broken_tool(self) -> RunError | None:
        """Call this after each step's sampling, and after each eval's."""
        error = None
        for name, record in self._records.items():
            if record.has_worked_since_the_check:
                self._records[name] = _Record(has_ever_worked=True)
                continue
            count = record.failures + record.failures_over_arguments
            if record.failures >= _MOST_IN_A_ROW or count >= _MOST_OVER_ARGUMENTS:
                error = RunError(
                    f"The tool {name} has failed on its last {count} calls. Mend it or its service. If these are the "
                    "model's mistakes, have the tool return its complaint as text, or set max_reward_failure_share 1. "
                    f"The last: {scrubbed(record.last_error)}"
                )
        return error


def _quotes_one(error: str, arguments: dict[str, Any]) -> bool:
    """Whether the error quotes one of the call's arguments, as `KeyError: 'kiwi'` does."""
    return any(re.search(f"['\"]{re.escape(str(value)[:80])}", error) for value in arguments.values() if value != "")
