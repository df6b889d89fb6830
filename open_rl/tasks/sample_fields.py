"""Says how a sample was judged, for a line of the traces or the evals."""

from typing import Any

from open_rl.data.sections import find_thought
from open_rl.types import Sample

# The endings of the metrics that a verifier's verdict, or a function's own, is logged under.
_VERDICTS = ("_correct_rate", "_correct", "_acc")


def verdict_fields(sample: Sample, opens_thinking: bool) -> dict[str, Any]:
    return {
        "correct": sample.score.correct,
        "has_verdict": any(name.endswith(_VERDICTS) for name in sample.score.metrics),
        "malformed": is_malformed(sample, opens_thinking),
    }


def is_malformed(sample: Sample, opens_thinking: bool) -> bool:
    """Whether a sample that ended by itself lacks the form that was asked for, whatever its content is worth."""
    if sample.finish_reason == "length":
        return False
    metrics = sample.score.metrics
    if metrics.get("format_rate") == 0 or metrics.get("format_correct_rate") == 0:
        return True
    if any(value for name, value in metrics.items() if name.endswith("_malformed")):
        return True
    if sample.interaction:
        return sample.interaction.counts["failures_malformed"] > 0
    thought = find_thought(sample.text, opens_thinking)
    return not sample.text.strip() or (thought is not None and not thought.has_ended)
