"""What one reward gives for one sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from open_rl.processes.suspects import Suspect

ANSWERS_FAULT = "answer"
"""The failure of a built-in verifier on an answer that breaks it. It alone comes with a value, which is 0."""
VERDICT_KEYS = ("acc", "correct")
"""Under these, a function says whether an answer is right, apart from its reward."""


@dataclass
class Outcome:
    """One reward's value for one sample, or why there is none."""

    value: float | None = None
    extras: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """timeout, crash, exception, service, not_finite, refused, unreadable, sandbox or answer."""
    detail: str = ""
    suspect: Suspect = Suspect.MACHINERY
    """Whom the failure points at. For the scorer, that is the model or the machinery."""
    retry_after: float = 0.0

    metrics: dict[str, float] = field(default_factory=dict)
    """From `log_metric`. Unlike `extras`, they are logged without the function's name."""
    columns: dict[str, Any] = field(default_factory=dict)
    """From `log_extra`."""

    @property
    def is_models_failure(self) -> bool:
        return self.failure is not None and (self.failure == ANSWERS_FAULT or self.suspect is Suspect.MODEL)

    @property
    def verdict(self) -> bool | None:
        """Whether a function has called the answer right, if it has said so apart from its reward."""
        said = [value >= 1 for name, value in self.extras.items() if name in VERDICT_KEYS]
        return all(said) if said else None

    @classmethod
    def of(cls, result: Any) -> "Outcome":
        """Reads a reward's result: a number, None, or a dict with `score` or `reward`, whose other numbers are kept."""
        extras = {}
        if isinstance(result, Mapping):
            key = next((key for key in ("score", "reward") if key in result), None)
            if key is None:
                return cls._unusable("exception", f"it returned a dict without score or reward: {result!r:.80}")
            numbers = {str(name): _number(value) for name, value in result.items() if name != key}
            extras = {name: value for name, value in numbers.items() if value is not None and math.isfinite(value)}
            result = result[key]
        value = _number(result)
        if result is not None and value is None:
            return cls._unusable("exception", f"it returned {result!r:.80}, which is no number")
        if value is not None and not math.isfinite(value):
            return cls._unusable("not_finite", f"it returned {value}; return None to leave a term out")
        return cls(value, extras)

    @classmethod
    def _unusable(cls, failure: str, detail: str) -> "Outcome":
        return cls(failure=failure, detail=detail, suspect=Suspect.MODEL)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
