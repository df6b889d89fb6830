"""What one reward gives for one sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ANSWERS_FAULT = "answer"
"""The failure of a built-in verifier on an answer that breaks it. It alone comes with a value, which is 0."""


@dataclass
class Outcome:
    """One reward's value for one sample, or why there is none."""

    value: float | None = None
    extras: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """timeout, crash, exception, not_finite, unreadable, sandbox or answer."""
    detail: str = ""
    was_stalled: bool = False
    """Whether the time ran out while the worker was hardly running."""

    metrics: dict[str, float] = field(default_factory=dict)
    """From `log_metric`. Unlike `extras`, they are logged without the function's name."""
    columns: dict[str, Any] = field(default_factory=dict)
    """From `log_extra`."""

    @property
    def verdict(self) -> bool | None:
        """Whether a function has called the answer right, if it has said so apart from its reward."""
        said = [value >= 1 for name, value in self.extras.items() if name in ("acc", "correct")]
        return all(said) if said else None

    @classmethod
    def of(cls, result: Any) -> "Outcome":
        """From a number, None, or a dict with `score` or `reward`, whose other numbers are kept."""
        extras = {}
        if isinstance(result, Mapping):
            key = next((key for key in ("score", "reward") if key in result), None)
            if key is None:
                return cls(failure="exception", detail=f"it returned a dict without score or reward: {result!r:.80}")
            numbers = {str(name): _number(value) for name, value in result.items() if name != key}
            extras = {name: value for name, value in numbers.items() if value is not None and math.isfinite(value)}
            result = result[key]
        value = _number(result)
        if result is not None and value is None:
            return cls(failure="exception", detail=f"it returned {result!r:.80}, which is no number")
        if value is not None and not math.isfinite(value):
            return cls(failure="not_finite", detail=f"it returned {value}; return None to leave a sample unscored")
        return cls(value, extras)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
